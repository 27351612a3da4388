// The MI300's unit. It sums a block as NVIDIA's do, and then aligns that and c by rounding down.
#pragma once

#include "core/units/aligned.h"

namespace qfast::QFAST_ISA {

template <int block>
struct FlooredUnit : AlignedUnit {
  static constexpr bool rounds = true, takes_scales = false;

  template <class V, int n, class Terms>
  static QFAST_INLINE Rows<V, n> add_block(const Unit&, const Rows<V, n>& c, const Terms& terms) {
    Dots<V, n> dot = dots_of<V, n>(terms, {0, block, apart ? 2 : 1});
    if constexpr (apart) {
      const Dots<V, n> even = dot, odd = dots_of<V, n>(terms, {1, block, 2});
      dot.top = by_row<n>(
          [&](int i) QFAST_INLINE_LAMBDA { return larger(even.top.at[i], odd.top.at[i]); });
      dot.sum = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
        const V steps = steps_in(dot.top.at[i], kept);
        return plus(floored(even.sum.at[i], steps), floored(odd.sum.at[i], steps));
      });
    } else {
      add_overflows(dot, terms);
    }
    const V lowest = splat<V>(two_to(-126));
    const auto sum = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
      const V of_c = larger(power_of(c.at[i]), lowest), top = larger(dot.top.at[i], of_c);
      V start = c.at[i];
      if constexpr (apart) {
        start = as_real(times(of_c, splat<V>(two_to(kept + 1)))) < as_real(top) ? V{} : start;
      }
      // No bit below 2^-157 outlasts the next step, so that need not know of subnormals.
      const V steps = steps_in(larger(top, splat<V>(two_to(-125))), 32);
      return plus(floored(dot.sum.at[i], steps), floored(start, steps_in(top, kept)));
    });
    return by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
      // Down to 31 fraction bits. Infinity and a quiet NaN stay what they are.
      constexpr uint64_t dropped = (uint64_t{1} << (Binary64::man_bits - 31)) - 1;
      const V away = less(sum.at[i], V{}) ? splat<V>(dropped) : V{};
      return to_single((sum.at[i] + away) & ~dropped);
    });
  }

 private:
  static constexpr int kept = 24;             // fraction bits
  static constexpr bool apart = block == 16;  // FP8's even and odd products are summed so

  // A sum that is zero is +0, which makes an exact zero of the whole block +0 too.
  template <class V, int n>
  struct Dots {
    Rows<V, n> sum, top;
  };

  template <class V, int n, class Terms>
  static QFAST_INLINE Dots<V, n> dots_of(const Terms& terms, Range range) {
    const auto least = by_row<n>([](int) QFAST_INLINE_LAMBDA { return splat<V>(two_to(-far)); });
    const auto top = top_power(least, terms, range);
    const auto steps =
        by_row<n>([&](int i) QFAST_INLINE_LAMBDA { return steps_in(top.at[i], kept); });
    const auto count = add_truncated(Rows<V, n>{}, steps, terms, range);
    return {by_row<n>([&](int i)
                          QFAST_INLINE_LAMBDA { return times(count.at[i], inverse(steps.at[i])); }),
            top};
  }

  // A product of 2^128 or more is infinite.
  template <class V, int n, class Terms>
  static QFAST_INLINE void add_overflows(Dots<V, n>& dot, const Terms& terms) {
    V highest = dot.top.at[0];
    QFAST_UNROLL
    for (int i = 1; i < n; ++i) highest = larger(highest, dot.top.at[i]);
    if (!QFAST_RARELY(any_less(splat<V>(two_to(126)), highest))) return;
    for (int t = 0; t < block; ++t) {
      dot.sum = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
        const V p = product_at(terms, t, i), infinity = sign_of(p) | splat<V>(Binary64::infinity);
        return less(magnitude_of(p), splat<V>(two_to(128))) ? dot.sum.at[i]
                                                            : plus(dot.sum.at[i], infinity);
      });
    }
  }

  // Down to a whole number of steps, of which there are `steps` in 1.
  template <class V>
  static QFAST_INLINE V floored(V x, V steps) {
    return times(bit_cast<V>(Lanes<V>::floor(as_real(times(x, steps)))), inverse(steps));
  }
};

}  // namespace qfast::QFAST_ISA
