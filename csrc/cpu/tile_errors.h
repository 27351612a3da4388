// A search's squared errors, estimated in float32. That settles all but near ties.
#pragma once

#include "cpu/maxima.h"
#include "cpu/tile_rounding.h"

namespace qfast::QFAST_ISA {
namespace {

// Keeps the trial for each of a vector of blocks where it is the best so far. Returns the lanes in
// which the exact sums might say otherwise.
QFAST_INLINE V32 keep_better(V32 sum, const BlockScales& blocks, const Estimates& best, int64_t at,
                             int64_t length) {
  const V32 scale = load<V32>(blocks.scale + at), amax = load<V32>(blocks.amax + at);
  const V32 least = best.are_empty ? splat<V32>(C::infinity) : load<V32>(best.error + at);
  const V32 kept = load<V32>(best.scale + at);
  const auto better = less(sum, least);
  store(best.error + at, better ? sum : least);
  store(best.scale + at, better ? scale : kept);
  store(best.multiplier + at,
        better ? load<V32>(blocks.multiplier + at) : load<V32>(best.multiplier + at));
  // No estimate has met over 136 roundings, each of 2^-24 at most. An exact sum moves each term by
  // half of a unit, which is at most 2^-48 amax^2.
  const auto margin = as_real(sum) * 0x1p-15f + as_real(w.mul(amax, amax)) * (0x1p-47f * length);
  const auto near = !less(V32(margin), V32(as_real(sum) - as_real(least)) & ~uint32_t(C::sign));
  // Beyond these limits, the squares might leave float32's range.
  const auto extreme = amax - (C::one - 30 * C::smallest_normal) > 80 * C::smallest_normal;
  V32 unsure = V32(((near & (scale != kept)) | extreme) & (amax != 0));
  if (!best.are_empty) unsure |= load<V32>(best.unsure + at);
  store(best.unsure + at, unsure);
  return unsure;
}

// `vectors` is a block's length. `error(x, of)` is the difference between an input and its result.
template <DType dtype, class Count, class Error>
QFAST_INLINE bool estimate(const Tile tile, Count vectors, const BlockScales blocks,
                           const Estimates best, Error error) {
  const int64_t length = vectors * lanes, step = length * bytes<dtype>;
  const char* src = tile.src;
  V32 unsure{};
  for (int64_t first = 0; first < tile.count >> tile.shift; first += lanes) {
    V32 sums[lanes];
    QFAST_UNROLL
    for (int i = 0; i < lanes; ++i, src += step) {
      const auto of = [=](const char* array)
                          QFAST_INLINE_LAMBDA { return factor_at(array, first + i); };
      const auto squared = [&](int64_t j) QFAST_INLINE_LAMBDA {
        const V32 difference = error(load_working<dtype>(src + j * lanes * bytes<dtype>), of);
        return w.mul(difference, difference);
      };
      if (best.are_empty) prefetch<64>(reinterpret_cast<uintptr_t>(src) + tile.prefetch_bytes);
      V32 sum = squared(0);
      for (int64_t j = 1; j < vectors; ++j) sum = w.add(sum, squared(j));
      sums[i] = sum;
    }
    const V32 sum = fold<lanes>(
        0, [&](int i) QFAST_INLINE_LAMBDA { return sums[i]; },
        [](V32 a, V32 b) QFAST_INLINE_LAMBDA { return w.add(a, b); });
    unsure |= keep_better(sum, blocks, best, 4 * first, length);
  }
  return any_less(unsure, V32{});
}

template <DType dtype>
bool estimate_errors(const Plan& plan, const Tile& tile, const BlockScales& blocks,
                     const Estimates& best) {
  const Constants<uint64_t>& k = plan.nearest.constants;
  const int64_t vectors = (int64_t{1} << tile.shift) / lanes;
  const auto minus = [](V32 x, V32 y) QFAST_INLINE_LAMBDA { return V32(as_real(x) - as_real(y)); };
  if (tile.shift == 4 && is_symmetric(k) && !plan.scaling.divides()) {  // as in NVFP4
    const LargeNumber large(k);
    const auto round = [&](V32 q) QFAST_INLINE_LAMBDA {
      q = min(q, large.cap);
      return add_and_take(q, large(q));
    };
    return estimate<dtype>(tile, std::integral_constant<int, 16 / lanes>{}, blocks, best,
                           [&](V32 x, auto of) QFAST_INLINE_LAMBDA {
                             x &= ~uint32_t(C::sign);
                             return minus(x, round_scaled<Entry::multiply>(x, blocks, of, round));
                           });
  }
  const Adder by_addition(k);
  return with_constant<Entry::multiply, Entry::shift>(entry_for(plan.scaling), [&](auto e) {
    return estimate<dtype>(tile, vectors, blocks, best, [&](V32 x, auto of) QFAST_INLINE_LAMBDA {
      constexpr Entry entry = decltype(e)::value;
      const V32 difference = minus(x, round_scaled<entry>(x, blocks, of, by_addition));
      // An error is limited to the power of two above the amax. Without a zero point, none passes
      // that by more than a rounding.
      if constexpr (entry != Entry::shift) return difference;
      return min(difference & ~uint32_t(C::sign),
                 (of(blocks.amax) & C::infinity) + C::smallest_normal);
    });
  });
}

}  // namespace
}  // namespace qfast::QFAST_ISA
