// Two relatives of core/by_addition.h, for grids that it serves. They too stand in for
// `Path::fast`.
#pragma once

#include "core/by_addition.h"
#include "cuda/words.cuh"

namespace qfast::gpu {

using Singles = ByAddition<uint32_t>;

// To nearest even, on both values of a pair of bfloat16s and in bfloat16's own arithmetic.
class PairsByAddition {
 public:
  explicit PairsByAddition(const Constants<uint64_t>& k)
      : cap_{twice(k.cap.positive), twice(k.cap.negative)},
        signed_zero_(twice(Binary32::sign ^ k.missing_zero)),
        least_(large(Singles::base(k))),
        above_(large(Singles::fewest_dropped(k))) {}

  // The sum must stay within the large number's binade, so the grid must drop two of bfloat16's
  // bits.
  static bool serves(const Constants<uint64_t>& k) {
    const uint64_t field = Singles::furthest(k) >> Binary32::man_bits;
    return max<uint64_t>(Singles::base(k) - field, Singles::fewest_dropped(k)) >= missing_bits + 2;
  }

  QFAST_DEVICE __nv_bfloat162 operator()(__nv_bfloat162 x) const {
    const auto capped = __hmax2(__hmin2(x, as_pair(cap_.positive)), as_pair(cap_.negative));
    const auto bits = bit_cast<uint32_t>(capped);
    const auto large =
        __hmax2(as_pair((bits & twice(Binary32::infinity)) + above_), as_pair(least_));
    const auto rounded = __hsub2_rn(__hadd2_rn(capped, large), large);
    return as_pair(bit_cast<uint32_t>(rounded) | (bits & signed_zero_));
  }

 private:
  static constexpr int missing_bits = 16;  // of float32's

  static QFAST_INLINE uint32_t twice(uint64_t pattern) {
    return high_halves(static_cast<uint32_t>(pattern), static_cast<uint32_t>(pattern));
  }

  // One and a half times a power of two.
  static uint32_t large(uint64_t float32_field) {
    const uint64_t field = max<uint64_t>(float32_field - missing_bits, 0);
    return twice(field << Binary32::man_bits | Binary32::smallest_normal / 2);
  }

  BySign<uint32_t> cap_;
  uint32_t signed_zero_, least_, above_;
};

// `Mode::stochastic`, with half of its work moved from the integer pipe, which Philox needs, to the
// floating-point one.
//
// A magnitude of t steps becomes floor(t + u), which is floor(t - w) + 1 for w = 1 - u. That turns
// on whether t's fraction is at least w. The fraction is a float32, so w may be rounded up to one.
class DrawByAddition {
 public:
  explicit DrawByAddition(const Constants<uint64_t>& k)
      : cap_{static_cast<uint32_t>(k.cap.positive), static_cast<uint32_t>(k.cap.negative)},
        drawn_bits_(static_cast<uint32_t>(k.drawn_bits)),
        least_(static_cast<uint32_t>(Singles::base(k)) << Binary32::man_bits),
        above_(static_cast<uint32_t>(Singles::fewest_dropped(k)) << Binary32::man_bits),
        zero_(k.missing_zero ? 0.0f : -0.0f) {}

  QFAST_DEVICE uint32_t operator()(uint32_t x, uint32_t word) const {
    const uint32_t capped = min_unsigned(min<uint32_t>(x, cap_.positive), cap_.negative);
    // It is 2^23 steps, so its last bit is one step.
    const float large = as_real(max<uint32_t>((capped & Binary32::infinity) + above_, least_));
    // This is 2^-23 w, as 2^32 w is the complement of the drawn bits, plus one.
    const float w = __fmaf_ru(__uint2float_rz(~(word & drawn_bits_)), 0x1p-55f, 0x1p-55f);
    // Rounding down never passes a multiple of the step, so twice does no harm.
    const float lowered = __fmaf_rd(-w, large, fabsf(as_real(capped)));
    const float rounded = __fmaf_rn(large, 0x1p-23f - 1.5f, __fmaf_rd(large, 1.5f, lowered));
    return bit_cast<uint32_t>(copysignf(rounded, as_real(capped)) + zero_);
  }

 private:
  BySign<uint32_t> cap_;
  uint32_t drawn_bits_, least_, above_;
  float zero_;  // adding +0 turns -0 into +0, and adding -0 changes nothing
};

}  // namespace qfast::gpu
