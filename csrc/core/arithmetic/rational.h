// Sums, products, quotients and square roots, rounded to odd in float32 or float64 lanes.
//
// These are real floating-point operations, which need the default floating-point environment.
#pragma once

#include "core/constants.h"
#include "core/patterns.h"

namespace qfast::QFAST_ISA {

// The exact result, once rounded to odd in the working dtype, is from `lo` to `hi` in magnitude.
template <class V>
struct Enclosure {
  V lo, hi;
  V unknown;  // has its sign bit set where the ends mean nothing
};

template <class V>
QFAST_INLINE V size_of(V x) {
  return x & splat<V>(Working<V>::sign - 1);
}

template <class V>
QFAST_INLINE V max_unsigned(V a, V b) {
  return a < b ? b : a;
}

// Whether a magnitude is from `least` up to, but not including, `end`.
template <class V>
QFAST_INLINE auto is_within(V size, uint64_t least, uint64_t end) {
  return size - splat<V>(least) < splat<V>(end - least);
}

// From the nearest value. `error` is the exact magnitude less that one's, in any unit.
template <class V>
QFAST_INLINE V odd_from(V nearest, V error) {
  return (nearest + sar(error, lane_bits<V> - 1)) | min_unsigned(error, splat<V>(1));
}

// Terms that cancel give -0 if `down` is the sign bit.
template <class V>
QFAST_INLINE Enclosure<V> enclose_sum(V x, V y, V down) {
  using C = Working<V>;
  const auto a = as_real(x), b = as_real(y), real_sum = a + b, of_b = real_sum - a;
  const V sum = bit_cast<V>(real_sum), low = bit_cast<V>((a - (real_sum - of_b)) + (b - of_b));
  const V larger = max(size_of(x), size_of(y));
  const V inexact = is_within(size_of(low), 1, C::infinity) ? splat<V>(1) : V{};
  const V odd = (sum - ((sum ^ low) >> (C::bits - 1) & inexact)) | inexact;
  const V result = sum == 0 ? (x | y) & down : odd;
  // Below the last binade, no step of the sum overflows.
  const auto may_overflow = is_within(larger, C::infinity - C::smallest_normal, C::infinity);
  return {result, result, may_overflow ? ~V{} : V{}};
}

// |x y| - |z|, where one of the three is the others' product, quotient or root, to nearest. In
// units of the product's last bit it fits a lane, so the high bits of each side are not needed.
template <class V>
QFAST_INLINE V excess(V x, V y, V z) {
  using C = Working<V>;
  const auto steps = [](V size) {
    return (size & splat<V>(C::smallest_normal - 1)) | splat<V>(C::smallest_normal);
  };
  const V places = (z >> C::man_bits) - (x >> C::man_bits) - (y >> C::man_bits);
  return steps(x) * steps(y) - shl(steps(z), places + splat<V>(C::bias + C::man_bits));
}

template <Operation operation, class V>
QFAST_INLINE Enclosure<V> enclose_product(V x, V y) {
  using C = Working<V>;
  V nearest;
  if constexpr (operation == Operation::mul) nearest = bit_cast<V>(as_real(x) * as_real(y));
  if constexpr (operation == Operation::div) nearest = bit_cast<V>(as_real(x) / as_real(y));
  if constexpr (operation == Operation::sqrt) nearest = bit_cast<V>(Lanes<V>::sqrt(as_real(x)));
  const V a = size_of(x), b = operation == Operation::sqrt ? a : size_of(y), r = size_of(nearest);
  const V error = operation == Operation::mul   ? excess(a, b, r)
                  : operation == Operation::div ? 0 - excess(r, b, a)
                                                : 0 - excess(r, r, a);
  // A zero, an infinity or a NaN gives an exact result, and so does a negative number's root.
  const V furthest = operation == Operation::sqrt ? x - 1 : max_unsigned(a - 1, b - 1);
  const auto ordinary = furthest < splat<V>(C::infinity - 1);
  const V result = ordinary ? odd_from(nearest, error) : nearest;
  const V abnormal =
      (min(min(a, b), r) - splat<V>(C::smallest_normal + 1)) | (splat<V>(C::infinity - 1) - r);
  return {result, result, ordinary ? abnormal : V{}};
}

// An odd number in an enclosure may stand for any between its two neighbours.
template <class V>
QFAST_INLINE V odd_step(V x) {
  return less(size_of(x), splat<V>(Working<V>::infinity)) ? x & 1 : V{};
}

template <class V>
QFAST_INLINE Enclosure<V> enclose_fused(V x, V y, V z, V down) {
  const Enclosure<V> product = enclose_product<Operation::mul>(x, y);
  const Enclosure<V> one = enclose_sum(product.lo - odd_step(product.lo), z, down);
  const Enclosure<V> other = enclose_sum(product.lo + odd_step(product.lo), z, down);
  return {min_unsigned(one.lo, other.lo), max_unsigned(one.lo, other.lo),
          product.unknown | one.unknown | other.unknown | (one.lo ^ other.lo)};
}

}  // namespace qfast::QFAST_ISA
