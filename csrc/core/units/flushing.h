// Units made of float32 operations that flush subnormals: the MI250's, and vdpbf16ps.
//
// No term has over 24 significant bits. So a sum of two that is rounded to float64 and then to
// float32 is as if rounded once (Figueroa, "When is double rounding innocuous?").
#pragma once

#include "core/units/terms.h"

namespace qfast::QFAST_ISA {

// A result that is still below 2^-126 once it has 24 bits becomes a zero of its sign.
template <class V>
QFAST_INLINE V to_normal_single(V x) {
  constexpr uint64_t least = two_to(-126) - (uint64_t{1} << (Binary64::man_bits - 24));
  return to_single(flushed(x, splat<V>(least), sign_of(x)));
}

struct PairwiseUnit {
  static constexpr bool rounds = true, takes_scales = false;

  template <class V>
  static QFAST_INLINE Operand<V> operand(V x, V, V lowest) {
    return {flushed(x, lowest, V{}), V{}};
  }

  template <class V>
  static QFAST_INLINE V start(V c) {
    return flushed(c, splat<V>(two_to(-126)), V{});
  }

  template <class V, class Terms>
  static QFAST_INLINE V add_block(const Unit&, V c, const Terms& terms) {
    const auto add = [](V x, V y) QFAST_INLINE_LAMBDA { return to_normal_single(plus(x, y)); };
    const auto p = [&](int t)
                       QFAST_INLINE_LAMBDA { return to_normal_single(product_at(terms, t)); };
    return add(c, add(add(p(0), p(1)), add(p(2), p(3))));
  }
};

struct FusedUnit {
  static constexpr bool rounds = true, takes_scales = false;

  template <class V>
  static QFAST_INLINE Operand<V> operand(V x, V, V lowest) {
    return {flushed(x, lowest, sign_of(x)), V{}};
  }

  template <class V>
  static QFAST_INLINE V start(V c) {
    return flushed(c, splat<V>(two_to(-126)), sign_of(c));
  }

  template <class V, class Terms>
  static QFAST_INLINE V add_block(const Unit&, V c, const Terms& terms) {
    const V odd = to_normal_single(plus(c, product_at(terms, 1)));
    return to_normal_single(plus(odd, product_at(terms, 0)));
  }
};

}  // namespace qfast::QFAST_ISA
