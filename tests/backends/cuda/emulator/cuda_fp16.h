// Stands in for CUDA's header. As on a GPU, any NaN converts to all ones.
#pragma once

#include <cuda_runtime.h>

#include "core/patterns.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half x) { return x.bits; }

inline float __half2float(__half x) {
  using namespace qfast::gpu;
  return as_real((x.bits & 0x7FFF) > 0x7C00 ? 0x7FFFFFFFu : widen<Binary16>(uint32_t{x.bits}));
}

// Only for values that float16 holds.
inline __half __float2half_rn(float x) {
  using namespace qfast::gpu;
  return {static_cast<uint16_t>(x != x ? 0x7FFF : narrow<Binary16>(bit_cast<uint32_t>(x)))};
}
