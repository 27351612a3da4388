// NEON, on 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "cpu/vectors.h"

namespace qfast::QFAST_ISA {

// NEON reads only the low byte of a shift count, as signed, so counts are capped first.
template <>
struct Lanes<V32> : VectorLanes32 {
  static QFAST_INLINE Real sqrt(Real x) { return Real(vsqrtq_f32(float32x4_t(x))); }
  static QFAST_INLINE V32 lookup(const char* array, int64_t size, V32 index) {
    if (size > 16) return lookup_each(array, index);
    const uint8x16_t bytes = uint8x16_t(index * 0x04040404 + 0x03020100);
    return V32(size <= 4 ? vqtbl1q_u8(load<uint8x16_t>(array), bytes)
                         : vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(array)), bytes));
  }
  static QFAST_INLINE int32x4_t capped(V32 n) { return int32x4_t(vminq_u32(n, vdupq_n_u32(32))); }
  static QFAST_INLINE V32 shl(V32 x, V32 n) { return vshlq_u32(x, capped(n)); }
  static QFAST_INLINE V32 shr(V32 x, V32 n) { return vshlq_u32(x, -capped(n)); }
  static QFAST_INLINE bool any_less(Signed a, Signed b) { return vmaxvq_u32(V32(a < b)) != 0; }
};

template <>
struct Lanes<V64> : VectorLanes64 {
  static QFAST_INLINE Real sqrt(Real x) { return Real(vsqrtq_f64(float64x2_t(x))); }
  static QFAST_INLINE Real truncate(Real x) { return Real(vrndq_f64(float64x2_t(x))); }
  static QFAST_INLINE Real floor(Real x) { return Real(vrndmq_f64(float64x2_t(x))); }
  static QFAST_INLINE Singles narrow(Real x) { return Singles(vcvt_f32_f64(float64x2_t(x))); }
  static QFAST_INLINE Real widen(Singles x) { return Real(vcvt_f64_f32(float32x2_t(x))); }
  static QFAST_INLINE V64 lookup(const char* array, int64_t, V64 index) {
    return lookup_each(array, index);
  }
  static QFAST_INLINE int64x2_t capped(V64 n) { return int64x2_t(n < 64 ? n : V64{64, 64}); }
  static QFAST_INLINE V64 shl(V64 x, V64 n) { return V64(vshlq_u64(uint64x2_t(x), capped(n))); }
  static QFAST_INLINE V64 shr(V64 x, V64 n) { return V64(vshlq_u64(uint64x2_t(x), -capped(n))); }
  static QFAST_INLINE bool any_less(Signed a, Signed b) { return vmaxvq_u32(V32(a < b)) != 0; }
};

// Arm cores notice a run of whole-line stores and stream it by themselves.
template <class T>
QFAST_INLINE void store_streaming(void* dst, T value) {
  store(dst, value);
}

inline void fence() {}

QFAST_INLINE V32 load_float16(const void* src) { return V32(vcvt_f32_f16(load<float16x4_t>(src))); }
QFAST_INLINE V32 load_bfloat16(const void* src) { return vshll_n_u16(load<uint16x4_t>(src), 16); }
QFAST_INLINE V64 load_words(const void* src) { return V64(vmovl_u32(load<uint32x2_t>(src))); }

QFAST_INLINE float16x4_t pack_float16(V32 x) { return vcvt_f16_f32(float32x4_t(x)); }
QFAST_INLINE uint16x4_t pack_bfloat16(V32 x) { return vshrn_n_u32(x, 16); }
QFAST_INLINE uint32x2_t pack_words(V64 x) { return vmovn_u64(uint64x2_t(x)); }

QFAST_INLINE void store_bytes(char* dst, const V32 (&magnitudes)[8], const V32 (&x)[8], char sign) {
  const auto codes = [&](int i) {
    return uint16x8_t(magnitudes[i] | (sar(x[i], 31) & static_cast<uint8_t>(sign)));
  };
  const auto halves = [&](int i) { return uint8x16_t(vuzp1q_u16(codes(i), codes(i + 1))); };
  store(dst, vuzp1q_u8(halves(0), halves(2)));
  store(dst + 16, vuzp1q_u8(halves(4), halves(6)));
}

template <int blocks, class V, class Combine>
QFAST_INLINE V combine_pairs(V a, V b, Combine combine) {
  return combine(V(vuzp1q_u32(V32(a), V32(b))), V(vuzp2q_u32(V32(a), V32(b))));
}

using PhiloxLanes = V32;
constexpr int philox_ways = 4;

template <>
QFAST_INLINE Product<V32> multiply(V32 x, uint32_t factor) {
  const V32 first = V32(vmull_n_u32(vget_low_u32(x), factor));
  const V32 second = V32(vmull_high_n_u32(x, factor));
  return {vuzp2q_u32(first, second), vuzp1q_u32(first, second)};
}

QFAST_INLINE V32 counter_order() { return V32{0, 1, 2, 3}; }

QFAST_INLINE PhiloxWords<V32> counters_at(const uint64_t* counters) {
  const V32 first = load<V32>(counters), second = load<V32>(counters + 2);
  return {vuzp1q_u32(first, second), vuzp2q_u32(first, second), V32{}, V32{}};
}

QFAST_INLINE void store_philox(uint32_t* dst, const PhiloxWords<V32>& words) {
  const uint32x4x4_t all{{words.w0, words.w1, words.w2, words.w3}};
  vst4q_u32(dst, all);
}

}  // namespace qfast::QFAST_ISA
