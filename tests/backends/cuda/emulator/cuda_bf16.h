// Stands in for CUDA's header. As on a GPU, subnormals are kept, -0 is below +0, and any NaN that
// an operation gives is all ones.
#pragma once

#include <cuda_fp16.h>

struct __nv_bfloat162 {
  uint16_t low, high;
};

namespace emulator {

inline double value_of(uint16_t bits) { return qfast::gpu::as_real(uint32_t{bits} << 16); }

inline uint16_t to_bfloat16(double x) {
  return x != x ? 0x7FFF : qfast::gpu::bit_cast<uint32_t>(nearest(x, 8, -126, 127)) >> 16;
}

// float64 has over twice the precision, so rounding to it first changes no sum or product.
template <class Operation>
__nv_bfloat162 pairwise(__nv_bfloat162 a, __nv_bfloat162 b, Operation operation) {
  return {to_bfloat16(operation(value_of(a.low), value_of(b.low))),
          to_bfloat16(operation(value_of(a.high), value_of(b.high)))};
}

// NaN only if both are.
inline double greater(double a, double b) {
  return a == b ? (std::signbit(a) ? b : a) : std::fmax(a, b);
}

}  // namespace emulator

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  return {emulator::to_bfloat16(low), emulator::to_bfloat16(high)};
}

inline __nv_bfloat162 __habs2(__nv_bfloat162 a) {
  return emulator::pairwise(a, a, [](double x, double) { return std::fabs(x); });
}

inline __nv_bfloat162 __hadd2_rn(__nv_bfloat162 a, __nv_bfloat162 b) {
  return emulator::pairwise(a, b, std::plus<>());
}

inline __nv_bfloat162 __hsub2_rn(__nv_bfloat162 a, __nv_bfloat162 b) {
  return emulator::pairwise(a, b, std::minus<>());
}

inline __nv_bfloat162 __hmul2_rn(__nv_bfloat162 a, __nv_bfloat162 b) {
  return emulator::pairwise(a, b, std::multiplies<>());
}

inline __nv_bfloat162 __hmax2(__nv_bfloat162 a, __nv_bfloat162 b) {
  return emulator::pairwise(a, b, emulator::greater);
}

inline __nv_bfloat162 __hmin2(__nv_bfloat162 a, __nv_bfloat162 b) {
  return emulator::pairwise(a, b, [](double x, double y) { return -emulator::greater(-x, -y); });
}

inline __nv_bfloat162 __hmax2_nan(__nv_bfloat162 a, __nv_bfloat162 b) {
  return emulator::pairwise(a, b, [](double x, double y) {
    return std::isunordered(x, y) ? x + y : emulator::greater(x, y);
  });
}
