// The kernels' entry points, from which job.cpp chooses. Scales are arrays of the working dtype's
// dtype.
#pragma once

#include "cuda/job.h"
#include "cuda/tiles.h"

namespace qfast::gpu {

// Contiguous, unscaled, seeded if stochastic, with one dtype and no table or codes.
void round_dense(const Job& job);

// Anything, with the job's scales. If it has blocks instead, each tile is one of them, or a pack of
// them, and finds its own scales.
void round_tiles(const Job& job, const Tiles& tiles, const char* tensor_amax);

// Raises each block's entry of `maxima` to its amax.
void raise_maxima(const Job& job, const Tiles& tiles, bool finite_only, char* maxima);

// Fills in the factors of the job's blocks from their maxima.
void choose_factors(const Job& job, const char* maxima, const char* tensor_amax, char* before,
                    char* after);

}  // namespace qfast::gpu
