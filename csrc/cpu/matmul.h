// Shares a matrix product out among threads.
#pragma once

#include "cpu/kernels.h"

namespace qfast {

void matmul(const Kernels& kernels, const Summing& summing, const Matrices& matrices);

}  // namespace qfast
