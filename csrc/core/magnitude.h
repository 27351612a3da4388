// Rounding a magnitude, as if the range had no upper end.
//
// Between two neighbours a format keeps the high bits of a pattern and drops the low ones. The
// families differ only in how many. That holds where a posit drops exponent bits too: halfway
// between the two patterns is the posit, one bit wider, that bounds rounding to nearest.
#pragma once

#include "core/modes.h"
#include "core/patterns.h"

namespace qfast::QFAST_ISA {

// The slow path is right for every input. The fast one leaves out the steps that most inputs do not
// need, and is right unless `needs_slow_path` says otherwise.
enum class Path { fast, slow };

// A posit's regime and exponent count from 1.0, so its bits are cut from there.
template <Shape shape, class V>
constexpr Word<V> origin = shape == Shape::posit ? Working<V>::one : 0;

// How many of a lane's high bits are kept.
template <Shape shape, class V>
QFAST_INLINE V kept_bits(V position, const Constants<V>& k) {
  if constexpr (shape == Shape::grid) {
    return min(k.kept_base + sar(position, Working<V>::man_bits), k.kept_limit);
  } else {
    // Regimes r and -1 - r are equally long, and those are bitwise complements.
    const V run = shr(position ^ sar(position, lane_bits<V> - 1), k.regime_shift);
    return max(min(k.kept_base - run, splat<V>(lane_bits<V>)), k.kept_limit);
  }
}

// Where a posit drops exponent bits, hi is lo times 4, 16, 256 or 65536, and patterns are not
// linear in value between them. This tests v 2^N + R >= 2^N multiplied out, so that float64 gets
// the sign of the margin exactly. It returns `step` or zero.
template <Mode mode, class V>
QFAST_INLINE V draw_across_binades(V rest, V step, V noise, const Constants<V>& k) {
  using L = Lanes<V>;
  using C = Working<V>;
  using Doubles = typename L::Doubles;
  const V one = splat<V>(C::one), random_bits = C::bits - k.unused_bits, room = headroom(noise, k);
  const Doubles x_over_lo = L::template convert<Doubles>(as_real(one + rest));
  const Doubles hi_over_lo = L::template convert<Doubles>(as_real(one + step));
  const Doubles draws = L::template convert<Doubles>(as_real(one + (random_bits << C::man_bits)));
  const Doubles needed = L::template convert<Doubles>(to_real(room >> 16)) * 65536.0 +
                         L::template convert<Doubles>(to_real(room & 0xFFFF)) +
                         (mode == Mode::stochastic ? 1.0 : 0.5);
  const auto margin = L::template convert<typename L::Real>((x_over_lo - 1.0) * draws -
                                                            needed * (hi_over_lo - 1.0));
  return by_margin<mode>(margin, room, step);
}

// The result for a magnitude below a grid's smallest value, whose v is its significand shifted
// down.
template <Mode mode, class V>
QFAST_INLINE V draw_tiny(V a, V noise, const Constants<V>& k) {
  using C = Working<V>;
  const V fraction = a << (C::bits - 1 - C::man_bits) | splat<V>(C::sign);
  const V zeros = sar(k.smallest - 1, C::man_bits) - sar(a, C::man_bits);
  return draws_up<mode>(fraction, zeros, noise, k) ? k.smallest : k.underflow;
}

// Every mode adds something, and then clears the dropped bits. A tiny magnitude, one below the
// smallest positive value, has no kept bits to carry into, so it is decided apart.
template <Shape shape, Mode mode, Path path, class V>
QFAST_INLINE V round_pattern(V x, V a, V noise, const Rounding<V>& rounding) {
  const Constants<V>& k = rounding.constants;
  // Nothing nonzero becomes a posit's zero, in any mode.
  constexpr bool lifts = !is_stochastic(mode) || (shape == Shape::posit && path == Path::slow);
  const V position = (lifts ? max(a, k.smallest) : a) - origin<shape, V>;
  const V kept = kept_bits<shape>(position, k);
  const V mask = shr(~V{}, kept);

  V added;
  if constexpr (is_stochastic(mode)) {
    added = shr(offset<mode>(noise, k), kept);
  } else {
    const V odd = ((position ^ k.parity) & (mask + 1)) == 0 ? V{} : splat<V>(1);
    added = increment<mode>(mask, odd, x);
  }
  if constexpr (is_stochastic(mode) && shape == Shape::posit && path == Path::slow) {
    const V across = draw_across_binades<mode>(position & mask, mask + 1, noise, k);
    added = less(mask, splat<V>(Working<V>::smallest_normal)) ? added : across;
  }
  const V rounded = eagerly(((position + added) & ~mask) + origin<shape, V>);

  if constexpr (shape == Shape::posit) {
    return rounded;
  } else if constexpr (is_stochastic(mode)) {
    if (path == Path::slow && rounding.flushes) {
      return less(a, k.least_kept)       ? k.underflow
             : less(rounded, k.smallest) ? k.underflow
                                         : rounded;
    }
    return less(a, k.smallest) ? draw_tiny<mode>(a, noise, k) : rounded;
  } else {
    return less(last_to_underflow<mode>(x, k), a) ? rounded : k.underflow;
  }
}

// `a` is the magnitude of `x`. Infinity and NaN give garbage, and so does zero for a posit.
template <Shape shape, Mode mode, Path path, class V>
QFAST_INLINE V round_magnitude(V x, V a, V noise, const Rounding<V>& rounding) {
  const Constants<V>& k = rounding.constants;
  const bool normalizes = path == Path::slow && rounding.normalizes;
  const V pattern = normalizes ? (a == 0 ? k.nothing : normalize(a)) : a;
  const V rounded = round_pattern<shape, mode, path>(x, pattern, noise, rounding);
  // A large posit may have rounded up into the sign bit, which is not a negative exponent.
  return normalizes ? (less(a, splat<V>(Working<V>::one)) ? denormalize(rounded) : rounded)
                    : rounded;
}

}  // namespace qfast::QFAST_ISA
