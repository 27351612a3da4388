// Between a format's values, as patterns, and its codes. Lanes have 64 bits, or 32 for encoding
// codes of up to 16 bits.
#pragma once

#include "core/constants.h"
#include "core/patterns.h"

namespace qfast::QFAST_ISA {

// What `encode` and `decode` give when there is no answer. It is neither a code nor a result.
constexpr uint64_t refused = ~uint64_t{0};

namespace codes {

using C = Working<uint64_t>;

// An exponent as the field at which the working dtype's own step is 2^exponent.
template <class V>
QFAST_INLINE V step_field(int64_t exponent) {
  return splat<V>(exponent + Working<V>::bias + Working<V>::man_bits);
}

template <class V>
QFAST_INLINE V encode_float(V magnitude, const Coding& k) {
  constexpr int man_bits = Working<V>::man_bits;
  const V finest = step_field<V>(k.quantum);
  const V field =
      max(sar(normalize(magnitude), man_bits) + splat<V>(man_bits - k.man_bits), finest);
  const V binades = field - finest - splat<V>(!k.has_zero);
  return (binades << static_cast<int>(k.man_bits)) + to_steps(magnitude, field);
}

template <class V>
QFAST_INLINE V decode_float(V code, const Coding& k) {
  const V hidden = splat<V>(uint64_t{1} << k.man_bits), binades = (code >> k.man_bits) - k.has_zero;
  const V subnormal = k.has_subnormals ? code : V{};
  const V steps = less(binades, V{}) ? subnormal : hidden | (code & (hidden - 1));
  return from_steps(steps, max(binades, V{}) + step_field<V>(k.quantum));
}

template <class V>
QFAST_INLINE V encode_posit(V magnitude, const Coding& k) {
  using C = Working<V>;
  const int below_regime = C::man_bits + static_cast<int>(k.es);
  const V position = magnitude - splat<V>(C::one), below_one = sar(position, C::bits - 1);
  const V run = (position ^ below_one) >> below_regime;
  // At the top of a word: the regime's last two bits, the exponent and the fraction. Shifting right
  // lengthens a run of zeros, so a run of ones is complemented for that.
  const V tail = position << (C::bits - below_regime) >> 2;
  const V word = tail | (splat<V>(C::sign) ^ (below_one << (C::bits - 2)));
  return (shr(word ^ ~below_one, run) ^ ~below_one) >> static_cast<int>(C::bits + 1 - k.bits);
}

template <class V>
QFAST_INLINE V decode_posit(V code, const Coding& k) {
  const V word = code << (65 - k.bits), ones = sar(word, 63);
  // The run ends within 32 bits, at the highest bit that differs. A float's exponent finds that.
  const V run = (C::bias + 31) - (bit_cast<V>(to_real((word ^ ones) >> 32)) >> C::man_bits);
  const V regime = (0 - run) ^ ones;
  const V tail = shl(word, run + 1) >> (64 - C::man_bits - k.es);
  return C::one + (regime << (C::man_bits + k.es)) + tail;
}

}  // namespace codes

// `x` has been rounded to the format. A table's rounding gives the index, as a fixed-point value.
template <Family family, class V>
QFAST_INLINE V encode(V x, const Coding& k) {
  using C = Working<V>;
  const V magnitude = x & splat<V>(C::sign - 1), negative = sar(x, C::bits - 1);
  const V sign_bit = splat<V>(uint64_t{1} << (k.bits - 1)), infinity = splat<V>(C::infinity);
  V code = family == Family::floating ? codes::encode_float(magnitude, k)
           : family == Family::posit  ? codes::encode_posit(magnitude, k)
                                      : to_steps(magnitude, codes::step_field<V>(k.quantum));
  code = magnitude == 0 ? V{} : magnitude == infinity ? splat<V>(k.top_code + 1) : code;
  code = family == Family::floating ? code | (negative & sign_bit)
                                    : ((code ^ negative) - negative) & (sign_bit + sign_bit - 1);
  const V limit = less(x, V{}) ? splat<V>(k.limit.negative) : splat<V>(k.limit.positive);
  const V checked = less(limit, magnitude) ? splat<V>(refused) : code;
  code = magnitude == infinity ? (k.has_infinity ? code : checked) : checked;
  return less(infinity, magnitude) ? splat<V>(k.nan_code) : code;
}

template <Family family, class V>
QFAST_INLINE V decode(V code, const Coding& k, const Table& table) {
  using codes::C;
  const V top = splat<V>(k.top_code), nan = splat<V>(C::nan), none = splat<V>(refused);
  if constexpr (family == Family::table) {
    const V value =
        Lanes<V>::lookup(table.exact, int64_t{1} << table.levels, min_unsigned(code, top));
    return code > top ? none : value;
  }
  const V all = splat<V>((uint64_t{1} << k.bits) - 1);
  const V negative = k.is_signed ? sar(code << (64 - k.bits), 63) : V{};
  V magnitude;
  if constexpr (family == Family::floating) {
    const V bare = code & (all >> k.is_signed);
    const V special = bare == top + 1 ? splat<V>(k.has_infinity ? C::infinity : C::nan) : nan;
    magnitude = less(top, bare) ? special : codes::decode_float(bare, k);
  } else {
    const V bare = ((code ^ negative) - negative) & all;
    magnitude = family == Family::posit ? (bare == 0 ? bare : codes::decode_posit(bare, k))
                                        : from_steps(bare, codes::step_field<V>(k.quantum));
  }
  V value = magnitude | (negative & splat<V>(C::sign));
  if constexpr (family == Family::fixed) {
    // `symmetric` drops the lowest value.
    value = less(splat<V>(k.limit.negative), magnitude & negative) ? none : value;
  }
  value = code == splat<V>(k.nan_code) ? nan : value;
  return code > all ? none : value;
}

}  // namespace qfast::QFAST_ISA
