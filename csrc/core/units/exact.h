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

  template <class V, class Terms>
  static QFAST_INLINE V add_block(const Unit&, V c, const Terms& terms) {
    V sum = plus(c, V{}), errors{};  // an exact zero is +0
    QFAST_UNROLL
    for (int t = 0; t < block; ++t) {
      const auto s = as_real(sum), p = as_real(product_at(terms, t)), next = s + p;
      // Taking the larger term away again is exact.
      errors |= bit_cast<V>((next - s) - p) | bit_cast<V>((next - p) - s);
      sum = bit_cast<V>(next);
    }
    if (QFAST_RARELY(any_less(V{}, magnitude_of(errors)))) {
      const auto fits = as_real(magnitude_of(errors)) == 0;
      const auto finite = less(magnitude_of(sum), splat<V>(Binary64::infinity));
      sum = fits ? sum : finite ? sum_to_odd(c, terms) : sum;
    }
    return to_single(sum);
  }

 private:
  template <class V, class Terms>
  static QFAST_INLINE V sum_to_odd(V c, const Terms& terms) {
    // Shewchuk's expansion: parts that share no bit and have the exact sum, the smallest first.
    V parts[block + 1] = {c};
    QFAST_UNROLL
    for (int t = 0; t < block; ++t) {
      V carried = product_at(terms, t);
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
