// Floating-point numbers of 256 bits, one at a time. Each operation rounds to odd, and so is exact
// where it can be, and otherwise errs by under 2^-255.
#pragma once

#include "core/sums.h"

namespace qfast::QFAST_ISA {

struct Wide {
  static constexpr int count = 8, bits = 32 * count;

  uint32_t digits[count];  // lowest first. The top bit is set, unless the number is zero
  int exponent;            // of the lowest bit
  bool negative;

  QFAST_INLINE bool is_zero() const { return digits[count - 1] == 0; }
  QFAST_INLINE int scale() const { return exponent + bits - 1; }
};

// The 32 bits from `place` up, with zeros past both ends of the digits.
QFAST_INLINE uint32_t bits_at(const uint32_t* digits, int count, int place) {
  const auto digit = [=](int i) { return i >= 0 && i < count ? uint64_t{digits[i]} : 0; };
  return static_cast<uint32_t>((digit((place >> 5) + 1) << 32 | digit(place >> 5)) >> (place & 31));
}

QFAST_INLINE bool any_bit_below(const uint32_t* digits, int count, int place) {
  uint32_t any = 0;
  for (int i = 0; i < count && 32 * i < place; ++i)
    any |= place - 32 * i < 32 ? digits[i] << (32 * (i + 1) - place) : digits[i];
  return any != 0;
}

QFAST_OUTLINE Wide wide_from(const uint32_t* digits, int count, int exponent, bool negative) {
  while (count > 0 && digits[count - 1] == 0) --count;
  Wide x{{}, 0, negative};
  if (count == 0) return x;
  const uint64_t top = bit_cast<uint64_t>(static_cast<double>(digits[count - 1]));
  const int place = 32 * (count - 1) + static_cast<int>(top >> 52) - 1022 - Wide::bits;
  for (int i = 0; i < Wide::count; ++i) x.digits[i] = bits_at(digits, count, place + 32 * i);
  x.digits[0] |= any_bit_below(digits, count, place);
  x.exponent = exponent + place;
  return x;
}

// From a finite float64.
QFAST_OUTLINE Wide wide(double number) {
  const uint64_t x = bit_cast<uint64_t>(number), steps = significand(magnitude_of(x));
  const uint32_t digits[] = {static_cast<uint32_t>(steps), static_cast<uint32_t>(steps >> 32)};
  return wide_from(digits, 2, static_cast<int>(binade(magnitude_of(x))) - 1075, x >> 63);
}

QFAST_INLINE Wide scaled(Wide x, int binades) {
  x.exponent += binades;
  return x;
}

QFAST_INLINE Wide operator-(Wide x) {
  x.negative = !x.negative;
  return x;
}

QFAST_OUTLINE Wide operator+(const Wide& x, const Wide& y) {
  if (x.is_zero() || y.is_zero()) return x.is_zero() ? y : x;
  int first = Wide::count - 1;
  while (first > 0 && x.digits[first] == y.digits[first]) --first;
  const bool swap =
      x.exponent != y.exponent ? x.exponent < y.exponent : x.digits[first] < y.digits[first];
  const Wide &large = swap ? y : x, &small = swap ? x : y;
  // There is one more digit at each end.
  const int place = large.exponent - small.exponent - 32;
  const int64_t sign = x.negative == y.negative ? 1 : -1;
  uint32_t sum[Wide::count + 2];
  int64_t carry = 0;
  for (int i = 0; i < Wide::count + 2; ++i, carry >>= 32) {
    uint32_t digit = bits_at(small.digits, Wide::count, place + 32 * i);
    if (i == 0) digit |= any_bit_below(small.digits, Wide::count, place);
    carry += bits_at(large.digits, Wide::count, 32 * (i - 1)) + sign * digit;
    sum[i] = static_cast<uint32_t>(carry);
  }
  return wide_from(sum, Wide::count + 2, large.exponent - 32, large.negative);
}

QFAST_INLINE Wide operator-(const Wide& x, const Wide& y) { return x + -y; }

QFAST_OUTLINE Wide operator*(const Wide& x, const Wide& y) {
  uint32_t product[2 * Wide::count] = {};
  for (int i = 0; i < Wide::count; ++i) {
    if (x.digits[i] == 0) continue;
    uint64_t carry = 0;
    for (int j = 0; j < Wide::count; ++j, carry >>= 32) {
      carry += uint64_t{x.digits[i]} * y.digits[j] + product[i + j];
      product[i + j] = static_cast<uint32_t>(carry);
    }
    product[i + Wide::count] = static_cast<uint32_t>(carry);
  }
  return wide_from(product, 2 * Wide::count, x.exponent + y.exponent, x.negative != y.negative);
}

QFAST_OUTLINE Wide operator/(const Wide& x, uint32_t divisor) {
  uint32_t quotient[Wide::count + 1];
  uint64_t rest = 0;
  for (int i = Wide::count; i >= 0; --i) {
    rest = rest << 32 | (i > 0 ? x.digits[i - 1] : 0);
    quotient[i] = static_cast<uint32_t>(rest / divisor), rest %= divisor;
  }
  quotient[0] |= rest != 0;
  return wide_from(quotient, Wide::count + 1, x.exponent - 32, x.negative);
}

// The magnitude modulo 2^exponent, with the same sign.
QFAST_OUTLINE Wide modulo(Wide x, int exponent) {
  for (int i = 0; i < Wide::count; ++i) {
    const int kept = exponent - x.exponent - 32 * i;
    x.digits[i] &= kept <= 0 ? 0 : kept < 32 ? (1u << kept) - 1 : ~0u;
  }
  return wide_from(x.digits, Wide::count, x.exponent, x.negative);
}

// For a number below 2^1024.
QFAST_OUTLINE Extended<uint64_t> extended(const Wide& x) {
  const int last = x.is_zero() || x.scale() < -1022 ? -1074 : x.scale() - 52;
  const auto from = [&](int exponent) {
    const int place = exponent - x.exponent;
    return uint64_t{bits_at(x.digits, Wide::count, place + 32)} << 32 |
           bits_at(x.digits, Wide::count, place);
  };
  const uint64_t head = (static_cast<uint64_t>(last + 1074) << 52) + from(last);
  const uint64_t tail = from(last - tail_bits) & ((uint64_t{1} << tail_bits) - 1);
  return {head | uint64_t{x.negative} << 63,
          tail | any_bit_below(x.digits, Wide::count, last - tail_bits - x.exponent)};
}

QFAST_INLINE double nearest(const Wide& x) {
  const auto [head, tail] = extended(x);
  return as_real(head + (tail + (head & 1) > uint64_t{1} << (tail_bits - 1)));
}

}  // namespace qfast::QFAST_ISA
