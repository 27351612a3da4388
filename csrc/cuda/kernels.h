// The kernels' entry points, from which job.cpp chooses. Scales are arrays of the working dtype.
#pragma once

#include "cuda/job.h"
#include "cuda/launch.h"
#include "cuda/tiles.h"

namespace qfast::gpu {

// Whether an operand is one aligned run of 128-bit vectors, few enough to count in 32 bits.
inline bool is_whole_vectors(const Layout& layout, const char* data, int64_t Offsets::* operand,
                             int64_t bytes) {
  const int64_t size = layout.count() * bytes;
  return layout.ndim() == 1 && layout.is_dense(operand, bytes) && size % vector_bytes == 0 &&
         size / vector_bytes <= INT32_MAX && reinterpret_cast<uintptr_t>(data) % vector_bytes == 0;
}

// The commonest calls, in the fewest instructions. It takes scales as `round_tiles` does.
bool is_lean(const Job& job);
void round_lean(const Job& job, const char* tensor_amax);

// Contiguous, unscaled, seeded if stochastic, with one dtype and no table or codes.
void round_dense(const Job& job);

// Anything, with the job's scales. If it has blocks instead, each tile is one of them, or a pack of
// them, and finds its own scales from their amax.
void round_tiles(const Job& job, const Tiles& tiles, const char* tensor_amax);

// Raises each block's entry of `maxima` to its amax.
void raise_maxima(const Job& job, const Tiles& tiles, bool finite_only, char* maxima);

// Raises `amax` to the whole input's, as `raise_maxima` would if that were one block.
void raise_tensor_amax(const Job& job, bool finite_only, char* amax);

// Fills in the factors of the job's blocks from their maxima.
void choose_factors(const Job& job, const char* maxima, const char* tensor_amax, char* before,
                    char* after);

// Finds the factors and any zero points of the job's blocks, under minmax or in a search. They lie
// in `scratch`, of which it needs `survey_bytes`, aligned to 8.
int64_t survey_bytes(const Job& job);
Scales survey_blocks(const Job& job, const char* tensor_amax, char* scratch);

// A tensor core's product, for matrices that fill enough of a tile.
bool suits_tensor_core_tiles(const Summing& summing, const Matrices& matrices);
void multiply_in_tiles(const Summing& summing, const Matrices& matrices, cudaStream_t stream);

}  // namespace qfast::gpu
