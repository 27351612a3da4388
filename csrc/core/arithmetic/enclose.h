// Correctly rounded arithmetic takes three steps, of which only the first knows the operation.
//
// 1. Enclose the exact result between two floats.
// 2. Round both, with the ordinary rounding. That is monotonic, so if they agree, it is done.
// 3. Otherwise settle.h finds, in 256 bits, a float that rounds as the exact result does.
#pragma once

#include "core/arithmetic/elementary.h"

namespace qfast::QFAST_ISA {

template <class V>
QFAST_INLINE V as_operand(const Arithmetic& how, V x) {
  return size_of(x) == splat<V>(Working<V>::infinity) ? x | splat<V>(how.infinity_is_nan) : x;
}

template <Operation operation, class V>
QFAST_INLINE Enclosure<V> enclose(const Arithmetic& how, V a, V b, V c) {
  const V x = as_operand(how, a), y = as_operand(how, b), z = as_operand(how, c);
  const V sign = splat<V>(Working<V>::sign), down = how.rounds_down ? sign : V{};
  if constexpr (operation == Operation::add || operation == Operation::sub) {
    return enclose_sum(x, operation == Operation::add ? y : y ^ sign, down);
  } else if constexpr (operation == Operation::fma) {
    return enclose_fused(x, y, z, down);
  } else if constexpr (operation >= Operation::exp) {
    return enclose_elementary<operation>(x);
  } else {
    return enclose_product<operation>(x, y);
  }
}

// The two float64s to round. Where there are none, they have opposite signs.
template <class V>
QFAST_INLINE Pair<V> ends_of(const Arithmetic& how, Enclosure<V> e) {
  if (!how.odd_float64_serves) {
    // Wrapping is monotonic only within a period, so ends that are a step apart prove nothing.
    // They may be if they are far out, or if cancellation has left them many places apart.
    const V places = how.far < Binary64::infinity ? e.hi - e.lo : V{};
    const V far = less(places, splat<V>(1024)) ? splat<V>(how.far) : V{};
    e.unknown |= size_of(e.hi) - far < splat<V>(Binary64::infinity) - far ? ~V{} : V{};
    e.lo -= odd_step(e.lo), e.hi += odd_step(e.hi);
  }
  return {less(e.unknown, V{}) ? ~e.lo : e.hi, e.lo};
}

}  // namespace qfast::QFAST_ISA
