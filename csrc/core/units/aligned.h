// NVIDIA's units, which align terms to the largest exponent and truncate them. Their sums are exact
// in float64, and are rounded afterwards.
#pragma once

#include "core/units/terms.h"

namespace qfast::QFAST_ISA {

// How many of the last bits that alignment keeps there are in 1.
template <class V, class Terms>
QFAST_INLINE V alignment(const Unit& k, V c, const Terms& terms) {
  const V start = larger(power_in_format(c, splat<V>(k.lowest_sum)), splat<V>(k.least_top));
  return steps_in(top_power(start, terms, 0, static_cast<int>(k.block), 1), k.fraction_bits);
}

struct AlignedUnit {
  static constexpr bool rounds = false, takes_scales = true;

  // A scale is a power of two.
  template <class V>
  static QFAST_INLINE Operand<V> operand(V x, V scale, V lowest) {
    return {times(x, scale), times(power_in_format(x, lowest), scale)};
  }

  template <class V>
  static QFAST_INLINE V start(V c) {
    return c;
  }

  template <class V, class Terms>
  static QFAST_INLINE V add_block(const Unit& k, V c, const Terms& terms) {
    const V steps = alignment(k, c, terms), count = truncated(times(c, steps));
    return times(add_truncated(count, steps, terms, 0, static_cast<int>(k.block), 1),
                 inverse(steps));
  }
};

// A term is the exact sum of a group of products, and has the exponent of their scales.
struct GroupedUnit : AlignedUnit {
  static constexpr int group = 16;

  // `lowest` is the scale format's.
  template <class V>
  static QFAST_INLINE Operand<V> operand(V x, V scale, V lowest) {
    return {times(x, scale), as_real(x) == 0 ? V{} : power_in_format(scale, lowest)};
  }

  template <class V, class Terms>
  static QFAST_INLINE V add_block(const Unit& k, V c, const Terms& terms) {
    const V steps = alignment(k, c, terms);
    V count = truncated(times(c, steps));
    for (int first = 0; first < k.block; first += group) {
      V term{};
      QFAST_UNROLL_SOME
      for (int t = 0; t < group; ++t) term = plus(term, product_at(terms, first + t));
      count = plus(count, truncated(times(term, steps)));
    }
    return times(count, inverse(steps));
  }
};

}  // namespace qfast::QFAST_ISA
