// The whole rounding: the magnitude, then the ends of the range and the sign.
#pragma once

#include "core/magnitude.h"

namespace qfast::QFAST_ISA {

template <class V>
QFAST_INLINE V by_sign(V x, const BySign<V>& choices) {
  return less(x, V{}) ? choices.negative : choices.positive;
}

// Gives a rounded magnitude the sign of `x`, and saturates it.
template <Shape shape, class V>
QFAST_INLINE V capped_with_sign(V rounded, V x, const Constants<V>& k) {
  const V sign = x & splat<V>(Working<V>::sign);
  if constexpr (shape == Shape::posit) {
    // Unsigned, since a posit may round up into the sign bit.
    return x == sign ? V{} : min_unsigned(rounded, k.cap.positive) | sign;
  } else {
    // A signed minimum moves no negative pattern, and this unsigned one moves no positive pattern.
    const V capped = min_unsigned(min(rounded | sign, k.cap.positive), k.cap.negative);
    return capped == k.missing_zero ? V{} : capped;
  }
}

// A rounded fixed-point number modulo 2^width.
template <class V>
QFAST_INLINE V wrapped(V rounded, V x, const Constants<V>& k) {
  const V steps = to_steps(rounded, k.wrap_base);
  const V twos_complement = less(x, V{}) ? 0 - steps : steps;
  const V integer = ((twos_complement + k.wrap_offset) & k.wrap_mask) - k.wrap_offset;
  return capped_with_sign<Shape::grid>(from_steps(max(integer, 0 - integer), k.wrap_base), integer,
                                       k);
}

// Rounds the working dtype's patterns in `x`. Each lane of `noise` has R at its top.
template <Shape shape, Mode mode, Path path, class V>
QFAST_INLINE V round_lanes(V x, V noise, const Rounding<V>& rounding) {
  using C = Working<V>;
  const Constants<V>& k = rounding.constants;
  const V a = x & splat<V>(C::sign - 1);
  const V rounded = round_magnitude<shape, mode, path>(x, a, noise, rounding);
  V result = capped_with_sign<shape>(rounded, x, k);
  if constexpr (path == Path::fast) return result;

  if constexpr (shape == Shape::grid) {
    if (rounding.wraps) result = wrapped(rounded, x, k);
    result = rounded >= by_sign(x, k.escape) ? by_sign(x, k.beyond) : result;
    result = a == 0 ? by_sign(x, k.zero) : result;
  }
  result = a == splat<V>(C::infinity) ? by_sign(x, k.infinite) : result;
  return less(splat<V>(C::infinity), a) ? splat<V>(C::nan) : result;
}

// Whether any lane of any vector is outside the ordinary magnitudes.
template <Shape shape, Mode mode, class V, int count>
QFAST_INLINE bool needs_slow_path(const V (&x)[count], const Constants<V>& k) {
  V largest{}, least_below = ~V{};
  QFAST_UNROLL
  for (const V& lanes : x) {
    const V a = lanes & splat<V>(Working<V>::sign - 1);
    largest = max(largest, a);
    // Zero is ordinary: less one, it is the largest unsigned number.
    least_below = min_unsigned(least_below, a - 1);
  }
  if constexpr (shape == Shape::posit && is_stochastic(mode)) {
    largest = least_below < k.least_ordinary - 1 ? splat<V>(Working<V>::nan) : largest;
  }
  return any_less(k.ordinary, largest);
}

// The same rounding, with each constant in every lane.
template <class V>
QFAST_INLINE Rounding<V> broadcast(const Rounding<uint64_t>& rounding) {
  const auto all = [](uint64_t word) { return splat<V>(word); };
  const auto both = [&](BySign<uint64_t> pair) {
    return BySign<V>{all(pair.positive), all(pair.negative)};
  };
  const Constants<uint64_t>& k = rounding.constants;
  return {
      rounding.shape,
      rounding.mode,
      rounding.normalizes,
      rounding.wraps,
      rounding.flushes,
      {all(k.kept_base),    all(k.kept_limit),     all(k.regime_shift), all(k.parity),
       all(k.nothing),      all(k.smallest),       all(k.least_kept),   both(k.last_to_underflow),
       all(k.underflow),    all(k.unused_bits),    all(k.drawn_bits),   both(k.cap),
       all(k.missing_zero), all(k.least_ordinary), all(k.ordinary),     both(k.escape),
       both(k.beyond),      both(k.zero),          both(k.infinite),    all(k.wrap_base),
       all(k.wrap_mask),    all(k.wrap_offset)}};
}

}  // namespace qfast::QFAST_ISA
