// Between a format's values, as float64 patterns, and its codes. One lane at a time.
#pragma once

#include "core/constants.h"
#include "core/patterns.h"

namespace qfast::QFAST_ISA {

// What `encode` and `decode` give when there is no answer. It is neither a code nor a result.
constexpr uint64_t refused = ~uint64_t{0};

namespace codes {

using C = Carrier<uint64_t>;
constexpr int64_t lowest_exponent = 1 - C::bias - C::man_bits;

QFAST_INLINE int64_t exponent_of(uint64_t magnitude) {
  return as_signed(sar(normalize(magnitude), C::man_bits) - C::bias);
}

// magnitude / 2^exponent, which is a whole number below 2^64.
QFAST_INLINE uint64_t steps_in(uint64_t magnitude, int64_t exponent) {
  const uint64_t drop = exponent - lowest_exponent + 1 - binade(magnitude);
  return shr(significand(magnitude), drop) | shl(significand(magnitude), 0 - drop);
}

// steps * 2^exponent. Read as a pattern, `steps` is that many of the smallest subnormal.
QFAST_INLINE uint64_t from_steps(uint64_t steps, int64_t exponent) {
  const uint64_t shift = static_cast<uint64_t>(exponent - lowest_exponent) << C::man_bits;
  return steps == 0 ? 0 : denormalize(normalize(steps) + shift);
}

QFAST_INLINE uint64_t encode_float(uint64_t magnitude, const Coding& k) {
  if (magnitude == 0) return 0;
  const int64_t own = exponent_of(magnitude) - k.man_bits;
  const int64_t exponent = own > k.quantum ? own : k.quantum;
  const uint64_t binades = exponent - k.quantum - !k.has_zero;
  return (binades << k.man_bits) + steps_in(magnitude, exponent);
}

QFAST_INLINE uint64_t decode_float(uint64_t code, const Coding& k) {
  const uint64_t hidden = uint64_t{1} << k.man_bits, field = code >> k.man_bits;
  if (field == 0 && k.has_zero) return k.has_subnormals ? from_steps(code, k.quantum) : 0;
  return from_steps(hidden | (code & (hidden - 1)), k.quantum + as_signed(field - k.has_zero));
}

QFAST_INLINE uint64_t encode_posit(uint64_t magnitude, const Coding& k) {
  if (magnitude == 0) return 0;
  // At the top of a word: the regime's last two bits, the exponent and the fraction. A signed shift
  // then repeats the regime's bit.
  const int64_t regime = as_signed(magnitude - C::one) >> (C::man_bits + k.es);
  const uint64_t tail = (magnitude - C::one) << (64 - C::man_bits - k.es) >> 2;
  const uint64_t word = tail | uint64_t{regime < 0 ? 1u : 2u} << 62;
  return sar(word, static_cast<int>(regime < 0 ? ~regime : regime)) >> (65 - k.bits);
}

QFAST_INLINE uint64_t decode_posit(uint64_t code, const Coding& k) {
  if (code == 0) return 0;
  uint64_t word = code << (65 - k.bits);
  const uint64_t first = word >> 63;
  uint64_t run = 0;
  for (; word >> 63 == first; word <<= 1) ++run;
  const uint64_t regime = first ? run - 1 : 0 - run;
  return C::one + (regime << (C::man_bits + k.es)) + (word << 1 >> (64 - C::man_bits - k.es));
}

}  // namespace codes

// `x` has been rounded to the format. A table's rounding gives the index, as a fixed-point value.
QFAST_INLINE uint64_t encode(uint64_t x, const Coding& k) {
  using codes::C;
  const uint64_t magnitude = x & (C::sign - 1), sign_bit = uint64_t{1} << (k.bits - 1);
  const bool negative = x != magnitude;
  if (magnitude > C::infinity) return k.nan_code;
  const bool infinite = magnitude == C::infinity && k.has_infinity;
  if (!infinite && magnitude > (negative ? k.limit.negative : k.limit.positive)) return refused;
  if (k.family == Family::floating) {
    return (infinite ? k.top_code + 1 : codes::encode_float(magnitude, k)) | negative * sign_bit;
  }
  const uint64_t code = k.family == Family::posit ? codes::encode_posit(magnitude, k)
                                                  : codes::steps_in(magnitude, k.quantum);
  return negative ? 2 * sign_bit - code : code;
}

QFAST_INLINE uint64_t decode(uint64_t code, const Coding& k, const Table& table) {
  using codes::C;
  if (k.family == Family::table) {
    return code > k.top_code ? refused : load<uint64_t>(table.exact + code * sizeof(double));
  }
  if (code >> k.bits) return refused;
  if (code == k.nan_code) return C::nan;
  const uint64_t sign_bit = uint64_t{1} << (k.bits - 1);
  const bool negative = k.is_signed && code >= sign_bit;
  uint64_t magnitude;
  if (k.family == Family::floating) {
    code -= negative * sign_bit;
    const uint64_t special = k.has_infinity && code == k.top_code + 1 ? C::infinity : C::nan;
    magnitude = code > k.top_code ? special : codes::decode_float(code, k);
  } else {
    code = negative ? 2 * sign_bit - code : code;
    magnitude = k.family == Family::posit ? codes::decode_posit(code, k)
                                          : codes::from_steps(code, k.quantum);
    if (negative && magnitude > k.limit.negative) return refused;  // dropped by `symmetric`
  }
  return magnitude | negative * C::sign;
}

}  // namespace qfast::QFAST_ISA
