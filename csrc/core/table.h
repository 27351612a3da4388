// Rounding to a table: a binary search, whose thresholds hold the whole of a deterministic mode.
#pragma once

#include "core/constants.h"
#include "core/modes.h"
#include "core/patterns.h"

namespace qfast::QFAST_ISA {

// Patterns as signed integers in the order of their values, with -0 just below +0.
template <class V>
QFAST_INLINE V ordered(V x) {
  return x ^ (sar(x, lane_bits<V> - 1) >> 1);
}

// Grows with a magnitude: evenly up to `offset`, and as its logarithm above that. It needs the
// default floating-point environment.
template <class V>
QFAST_INLINE V place_of(V magnitude, V offset) {
  return bit_cast<V>(as_real(magnitude) + as_real(offset)) - offset;
}

// As a signed number.
template <class V>
QFAST_INLINE V bucket_of(V x, const Buckets& buckets) {
  const V place = place_of(x & splat<V>(Working<V>::sign - 1), splat<V>(buckets.offset));
  return min_unsigned(place >> buckets.shift, splat<V>(buckets.last)) ^ sar(x, 31);
}

// One level of the search. `index` counts from 0 within each level, and after the last it is the
// number of thresholds below the input.
template <class V>
QFAST_INLINE V descend(V index, V key, const Table& table, int level) {
  const int64_t width = int64_t{1} << level;
  const V threshold = Lanes<V>::lookup(table.thresholds + width * sizeof(Word<V>), width, index);
  return less(threshold, key) ? index + index + 1 : index + index;
}

// The thresholds of a stochastic mode find the value at or below `x` or, in a mirrored table, the
// one toward zero. This adds the draw, in 64-bit lanes, and needs the default floating-point
// environment. `distance(lo, factor)` is (x - lo) factor, to nearest.
template <Mode mode, class V, class Distance>
QFAST_INLINE V draw_index(V index, V x, V noise, const Table& table, const Constants<V>& k,
                          Distance distance) {
  const int64_t size = int64_t{1} << table.levels;
  const V back = table.mirrored ? sar(x, 63) : V{};
  const V next = max(index + (back | 1), V{});
  const auto lo = as_real(Lanes<V>::lookup(table.exact, size, index));
  const auto hi = as_real(Lanes<V>::lookup(table.exact, size + 1, next));
  // Halving is exact for neighbours so far apart that their distance would overflow.
  const auto one = as_real(splat<V>(Working<V>::one));
  const auto factor = hi - lo < as_real(splat<V>(Working<V>::infinity)) ? one : one * 0.5;
  const auto v = distance(lo, factor) / (hi * factor - lo * factor);
  const V room = headroom(noise, k);
  const auto draws = as_real(splat<V>(Working<V>::one) + ((64 - k.unused_bits) << 52));
  const auto margin = v * draws - (to_real(room) + (mode == Mode::stochastic ? 1.0 : 0.5));
  return lo != hi ? index + by_margin<mode>(margin, room, next - index) : index;
}

template <Mode mode, class V>
QFAST_INLINE V draw_index(V index, V x, V noise, const Table& table, const Constants<V>& k) {
  return draw_index<mode>(index, x, noise, table, k, [&](auto lo, auto factor) QFAST_INLINE_LAMBDA {
    return as_real(x) * factor - lo * factor;
  });
}

template <class V>
QFAST_INLINE V table_value(V index, V x, const Table& table) {
  using C = Working<V>;
  const V value = Lanes<V>::lookup(table.results, int64_t{1} << table.levels, index);
  return less(splat<V>(C::infinity), x & splat<V>(C::sign - 1)) ? splat<V>(C::nan) : value;
}

// The whole rounding of one vector, for callers that have no run of them to search together.
template <Mode mode, class V>
QFAST_INLINE V round_to_table(V x, V noise, const Table& table, const Constants<V>& k) {
  V index{};
  for (int level = 0; level < table.levels; ++level)
    index = descend(index, ordered(x), table, level);
  if constexpr (is_stochastic(mode)) index = draw_index<mode>(index, x, noise, table, k);
  return table_value(index, x, table);
}

}  // namespace qfast::QFAST_ISA
