// Shares a matrix product out among threads.
#pragma once

#include "cpu/kernels.h"

namespace qfast {

// Works out `count` elements of the result, from `start` on.
void matmul(const Kernels& kernels, const Summing& summing, const Matrices& matrices, int64_t start,
            int64_t count);

}  // namespace qfast
