// What the models of matrix units share. Each has:
//   operand(x, scale, lowest)  x as the unit sees it. `scale` is 1 unless it `takes_scales`
//   start(c)                   the same for c
//   add_block(unit, c, terms)  c plus one block of products, in float32 if it `rounds`
//
// `add_block` takes n rows at once, so that the operations of one need not wait for another's.
// `terms.a(t, i)` and `terms.b(t)` are the operands of product t in row i, or zeros past the sum's
// end. Every product is a float64, within 2^+-`far`. They need the default floating-point
// environment.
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

// 2^bits over a power of two. Infinity counts as 2^1024, which needs `bits` to be 2 or more.
template <class V>
QFAST_INLINE V steps_in(V power, int64_t bits) {
  return (two_to(bits) + Binary64::one) - power;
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
  return bit_cast<V>(Lanes<V>::widen(Lanes<V>::narrow(as_real(x))));
}

template <class V, int n>
struct Rows {
  V at[n];
};

// What `of(i)` gives for each row.
template <int n, class Of>
QFAST_INLINE auto by_row(Of of) {
  Rows<decltype(of(0)), n> rows;
  QFAST_UNROLL
  for (int i = 0; i < n; ++i) rows.at[i] = of(i);
  return rows;
}

template <class Terms>
QFAST_INLINE auto product_at(const Terms& terms, int t, int i) {
  return times(terms.a(t, i).value, terms.b(t).value);
}

// Some of a block's products.
struct Range {
  int first, end, stride;
};

// The greatest of `top` and the products' powers.
template <class V, int n, class Terms>
QFAST_INLINE Rows<V, n> top_power(Rows<V, n> top, const Terms& terms, Range range) {
  QFAST_UNROLL_SOME
  for (int t = range.first; t < range.end; t += range.stride) {
    // Zero times infinity is NaN, which leaves `top` as it was.
    top = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
      return larger(times(terms.a(t, i).power, terms.b(t).power), top.at[i]);
    });
  }
  return top;
}

// Adds the products to `count`, each as a whole number of steps. There are `steps` in 1.
template <class V, int n, class Terms>
QFAST_INLINE Rows<V, n> add_truncated(Rows<V, n> count, const Rows<V, n>& steps, const Terms& terms,
                                      Range range) {
  QFAST_UNROLL_SOME
  for (int t = range.first; t < range.end; t += range.stride) {
    count = by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
      return plus(count.at[i], truncated(times(product_at(terms, t, i), steps.at[i])));
    });
  }
  return count;
}

}  // namespace qfast::QFAST_ISA
