// Units made of float32 operations that flush subnormals: the MI250's, and vdpbf16ps.
#pragma once

#include "core/units/terms.h"

namespace qfast::QFAST_ISA {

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

  template <class V, int n, class Terms>
  static QFAST_INLINE Rows<V, n> add_block(const Unit&, const Rows<V, n>& c, const Terms& terms) {
    using Singles = typename Lanes<V>::Singles;
    using Words = typename Lanes<V>::SingleWords;
    const auto narrow = [](V x) QFAST_INLINE_LAMBDA { return Lanes<V>::narrow(as_real(x)); };
    const auto normal = [](Singles x) QFAST_INLINE_LAMBDA {
      const Words bits = bit_cast<Words>(x);
      const Words dropped = (bits & 0x7F800000) == 0 ? ~Words{} : Words{};
      return bit_cast<Singles>(bits & ~(dropped >> 1));
    };
    const auto pair = [&](int t) QFAST_INLINE_LAMBDA {
      return by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
        return normal(normal(narrow(product_at(terms, t, i))) +
                      normal(narrow(product_at(terms, t + 1, i))));
      });
    };
    const auto first = pair(0), second = pair(2);
    return by_row<n>([&](int i) QFAST_INLINE_LAMBDA {
      return bit_cast<V>(
          Lanes<V>::widen(normal(narrow(c.at[i]) + normal(first.at[i] + second.at[i]))));
    });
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

  template <class V, int n, class Terms>
  static QFAST_INLINE Rows<V, n> add_block(const Unit&, const Rows<V, n>& c, const Terms& terms) {
    const auto odd =
        by_row<n>([&](int i) QFAST_INLINE_LAMBDA { return add(c.at[i], product_at(terms, 1, i)); });
    return by_row<n>([&](int i)
                         QFAST_INLINE_LAMBDA { return add(odd.at[i], product_at(terms, 0, i)); });
  }

 private:
  // Neither term has over 24 significant bits, so rounding their sum to float64 first changes
  // nothing. One that is still below 2^-126 once it has 24 bits becomes a zero of its sign.
  template <class V>
  static QFAST_INLINE V add(V c, V product) {
    constexpr uint64_t least = two_to(-126) - (uint64_t{1} << (Binary64::man_bits - 24));
    const V sum = plus(c, product);
    return to_single(flushed(sum, splat<V>(least), sign_of(sum)));
  }
};

}  // namespace qfast::QFAST_ISA
