// The loops that each instruction set provides. They work on contiguous memory of any alignment.
#pragma once

#include <cstdint>

#include "call/matrices.h"
#include "core/constants.h"
#include "core/dispatch.h"
#include "cpu/tiles.h"

namespace qfast {

// Counts are multiples of this, which is a whole number of vectors in every build.
constexpr int64_t granule = 16;

constexpr int64_t whole_granules(int64_t count) {
  return (count + granule - 1) / granule * granule;
}

// Philox reads and fills whole batches of counters. Every build's batch divides this one.
constexpr int64_t philox_batch = 48;

// The processor's own prefetcher stops at each page boundary.
constexpr int64_t prefetch_distance = 4096;

// The most elements of a matrix product that are summed together, and the most that are summed
// exactly.
constexpr int64_t sum_tile = 512, quire_tile = 32;

// A rectangle of one matrix of a product, which a matrix unit sums together.
constexpr int panel_height = 32, panel_width = 64;  // at most

struct Panel {
  int64_t first;  // its first element
  int height, width;
};

constexpr int64_t panel_scratch_words(const Unit& unit) {
  return 2 * (panel_height + panel_width) * unit.block;
}

struct Run {
  const char* src;
  char* dst;
  const uint32_t* words;  // a random word for each element, in a stochastic mode
  int64_t count;
  bool stream;      // `dst` is aligned to a cache line, and bypasses the cache where the build can
  uintptr_t ahead;  // as many bytes are prefetched from here. It need not be a valid address
};

using RoundLoop = void (*)(const Rounding<uint64_t>& rounding, const Run& run);
using TableLoop = void (*)(const Table& table, const Rounding<uint64_t>& rounding, const Run& run);

// Writes the ends that core/arithmetic/enclose.h rounds, and tells whether every `lo` will do
// alone. In float32, `hi` is only scratch memory. It needs the default floating-point environment.
using EncloseLoop = bool (*)(const Arithmetic& how, const char* const (&operands)[3], char* lo,
                             char* hi, int64_t count);

// Element i takes data[i >> shift]. A shift is zero, or spans a granule at least.
struct Spread {
  static constexpr int constant = 62;
  const char* data;
  int shift;
};

// `after` is spread as `before` is.
using FusedLoop = void (*)(const Rounding<uint64_t>& rounding, const Scaling& scaling,
                           const Spread& before, const char* after, const Run& run);

// What a rule with a tensor scale takes it from: the given one, unless that is 0, or the amax.
struct TensorScale {
  uint64_t amax, given;
};

// These work on one working dtype, float32 or float64.
struct ScaleLoops {
  // Blocks of `length`, of which the first has `phase` elements behind it. `count` may be ragged.
  void (*raise_maxima)(const char* src, int64_t count, int64_t length, int64_t phase, Side side,
                       char* maxima);
  // Fills in the rest from each block's maxima and multiplier, and returns the tensor scale.
  uint64_t (*choose)(const Plan& plan, const char* arrays, TensorScale tensor,
                     const BlockScales& blocks, int64_t count);
  void (*divide)(const Scaling& scaling, const Spread& before, const char* src, char* dst,
                 int64_t count);
  void (*multiply)(const Scaling& scaling, const Spread& after, const char* src, char* dst,
                   int64_t count, bool stream);
  void (*shift)(const Scaling& scaling, const Spread& zero_point, bool subtracts, char* data,
                int64_t count);
  // Of the results `y` for the inputs `x`, in blocks of `size`. See core/squared_error.h.
  void (*count_errors)(const Trials& trials, int64_t size, const Spread& amax, const char* x,
                       const char* y, uint64_t* counts, int64_t count);
};

struct Kernels {
  const char* name;
  RoundLoop (*round_loop)(Shape shape, Mode mode, DType dtype);
  TableLoop (*table_loop)(Mode mode, DType working);
  EncloseLoop (*enclose_loop)(Operation operation, DType working);
  const ScaleLoops& (*scale_loops)(DType working);
  // For float32 and a grid, with no guard or zero point. Null for a mode that has none.
  FusedLoop (*fused_loop)(Mode mode, bool divides, int shift);
  // Null for a plan that they cannot serve.
  const TileLoops* (*tile_loops)(const Plan& plan);
  // Between values and codes of `code_bytes` each. `encode` overwrites its values, and `decode`
  // gives float64. They return false if an element was refused, and give it code 0 or NaN.
  bool (*encode)(const Coding& coding, DType working, char* values, char* codes, int64_t code_bytes,
                 int64_t count);
  bool (*decode)(const Coding& coding, const Table& table, const char* codes, int64_t code_bytes,
                 char* values, int64_t count);
  // Exact conversions between float32 and another dtype.
  void (*to_float32)(DType from, const char* src, char* dst, int64_t count);
  void (*from_float32)(DType to, const char* src, char* dst, int64_t count);
  // Four words for each of `count` counters: those listed, or consecutive ones that share their
  // high word, which makes the first rounds cheaper.
  void (*philox_from)(uint64_t key, uint64_t first, int64_t count, uint32_t* words);
  void (*philox_at)(uint64_t key, const uint64_t* counters, int64_t count, uint32_t* words);
  // One tile of an accumulator's product, and one panel of a unit's. They need the default
  // floating-point environment.
  void (*sum_elements)(const Summing& summing, const Matrices& matrices, int64_t first,
                       int64_t count);
  void (*sum_panel)(const Summing& summing, const Matrices& matrices, const Panel& panel,
                    uint64_t* scratch);
  // Makes streamed stores visible to other threads.
  void (*fence)();
};

}  // namespace qfast
