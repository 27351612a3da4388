// What the files of one build share. QFAST_ISA names the build, and QFAST_LANES its header.
#pragma once

#include "cpu/kernels.h"
#include QFAST_LANES

namespace qfast::QFAST_ISA {

// `Kernels` describes these.
RoundLoop choose_round_loop(Shape shape, Mode mode, DType dtype);
TableLoop choose_table_loop(Mode mode, DType working);
EncloseLoop choose_enclose_loop(Operation operation, DType working);
const ScaleLoops& choose_scale_loops(DType working);
FusedLoop choose_fused_loop(Mode mode, bool divides, int shift);
const TileLoops* choose_tile_loops(const Plan& plan);
bool encode_all(const Coding& coding, DType working, char* values, char* codes, int64_t code_bytes,
                int64_t count);
bool decode_all(const Coding& coding, const Table& table, const char* codes, int64_t code_bytes,
                char* values, int64_t count);
void to_float32(DType from, const char* src, char* dst, int64_t count);
void from_float32(DType to, const char* src, char* dst, int64_t count);
void sum_elements(const Summing& summing, const Matrices& matrices, int64_t first, int64_t count);
void sum_panel(const Summing& summing, const Matrices& matrices, const Panel& panel,
               uint64_t* scratch);
void philox_from(uint64_t key, uint64_t first, int64_t count, uint32_t* words);
void philox_at(uint64_t key, const uint64_t* counters, int64_t count, uint32_t* words);

}  // namespace qfast::QFAST_ISA
