// The exact sum of up to 2^30 float64s, as a long fixed-point number.
#pragma once

#include "core/sums.h"

namespace qfast::QFAST_ISA {

class Quire {
 public:
  QFAST_INLINE void add(uint64_t x) {
    const uint64_t a = magnitude_of(x);
    if (a >= Binary64::infinity) {
      not_finite_ = plus(not_finite_, x);
      return;
    }
    const uint64_t place = binade(a) - 1, within = place % 32, steps = significand(a);
    const int64_t sign = a == x ? 1 : -1;
    int64_t* digit = digits_ + place / 32;
    digit[0] += sign * static_cast<int64_t>(steps << within & digit_mask);
    digit[1] += sign * static_cast<int64_t>(steps >> (32 - within) & digit_mask);
    digit[2] += sign * static_cast<int64_t>(shr(steps, 64 - within));
  }

  // Nothing may be added afterwards.
  QFAST_INLINE Extended<uint64_t> total() {
    if (not_finite_ != 0) return {not_finite_, 0};
    const bool negative = carry(1);
    if (negative) carry(-1);
    int top = count - 1;
    while (top >= 0 && digits_[top] == 0) --top;
    if (top < 0) return {0, 0};

    int64_t length = 32 * top;
    for (int64_t digit = digits_[top]; digit != 0; digit >>= 1) ++length;
    const int64_t last = length > 53 ? length - 53 : 0;  // the place of the head's last bit
    uint64_t head = last << Binary64::man_bits, tail = 0;
    for (int i = 0; i <= top; ++i) {
      const uint64_t digit = digits_[i], up = 32 * i - last, into_tail = up + tail_bits;
      head += shl(digit, up) | shr(digit, 0 - up);
      tail |=
          less(into_tail, uint64_t{0}) ? sticky_shr(digit, 0 - into_tail) : shl(digit, into_tail);
    }
    const uint64_t sign = negative ? Binary64::sign : 0;
    if (head >= Binary64::infinity) return {(Binary64::infinity - 1) | sign, 1};
    return {head | sign, tail & ((uint64_t{1} << tail_bits) - 1)};
  }

 private:
  static constexpr int count = 68;
  static constexpr uint64_t digit_mask = 0xFFFFFFFF;

  // Multiplies by `factor` and brings each digit into 32 bits. Returns whether the sum is negative.
  QFAST_INLINE bool carry(int64_t factor) {
    int64_t carried = 0;
    for (int64_t& digit : digits_) {
      carried += factor * digit;
      digit = carried & digit_mask;
      carried >>= 32;
    }
    return carried < 0;
  }

  int64_t digits_[count] = {};  // digit i counts 2^(32 i - 1074)
  uint64_t not_finite_ = 0;
};

}  // namespace qfast::QFAST_ISA
