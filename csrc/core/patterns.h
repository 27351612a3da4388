// IEEE bit patterns as integers. A magnitude's pattern grows with its value, so patterns compare
// as values do, and a carry out of the mantissa lands on the next power of two.
//
// Every floating-point operation here is exact and sees no subnormal, so neither flush-to-zero nor
// the rounding direction can change a result.
#pragma once

#include "core/lanes.h"

namespace qfast::QFAST_ISA {

template <int exp_bits, int mantissa_bits>
struct Binary {
  static constexpr int bits = 1 + exp_bits + mantissa_bits;
  static constexpr int man_bits = mantissa_bits;
  static constexpr uint64_t bias = (uint64_t{1} << (exp_bits - 1)) - 1;
  static constexpr uint64_t sign = uint64_t{1} << (bits - 1);
  static constexpr uint64_t smallest_normal = uint64_t{1} << man_bits;
  static constexpr uint64_t one = bias << man_bits;
  static constexpr uint64_t infinity = (2 * bias + 1) << man_bits;
  static constexpr uint64_t nan = infinity | smallest_normal >> 1;
};

using Binary16 = Binary<5, 10>;
using Binary32 = Binary<8, 23>;

// The float that fills a lane.
template <class V>
using Working = Binary<lane_bits<V> == 32 ? 8 : 11, lane_bits<V> == 32 ? 23 : 52>;

// The exponent field, with subnormals counted in the first binade, whose step they share.
template <class V>
QFAST_INLINE V binade(V magnitude) {
  return max(magnitude >> Working<V>::man_bits, splat<V>(1));
}

template <class V>
QFAST_INLINE V significand(V magnitude) {
  return magnitude - ((binade(magnitude) - 1) << Working<V>::man_bits);
}

// The float equal to an integer below 2^man_bits.
template <class V>
QFAST_INLINE auto to_real(V integer) {
  using C = Working<V>;
  const V unit_step = splat<V>((C::bias + C::man_bits) << C::man_bits);
  return as_real(integer | unit_step) - as_real(unit_step);
}

// Gives a subnormal its leading bit and an exponent field of zero or less. Zero gives garbage.
template <class V>
QFAST_INLINE V normalize(V magnitude) {
  using C = Working<V>;
  const V subnormal = magnitude & splat<V>(C::smallest_normal - 1);
  const V normal =
      bit_cast<V>(to_real(subnormal)) - splat<V>((C::bias + C::man_bits - 1) << C::man_bits);
  return magnitude == subnormal ? normal : magnitude;
}

// Undoes `normalize`, for a value that the working dtype holds.
template <class V>
QFAST_INLINE V denormalize(V pattern) {
  using C = Working<V>;
  const V hidden = splat<V>(C::smallest_normal);
  const V subnormal = shr((pattern & (hidden - 1)) | hidden, 1 - sar(pattern, C::man_bits));
  return less(pattern, hidden) ? subnormal : pattern;
}

// A magnitude as a whole number of steps, modulo the lane. A step is the working dtype's own at
// `field`.
template <class V>
QFAST_INLINE V to_steps(V magnitude, V field) {
  const V drop = field - binade(magnitude);
  return shr(significand(magnitude), drop) | shl(significand(magnitude), 0 - drop);
}

// Undoes `to_steps`, for a significand's worth of steps. Read as a pattern, `steps` is that many of
// the smallest subnormal.
template <class V>
QFAST_INLINE V from_steps(V steps, V field) {
  const V scaled = denormalize(normalize(steps) + ((field - 1) << Working<V>::man_bits));
  return steps == 0 ? steps : scaled;
}

// From a narrower float, in the low bits of each lane, to the working dtype.
template <class Narrow, class V>
QFAST_INLINE V widen(V x) {
  using C = Working<V>;
  const V magnitude = x & splat<V>(Narrow::sign - 1);
  const V shifted = magnitude << (C::man_bits - Narrow::man_bits);
  const V subnormal = bit_cast<V>(to_real(magnitude)) -
                      splat<V>((Narrow::bias + Narrow::man_bits - 1) << C::man_bits);
  V wide = shifted + splat<V>((C::bias - Narrow::bias) << C::man_bits);
  wide = less(magnitude, splat<V>(Narrow::smallest_normal)) ? subnormal : wide;
  wide = less(magnitude, splat<V>(Narrow::infinity)) ? wide : shifted | splat<V>(C::infinity);
  wide = magnitude == 0 ? magnitude : wide;
  return wide | (x ^ magnitude) << (C::bits - Narrow::bits);
}

// Undoes `widen`, for a value that the narrower float holds.
template <class Narrow, class V>
QFAST_INLINE V narrow(V x) {
  using C = Working<V>;
  const V magnitude = x & splat<V>(C::sign - 1);
  const V rebiased = magnitude - splat<V>((C::bias - Narrow::bias) << C::man_bits);
  const V special = magnitude & splat<V>((Narrow::sign << (C::man_bits - Narrow::man_bits)) - 1);
  const V aligned = less(magnitude, splat<V>(C::infinity)) ? denormalize(rebiased) : special;
  return aligned >> (C::man_bits - Narrow::man_bits) | (x ^ magnitude) >> (C::bits - Narrow::bits);
}

}  // namespace qfast::QFAST_ISA
