// The rounding modes, on magnitudes. `mask` covers the bits that are dropped.
#pragma once

#include "core/constants.h"
#include "core/lanes.h"

namespace qfast::QFAST_ISA {

// What a deterministic mode adds before the dropped bits are cleared. `odd` is the last kept bit,
// and `x` carries the sign. With nothing to drop, every mode adds zero.
template <Mode mode, class V>
QFAST_INLINE V increment(V mask, V odd, V x) {
  constexpr int sign_position = lane_bits<V> - 1;
  // Half a step less one never carries on a tie. The bit added to the mask decides the tie.
  if constexpr (mode == Mode::nearest_even) return (mask + odd) >> 1;
  if constexpr (mode == Mode::nearest_away) return (mask + 1) >> 1;
  if constexpr (mode == Mode::nearest_up) return (mask + (~x >> sign_position)) >> 1;
  if constexpr (mode == Mode::toward_positive) return mask & ~sar(x, sign_position);
  if constexpr (mode == Mode::toward_negative) return mask & sar(x, sign_position);
  if constexpr (mode == Mode::to_odd) return mask & (odd - 1);
  return V{};
}

// The largest magnitude that a deterministic mode takes to zero, and not to the smallest positive
// value.
template <Mode mode, class V>
QFAST_INLINE V last_to_underflow(V x, const Constants<V>& k) {
  constexpr bool by_sign =
      mode == Mode::nearest_up || mode == Mode::toward_positive || mode == Mode::toward_negative;
  if constexpr (by_sign)
    return less(x, V{}) ? k.last_to_underflow.negative : k.last_to_underflow.positive;
  return k.last_to_underflow.positive;
}

// A stochastic mode goes up when v + u >= 1, for a u in [0, 1) that the draw sets. This is u, with
// the point above the lane. It is exact for any v that has fewer bits than the lane.
template <Mode mode, class V>
QFAST_INLINE V offset(V noise, const Constants<V>& k) {
  const V drawn = noise & k.drawn_bits;
  if constexpr (mode == Mode::stochastic) return drawn;
  const V half = (0 - k.drawn_bits) >> 1;
  if constexpr (mode == Mode::stochastic_b) return drawn | half;
  // A tie rounds K to even, which falls short of 2^N - R exactly when R is odd.
  return (drawn | half) - (shr(noise, k.unused_bits) & min_unsigned(half, splat<V>(1)));
}

// 2^N - 1 - R. A draw goes up when K exceeds this.
template <class V>
QFAST_INLINE V headroom(V noise, const Constants<V>& k) {
  return shr(~noise, k.unused_bits);
}

// `step` if K + R >= 2^N, and otherwise zero. `margin` has the sign of v + u - 1, taking u as it is
// for `stochastic_b` in `stochastic_c`, which takes a tie up only when R is even and so `room` odd.
template <Mode mode, class Real, class V>
QFAST_INLINE V by_margin(Real margin, V room, V step) {
  const V on_tie = mode == Mode::stochastic_c ? step & (0 - (room & 1)) : step;
  return margin > 0 ? step : margin == 0 ? on_tie : V{};
}

// Whether K + R >= 2^N, for a v of any length: fraction / 2^(lane_bits + zeros).
template <Mode mode, class V>
QFAST_INLINE auto draws_up(V fraction, V zeros, V noise, const Constants<V>& k) {
  if constexpr (mode == Mode::stochastic) {
    return shr(fraction, zeros) > ~offset<mode>(noise, k);
  } else {
    const V shift = zeros + k.unused_bits;
    const V whole = shr(fraction, shift);
    V half = shr(fraction, shift - 1) & 1;
    // Taking 1 from the fraction clears its half bit exactly when that was a tie.
    if constexpr (mode == Mode::stochastic_c) half &= shr(fraction - (~whole & 1), shift - 1);
    return whole + half > headroom(noise, k);
  }
}

}  // namespace qfast::QFAST_ISA
