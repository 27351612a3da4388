// NVIDIA's units, which align terms to the largest exponent and truncate them. Their sums are exact
// in float64, and are rounded afterwards.
#pragma once

#include "core/units/terms.h"

namespace qfast::QFAST_ISA {

// How many of the last bits that alignment keeps there are in 1.
template <class V, int n, class Terms>
QFAST_INLINE Rows<V, n> alignment(const Unit& k, const Rows<V, n>& c, const Terms& terms) {
  const auto start = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
    return larger(power_in_format(c.at[i], splat<V>(k.lowest_sum)), splat<V>(k.least_top));
  });
  const auto top = top_power(start, terms, {0, static_cast<int>(k.block), 1});
  return by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
    const auto power = as_real(top.at[i]), most = as_real(splat<V>(two_to(far)));
    return steps_in(bit_cast<V>(power < most ? power : most), k.fraction_bits);
  });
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

  template <class V, int n, class Terms>
  static QFAST_INLINE Rows<V, n> add_block(const Unit& k, const Rows<V, n>& c, const Terms& terms) {
    const auto steps = alignment(k, c, terms);
    auto count = by_row<n>(
        [&](int i) QFAST_INLINE_LAMBDA { return truncated(times(c.at[i], steps.at[i])); });
    count = add_truncated(count, steps, terms, {0, static_cast<int>(k.block), 1});
    return by_row<n>([&](int i)
                         QFAST_INLINE_LAMBDA { return times(count.at[i], inverse(steps.at[i])); });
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

  template <class V, int n, class Terms>
  static QFAST_INLINE Rows<V, n> add_block(const Unit& k, const Rows<V, n>& c, const Terms& terms) {
    const auto steps = alignment(k, c, terms);
    auto count = by_row<n>(
        [&](int i) QFAST_INLINE_LAMBDA { return truncated(times(c.at[i], steps.at[i])); });
    for (int first = 0; first < k.block; first += group) {
      Rows<V, n> term{};
      QFAST_UNROLL_SOME
      for (int t = first; t < first + group; ++t) {
        term = by_row<n>(
            [&](int i) QFAST_INLINE_LAMBDA { return plus(term.at[i], product_at(terms, t, i)); });
      }
      count = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
        return plus(count.at[i], truncated(times(term.at[i], steps.at[i])));
      });
    }
    return by_row<n>([&](int i)
                         QFAST_INLINE_LAMBDA { return times(count.at[i], inverse(steps.at[i])); });
  }
};

}  // namespace qfast::QFAST_ISA
