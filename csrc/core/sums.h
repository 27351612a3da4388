// Sums of float64 patterns, with enough of what lies past their last bit to round them once.
//
// These are real floating-point operations, which need the default floating-point environment.
// Operands lie within 2^+-450, so no product overflows or loses a bit to underflow.
#pragma once

#include "core/magnitude.h"

namespace qfast::QFAST_ISA {

using Binary64 = Working<uint64_t>;

template <class V>
QFAST_INLINE V magnitude_of(V x) {
  return x & splat<V>(Binary64::sign - 1);
}

template <class V>
QFAST_INLINE V plus(V x, V y) {
  return bit_cast<V>(as_real(x) + as_real(y));
}

template <class V>
QFAST_INLINE V times(V x, V y) {
  return bit_cast<V>(as_real(x) * as_real(y));
}

// The power of two at or below a normal magnitude. NaN gives infinity.
template <class V>
QFAST_INLINE V power_of(V x) {
  return x & splat<V>(Binary64::infinity);
}

// Of two magnitudes, or y if x is NaN. AVX2 has this for floats, and not for 64-bit integers.
template <class V>
QFAST_INLINE V larger(V x, V y) {
  const auto a = as_real(x), b = as_real(y);
  return bit_cast<V>(a > b ? a : b);
}

// Exactly high + low. If `high` is not finite, `low` is NaN.
template <class V>
struct Pair {
  V high, low;
};

// Knuth's two-sum.
template <class V>
QFAST_INLINE Pair<V> two_sum(V x, V y) {
  const auto a = as_real(x), b = as_real(y), sum = a + b, of_b = sum - a;
  return {bit_cast<V>(sum), bit_cast<V>((a - (sum - of_b)) + (b - of_b))};
}

// Dekker's product. Rounding a pattern to its high 26 bits leaves 26 and a sign.
template <class V>
QFAST_INLINE Pair<V> two_product(V x, V y) {
  const auto head = [](V v) { return as_real((v + (1 << 26)) >> 27 << 27); };
  const auto a = head(x), b = head(y), rest_a = as_real(x) - a, rest_b = as_real(y) - b;
  const auto product = as_real(x) * as_real(y);
  const auto low = (((a * b - product) + a * rest_b) + rest_a * b) + rest_a * rest_b;
  return {bit_cast<V>(product), low == low ? bit_cast<V>(low) : V{}};
}

// 1 where a pair's low part is a number other than zero.
template <class V>
QFAST_INLINE V is_inexact(const Pair<V>& x) {
  return as_real(magnitude_of(x.low)) > 0 ? splat<V>(1) : V{};
}

template <class V>
QFAST_INLINE V toward_zero(const Pair<V>& x) {
  return x.high - ((x.high ^ x.low) >> 63 & is_inexact(x));
}

// Rounding this again gives what one rounding would, if that keeps 51 bits at most.
template <class V>
QFAST_INLINE V to_odd(const Pair<V>& x) {
  return toward_zero(x) | is_inexact(x);
}

// A float64, rounded toward zero, and the bits that follow. The last of those is sticky.
constexpr int tail_bits = 40;

template <class V>
struct Extended {
  V head, tail;
};

template <class V>
QFAST_INLINE V sticky_shr(V x, V count) {
  return shr(x, count) | (shl(shr(x, count), count) == x ? V{} : splat<V>(1));
}

template <class V>
QFAST_INLINE Extended<V> extend(const Pair<V>& x) {
  const V head = toward_zero(x), low = magnitude_of(x.low);
  const V steps =
      sticky_shr(significand(low), binade(magnitude_of(head)) - binade(low) - tail_bits);
  const V tail = head == x.high ? steps : (uint64_t{1} << tail_bits) - steps;
  return {head, is_inexact(x) == 0 ? V{} : tail};
}

// x + y. Rounding the two small parts to odd keeps all that a tail can show (Boldo and Melquiond).
template <class V>
QFAST_INLINE Extended<V> extended_sum(V x, const Pair<V>& y) {
  const Pair<V> small = two_sum(x, y.low), large = two_sum(y.high, small.high);
  const V rest = to_odd(two_sum(large.low, small.low));
  const Extended<V> sum = extend(two_sum(large.high, rest));
  // The plain sum has the right zero, infinity or NaN.
  const V plain = plus(x, y.high);
  const V any = as_real(magnitude_of(sum.head)) > 0 ? sum.head : plain;
  return {any, sum.tail};
}

// A float64 that `round_lanes` takes where it would take `x`. A sticky bit is enough unless the
// format keeps nearly all of the head. Then this makes the choice, and gives the neighbour itself.
template <Shape shape, Mode mode, class V>
QFAST_INLINE V collapse(const Extended<V>& x, V noise, const Constants<V>& k) {
  constexpr uint64_t whole = uint64_t{1} << tail_bits;
  const V a = magnitude_of(x.head), position = a - origin<shape, V>;
  const V kept = kept_bits<shape>(position, k), mask = shr(~V{}, kept), dropped = 64 - kept;
  const V fraction = shl(a & mask, tail_bits - dropped) | sticky_shr(x.tail, dropped);
  V added;
  if constexpr (is_stochastic(mode)) {
    added = offset<mode>(noise, k) >> (64 - tail_bits);
  } else {
    added = increment<mode>(splat<V>(whole - 1), shr(a, dropped) & 1, x.head);
  }
  const V chosen = (x.head & ~mask) + shl((fraction + added) >> tail_bits, dropped);
  const V sticky = x.head | 1;
  const V either =
      less(dropped, splat<V>(tail_bits - 4)) ? (less(a, k.least_kept) ? sticky : chosen) : sticky;
  return x.tail == 0 ? x.head : either;
}

// x modulo a power of two, with its sign.
template <class V>
QFAST_INLINE V remainder(V x, V period) {
  const V finer = binade(period) + Binary64::man_bits - binade(magnitude_of(x));
  const V multiple = x & shl(~V{}, max(finer, V{}));
  return less(magnitude_of(x), period) ? x : bit_cast<V>(as_real(x) - as_real(multiple));
}

// A product of under four periods that wraps as this one does, and gives any sum the same sign.
template <class V>
QFAST_INLINE Pair<V> unwound(const Pair<V>& p, V period) {
  const V twice = period + Binary64::smallest_normal, a = magnitude_of(p.high);
  const V high = plus(remainder(p.high, period), twice | (p.high ^ a));
  const V far = less(a, twice + Binary64::smallest_normal) ? V{}
                : less(a, splat<V>(Binary64::infinity))    ? a
                                                           : V{};
  const Pair<V> near = two_sum(high, remainder(p.low, period));
  return {far == 0 ? p.high : near.high, far == 0 ? p.low : near.low};
}

}  // namespace qfast::QFAST_ISA
