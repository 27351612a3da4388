// The MI100's unit: the exact sum of c and a block, rounded once to float32.
#pragma once

#include "core/units/terms.h"

namespace qfast::QFAST_ISA {

template <int block>
struct ExactUnit {
  static constexpr bool rounds = true, takes_scales = false;

  template <class V>
  static QFAST_INLINE Operand<V> operand(V x, V, V) {
    return {x, V{}};
  }

  template <class V>
  static QFAST_INLINE V start(V c) {
    return c;
  }

  template <class V, int n, class Terms>
  static QFAST_INLINE Rows<V, n> add_block(const Unit&, const Rows<V, n>& c, const Terms& terms) {
    // An exact zero is +0.
    auto sum = by_row<n>([&](int i) QFAST_INLINE_LAMBDA { return plus(c.at[i], V{}); });
    V errors{};
    QFAST_UNROLL
    for (int t = 0; t < block; ++t) {
      sum = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
        const auto s = as_real(sum.at[i]), p = as_real(product_at(terms, t, i)), next = s + p;
        // Taking the larger term away again is exact.
        errors |=
            (bit_cast<V>(next - s) ^ bit_cast<V>(p)) | (bit_cast<V>(next - p) ^ bit_cast<V>(s));
        return bit_cast<V>(next);
      });
    }
    if (QFAST_RARELY(any_less(V{}, magnitude_of(errors)))) {
      sum = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
        const auto finite = less(magnitude_of(sum.at[i]), splat<V>(Binary64::infinity));
        return finite ? sum_to_odd(c.at[i], terms, i) : sum.at[i];
      });
    }
    return by_row<n>([&](int i) QFAST_INLINE_LAMBDA { return to_single(sum.at[i]); });
  }

 private:
  template <class V, class Terms>
  static QFAST_INLINE V sum_to_odd(V c, const Terms& terms, int row) {
    // Shewchuk's expansion: parts that share no bit and have the exact sum, the smallest first.
    V parts[block + 1] = {c};
    QFAST_UNROLL
    for (int t = 0; t < block; ++t) {
      V carried = product_at(terms, t, row);
      QFAST_UNROLL
      for (int i = 0; i <= t; ++i) {
        const Pair<V> sum = two_sum(carried, parts[i]);
        carried = sum.high, parts[i] = sum.low;
      }
      parts[t + 1] = carried;
    }
    // The first error, from the top, outweighs all the parts below it.
    Pair<V> total{plus(parts[block], V{}), V{}};
    QFAST_UNROLL
    for (int i = block - 1; i >= 0; --i) {
      const Pair<V> next = two_sum(total.high, parts[i]);
      const auto exact = as_real(total.low) == 0;
      total = {exact ? next.high : total.high, exact ? next.low : total.low};
    }
    return to_odd(total);
  }
};

}  // namespace qfast::QFAST_ISA
