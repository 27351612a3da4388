// Shares a matrix product out among threads.
#pragma once

#include "cpu/kernels.h"

namespace qfast {

// How many panels one matrix of a result has.
int64_t panel_count(int64_t rows, int64_t columns);

// Works out `count` parts of the result, from `start` on. A unit's parts are panels, and an
// accumulator's are elements.
void matmul(const Kernels& kernels, const Summing& summing, const Matrices& matrices, int64_t start,
            int64_t count);

}  // namespace qfast
