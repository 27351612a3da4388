// Takes a pack through the rounding core.
//
// The shape and the mode are chosen as the kernel runs. Every thread takes the same branch, once a
// pack, so that costs little, and it spares the build hundreds of kernels.
#pragma once

#include "core/round.h"
#include "core/table.h"
#include "cuda/packs.cuh"

namespace qfast::gpu {

template <Mode first, Mode last, class V, class Use>
QFAST_DEVICE auto with_rounding(const Rounding<V>& rounding, Use use) {
  return with_constant<Shape::grid, Shape::posit>(rounding.shape, [&](auto shape) {
    return with_constant<first, last>(rounding.mode, [&](auto mode) { return use(shape, mode); });
  });
}

template <class V>
QFAST_DEVICE V noise_lane(uint32_t word) {
  return V{word} << (lane_bits<V> - 32);
}

// Right for every input. It is called and not inlined, so that it costs the usual path no
// registers.
template <class V>
QFAST_CALLED V round_by_slow_path(V x, uint32_t word, const Rounding<V>& rounding) {
  return with_rounding<Mode::nearest_even, Mode::stochastic_c>(rounding, [&](auto s, auto m) {
    return round_lanes<decltype(s)::value, decltype(m)::value, Path::slow>(x, noise_lane<V>(word),
                                                                           rounding);
  });
}

template <class V>
QFAST_CALLED V in_table(V x, uint32_t word, const Rounding<V>& rounding, const TableLayout& layout,
                        const char* arrays) {
  const Table table = layout.in(arrays);
  // The thresholds hold the whole of a deterministic mode, so any of those will do.
  const Mode mode = is_stochastic(rounding.mode) ? rounding.mode : Mode::to_odd;
  return with_constant<Mode::to_odd, Mode::stochastic_c>(mode, [&](auto m) {
    return round_to_table<decltype(m)::value>(x, noise_lane<V>(word), table, rounding.constants);
  });
}

// The rounding's mode is from `first` to `last`.
template <Mode first, Mode last, class V, int n>
QFAST_DEVICE void round_pack(Pack<V, n>& x, const Pack<uint32_t, n>& words,
                             const Rounding<V>& rounding) {
  const bool done = with_rounding<first, last>(rounding, [&](auto s, auto m) {
    constexpr Shape shape = decltype(s)::value;
    constexpr Mode mode = decltype(m)::value;
    if (QFAST_RARELY((needs_slow_path<shape, mode>(x.at, rounding.constants)))) return false;
    x = each(x, [&](V lane, int j) {
      return round_lanes<shape, mode, Path::fast>(lane, noise_lane<V>(words.at[j]), rounding);
    });
    return true;
  });
  if (!done)
    x = each(x, [&](V lane, int j) { return round_by_slow_path(lane, words.at[j], rounding); });
}

}  // namespace qfast::gpu
