// Stands in for CUDA's header. As on a GPU, any NaN converts to all ones.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "core/patterns.h"

struct __half {
  uint16_t bits;
};
struct __half2 {
  __half low, high;
};

namespace emulator {

// To nearest even, in a format of that precision whose normal exponents have that range.
inline float nearest(double x, int precision, int lowest, int highest) {
  const int last = std::clamp(std::ilogb(x), lowest, highest) + 1 - precision;
  const double rounded = std::ldexp(std::rint(std::ldexp(x, -last)), last);
  return std::ilogb(rounded) > highest ? std::copysign(HUGE_VAL, x) : rounded;
}

}  // namespace emulator

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half x) { return x.bits; }

inline float __half2float(__half x) {
  using namespace qfast::gpu;
  return as_real((x.bits & 0x7FFF) > 0x7C00 ? 0x7FFFFFFFu : widen<Binary16>(uint32_t{x.bits}));
}

inline __half __float2half_rn(float x) {
  using namespace qfast::gpu;
  if (x != x) return {0x7FFF};
  const auto rounded = bit_cast<uint32_t>(emulator::nearest(x, 11, -14, 15));
  return {static_cast<uint16_t>(narrow<Binary16>(rounded))};
}

inline __half2 __floats2half2_rn(float low, float high) {
  return {__float2half_rn(low), __float2half_rn(high)};
}
