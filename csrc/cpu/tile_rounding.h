// The steps that the loops of tiles.h take on one vector of float32s.
#pragma once

#include "core/by_addition.h"
#include "core/scaling.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {
namespace {

using C = Working<V32>;
using Adder = ByAddition<V32>;
constexpr int lanes = Lanes<V32>::count;
constexpr ScaleArithmetic<V32> w{false};

QFAST_INLINE V32 factor_at(const char* factors, int64_t block) {
  return splat<V32>(load<uint32_t>(factors + 4 * block));
}

// What an input meets before it is rounded. To shift is to divide, and then add a zero point.
enum class Entry { multiply, divide, shift };

Entry entry_for(const Scaling& scaling) {
  return scaling.rule == Rule::minmax ? Entry::shift
         : scaling.divides()          ? Entry::divide
                                      : Entry::multiply;
}

// The result for `x`. `of(array)` gives its block's entry.
template <Entry entry, class Of, class Round>
QFAST_INLINE V32 round_scaled(V32 x, const BlockScales& blocks, Of of, Round round) {
  x = entry == Entry::multiply ? w.mul(x, of(blocks.before)) : w.div(x, of(blocks.before));
  if constexpr (entry == Entry::shift) {
    const auto zero_point = as_real(of(blocks.zero_point));
    return w.mul(V32(as_real(round(V32(as_real(x) + zero_point))) - zero_point), of(blocks.after));
  }
  return w.mul(round(x), of(blocks.after));
}

// Whether magnitudes can be rounded alone, and their signs put back.
bool is_symmetric(const Constants<uint64_t>& k) {
  return k.cap.negative == (k.cap.positive | C::sign) && k.missing_zero == 0;
}

// `Adder` for magnitudes. It returns the large number, whose last bit is the grid's step there.
struct LargeNumber {
  explicit QFAST_INLINE LargeNumber(const Constants<uint64_t>& k)
      : cap(splat<V32>(k.cap.positive)),
        least(splat<V32>(Adder::base(k) << C::man_bits)),
        above(splat<V32>(Adder::fewest_dropped(k) << C::man_bits)) {}

  QFAST_INLINE V32 operator()(V32 capped) const {
    return max((capped & C::infinity) + above, least);
  }

  V32 cap, least, above;
};

QFAST_INLINE V32 add_and_take(V32 x, V32 large) {
  return V32((as_real(x) + as_real(large)) - as_real(large));
}

}  // namespace
}  // namespace qfast::QFAST_ISA
