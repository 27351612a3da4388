// What the models of matrix units share. Each has:
//   operand(x, scale, lowest)  an operand as the unit sees it. `scale` is 1 unless it
//   `takes_scales` start(c)                   the same for c add_block(unit, c, terms)  c plus one
//   block of products, in float32 if it `rounds`
//
// The `terms` give `a(t)` and `b(t)`, the operands of product t, and zeros past the end of the sum.
// Every product is a float64, within 2^+-`far`. The default floating-point environment is needed.
#pragma once

#include "core/sums.h"

namespace qfast::QFAST_ISA {

constexpr int far = 600;

constexpr uint64_t two_to(int64_t exponent) {
  return static_cast<uint64_t>(Binary64::bias + exponent) << Binary64::man_bits;
}

template <class V>
struct Operand {
  V value;  // times its scale
  V power;  // 2 to the exponent that it gives a product, or 0 if it is zero
};

// A subnormal has the exponent of `lowest`, its format's smallest normal value.
template <class V>
QFAST_INLINE V power_in_format(V x, V lowest) {
  return as_real(x) == 0 ? V{} : larger(power_of(x), lowest);
}

// `zero` takes the place of a magnitude below `least`.
template <class V>
QFAST_INLINE V flushed(V x, V least, V zero) {
  return as_real(magnitude_of(x)) < as_real(least) ? zero : x;
}

template <class V>
QFAST_INLINE V sign_of(V x) {
  return x & splat<V>(Binary64::sign);
}

// 2^bits over a power of two. An infinite one counts as 2^far, so that what is not finite stays so.
template <class V>
QFAST_INLINE V steps_in(V power, int64_t bits) {
  const auto x = as_real(power), most = as_real(splat<V>(two_to(far)));
  return (two_to(bits) + Binary64::one) - bit_cast<V>(x < most ? x : most);
}

// The reciprocal of a power of two.
template <class V>
QFAST_INLINE V inverse(V power) {
  return 2 * Binary64::one - power;
}

template <class V>
QFAST_INLINE V truncated(V x) {
  return bit_cast<V>(Lanes<V>::truncate(as_real(x)));
}

// To the nearest float32, with ties to even.
template <class V>
QFAST_INLINE V to_single(V x) {
  return bit_cast<V>(Lanes<V>::round_to_single(as_real(x)));
}

template <class Terms>
QFAST_INLINE auto product_at(const Terms& terms, int t) {
  return times(terms.a(t).value, terms.b(t).value);
}

// The greatest of `top` and the powers of every `stride`-th product from `first` up to `end`.
template <class V, class Terms>
QFAST_INLINE V top_power(V top, const Terms& terms, int first, int end, int stride) {
  // Zero times infinity is NaN, which leaves `top` as it was.
  QFAST_UNROLL_SOME
  for (int t = first; t < end; t += stride)
    top = larger(times(terms.a(t).power, terms.b(t).power), top);
  return top;
}

// Adds the same products to `count`, each as a whole number of steps. There are `steps` in 1.
template <class V, class Terms>
QFAST_INLINE V add_truncated(V count, V steps, const Terms& terms, int first, int end, int stride) {
  QFAST_UNROLL_SOME
  for (int t = first; t < end; t += stride)
    count = plus(count, truncated(times(product_at(terms, t), steps)));
  return count;
}

}  // namespace qfast::QFAST_ISA
