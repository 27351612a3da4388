// Rounding to a grid's nearest even value in half the instructions of the core: add a number so
// large that its last bit is the grid's step, and take it away again.
//
// It stands in for `Path::fast` only. The grid is clear of the working dtype's subnormals, so
// flush-to-zero cannot change a result.
#pragma once

#include "core/constants.h"
#include "core/patterns.h"

namespace qfast::QFAST_ISA {

// Whether this thread's additions round to nearest, as they do unless a program has changed that.
QFAST_INLINE bool adds_to_nearest() {
  const volatile float one = 1;
  return one + 0x1p-25f == 1 && one + 0x3p-25f > 1;
}

template <class V>
class ByAddition {
 public:
  explicit QFAST_INLINE ByAddition(const Constants<uint64_t>& k)
      : cap_{splat<V>(k.cap.positive), splat<V>(k.cap.negative)},
        signed_zero_(splat<V>(C::sign ^ k.missing_zero)),
        least_(splat<V>(base(k) << C::man_bits | half)),
        above_(splat<V>(fewest_dropped(k) << C::man_bits | half)) {}

  static QFAST_INLINE bool serves(const Rounding<uint64_t>& rounding) {
    const Constants<uint64_t>& k = rounding.constants;
    const auto is_plain_value = [&](uint64_t magnitude) {
      const int64_t field = magnitude >> C::man_bits;
      const int64_t dropped = max<uint64_t>(base(k) - field, fewest_dropped(k));
      // The sum must stay within the large number's binade, and below infinity.
      if (dropped < 2 || field + dropped >= 2 * static_cast<int64_t>(C::bias)) return false;
      return magnitude == 0 ||
             (dropped <= C::man_bits && magnitude % (uint64_t{1} << dropped) == 0);
    };
    const bool steps_to_zero = !rounding.normalizes && k.underflow == 0 && k.smallest != 0 &&
                               k.smallest == (base(k) - C::man_bits) << C::man_bits;
    // With no mantissa bit, it is the exponent that must be even.
    return steps_to_zero && fewest_dropped(k) < C::man_bits && is_plain_value(k.cap.positive) &&
           is_plain_value(k.cap.negative ^ C::sign) && adds_to_nearest();
  }

  QFAST_INLINE V operator()(V x) const {
    const V capped = min_unsigned(min(x, cap_.positive), cap_.negative);
    const auto large = as_real(max((capped & splat<V>(C::infinity)) + above_, least_));
    return bit_cast<V>((as_real(capped) + large) - large) | (capped & signed_zero_);
  }

  // The exponent field at which the working dtype's step is the grid's finest.
  static QFAST_INLINE uint64_t base(const Constants<uint64_t>& k) { return C::bits - k.kept_base; }
  static QFAST_INLINE uint64_t fewest_dropped(const Constants<uint64_t>& k) {
    return C::bits - k.kept_limit;
  }

  // The largest magnitude of a result.
  static QFAST_INLINE uint64_t furthest(const Constants<uint64_t>& k) {
    return max<uint64_t>(k.cap.positive, k.cap.negative ^ C::sign);
  }

 private:
  using C = Working<V>;

  // The large number is one and a half times a power of two, so that it serves both signs.
  static constexpr uint64_t half = C::smallest_normal / 2;

  const BySign<V> cap_;
  const V signed_zero_, least_, above_;
};

}  // namespace qfast::QFAST_ISA
