// The MI300's unit. It sums a block as NVIDIA's do, and then aligns that and c by rounding down.
#pragma once

#include "core/units/aligned.h"

namespace qfast::QFAST_ISA {

// For FP8, the even and odd products are summed `apart`.
template <bool apart>
struct FlooredUnit : AlignedUnit {
  static constexpr bool rounds = true, takes_scales = false;

  template <class V, class Terms>
  static QFAST_INLINE V add_block(const Unit& k, V c, const Terms& terms) {
    const int block = static_cast<int>(k.block);
    Dot<V> dot = dot_of<V>(terms, 0, block);
    if constexpr (apart) {
      const Dot<V> even = dot, odd = dot_of<V>(terms, 1, block);
      const V top = larger(even.top, odd.top), steps = steps_in(top, kept);
      dot = {plus(floored(even.sum, steps), floored(odd.sum, steps)), top};
    } else if (QFAST_RARELY(any_less(splat<V>(two_to(126)), dot.top))) {
      for (int t = 0; t < block; ++t) {
        const V p = product_at(terms, t), infinity = sign_of(p) | splat<V>(Binary64::infinity);
        dot.sum = less(magnitude_of(p), splat<V>(two_to(128))) ? dot.sum : plus(dot.sum, infinity);
      }
    }
    const V lowest = splat<V>(two_to(-126));
    const V of_c = larger(power_of(c), lowest), top = larger(dot.top, of_c);
    if constexpr (apart)
      c = as_real(times(of_c, splat<V>(two_to(kept + 1)))) < as_real(top) ? V{} : c;
    const V parts = plus(floored(dot.sum, steps_in(top, 32)), floored(c, steps_in(top, kept)));
    const V sum = plus(parts, V{});  // an exact zero is +0
    return to_single(floored(sum, steps_in(larger(power_of(sum), lowest), 31)));
  }

 private:
  static constexpr int kept = 24;  // fraction bits

  template <class V>
  struct Dot {
    V sum, top;
  };

  template <class V, class Terms>
  static QFAST_INLINE Dot<V> dot_of(const Terms& terms, int first, int end) {
    constexpr int stride = apart ? 2 : 1;
    const V top = top_power(splat<V>(two_to(-far)), terms, first, end, stride);
    const V steps = steps_in(top, kept);
    return {times(add_truncated(V{}, steps, terms, first, end, stride), inverse(steps)), top};
  }

  // Down to a whole number of steps, of which there are `steps` in 1.
  template <class V>
  static QFAST_INLINE V floored(V x, V steps) {
    return times(bit_cast<V>(Lanes<V>::floor(as_real(times(x, steps)))), inverse(steps));
  }
};

}  // namespace qfast::QFAST_ISA
