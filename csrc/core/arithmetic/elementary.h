// Approximates exp, log and tanh in float64 lanes, with no library function, and encloses them.
//
// Below, u is 2^-53, which bounds the relative error of one operation. A relative error of n u is
// under n last places of the result.
#pragma once

#include "core/arithmetic/rational.h"
#include "core/sums.h"

namespace qfast::QFAST_ISA {

// In last places. Each function's error is under 40.
constexpr uint64_t elementary_slack = 128;

// A whole number below 2^20 times the high part is exact. The rest is below 2^-86.
constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
constexpr double log2_e = 0x1.71547652b82fep0;

template <class V>
QFAST_INLINE V pattern(double number) {
  return splat<V>(bit_cast<uint64_t>(number));
}

// The polynomial with these coefficients, lowest first. Its even and odd terms are summed side by
// side, since each step waits for the one before.
template <class Real, int count>
QFAST_INLINE Real polynomial(Real x, const double (&coefficients)[count]) {
  static_assert(count % 2 == 0);
  const Real square = x * x;
  Real even = square * coefficients[count - 2] + coefficients[count - 4];
  Real odd = square * coefficients[count - 1] + coefficients[count - 3];
  QFAST_UNROLL
  for (int i = count - 6; i >= 0; i -= 2) {
    even = even * square + coefficients[i], odd = odd * square + coefficients[i + 1];
  }
  return even + odd * x;
}

// e^x = 2^k (1 + rest).
template <class V>
struct Reduced {
  V binades;  // k, at the place of an exponent field
  typename Lanes<V>::Real rest;
};

// For |x| <= 700. r = x - k ln 2 is within 0.347, and errs by 2 u of itself and 2^-75. The series
// leaves out under 6 u of (e^r - 1) / r, and its operations lose under 4 u. So `rest` errs by 13 u
// of itself, and by 2^-74 more unless k is 0.
template <class V>
QFAST_INLINE Reduced<V> reduced(V x) {
  const double inverse_factorials[] = {
      1.0,        1.0 / 2,     1.0 / 6,      1.0 / 24,      1.0 / 120,      1.0 / 720,
      1.0 / 5040, 1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600};
  const auto shifted = as_real(x) * log2_e + 0x1.8p52, k = shifted - 0x1.8p52;
  const auto r = (as_real(x) - k * ln2_high) - k * ln2_low;
  return {bit_cast<V>(shifted) << Binary64::man_bits, r * polynomial(r, inverse_factorials)};
}

template <class Real>
QFAST_INLINE Real at_most(Real x, double limit) {
  const Real limits = Real{} + limit;
  return x < limits ? x : limits;
}

// Each is right for a finite operand that is not zero. log's must be positive, and normalized.
template <Operation operation, class V>
QFAST_INLINE V approximation(V x) {
  const V one = splat<V>(Binary64::one), size = size_of(x);
  if constexpr (operation == Operation::exp) {
    // |rest| is under 0.42 of 1 + rest, so the error is under 7 u.
    const Reduced<V> e = reduced(bit_cast<V>(at_most(as_real(size), 700)) | (x ^ size));
    return bit_cast<V>(e.rest + 1.0) + e.binades;
  } else if constexpr (operation == Operation::tanh) {
    // |tanh x| = m / (m + 2), where m = e^(2 |x|) - 1. 2^k |rest| is under 1.42 m, so m errs by
    // under 21 u. The quotient adds 2 u. From 20 on, the result is within a last place of 1.
    const Reduced<V> e = reduced(bit_cast<V>(at_most(as_real(size) * 2.0, 40)));
    const auto power = as_real(one + e.binades), m = power * e.rest + (power - 1.0);
    return bit_cast<V>(m / (m + 2.0));
  } else {
    // x = 2^k m, with m within a factor of sqrt 2 of 1. log m = 2 atanh s, where
    // s = (m - 1) / (m + 1) is within 0.172 and errs by 2 u. The series leaves out under 1 u and
    // loses under 4 u. |log m| is no more than the result, so in all the error is under 12 u.
    const double inverse_odds[] = {1.0,      1.0 / 3,  1.0 / 5,  1.0 / 7,  1.0 / 9,
                                   1.0 / 11, 1.0 / 13, 1.0 / 15, 1.0 / 17, 1.0 / 19};
    const V root = pattern<V>(0x1.6a09e667f3bcdp-1), above = x - root;
    const auto m = as_real(root + (above & splat<V>(Binary64::smallest_normal - 1)));
    const auto k = to_real((above ^ Binary64::sign) >> Binary64::man_bits) - 2048.0;
    const auto s = (m - 1.0) / (m + 1.0), log_m = (s + s) * polynomial(s * s, inverse_odds);
    return bit_cast<V>((log_m + k * ln2_low) + k * ln2_high);
  }
}

// In float32 or float64 lanes. `below` and `above` lie each side of the approximation.
template <Operation operation, class V>
QFAST_INLINE Enclosure<V> enclose_elementary(V x, V below, V above) {
  using C = Working<V>;
  const V one = splat<V>(C::one), infinity = splat<V>(C::infinity);
  const V size = size_of(x), sign = x ^ size;
  V lo = below, hi = above, exact;
  if constexpr (operation == Operation::exp) {
    // The result's side of 1 is known, however near it is. Far out, only its nearer end is.
    const V reach = splat<V>(C::bits == 64 ? bit_cast<uint64_t>(700.0) : bit_cast<uint32_t>(87.f));
    const V negative = sar(x, C::bits - 1), far = sar(reach - size, C::bits - 1);
    lo = max(below & ~(far & negative), (one & ~negative) + 1);
    hi = min(above | (far & ~negative) >> 1, less(x, V{}) ? one - 1 : infinity - 1);
    exact = size == 0 ? one : x == (infinity | splat<V>(C::sign)) ? V{} : x;
  } else if constexpr (operation == Operation::tanh) {
    // The result is below both |x| and 1, however near it is.
    lo = max(below, splat<V>(1)) | sign, hi = min(above, (min(size, one) - 1) | 1) | sign;
    exact = size == infinity ? one | sign : x;
  } else {
    lo = x == one ? V{} : below, hi = x == one ? V{} : above;
    exact = size == 0 ? infinity | splat<V>(C::sign) : x == infinity ? x : infinity + 1;
  }
  const auto ordinary = is_within(operation == Operation::log ? x : size, 1, C::infinity);
  return {ordinary ? lo : exact, ordinary ? hi : exact, V{}};
}

template <Operation operation, class V>
QFAST_INLINE Enclosure<V> enclose_elementary(V x) {
  const V y = approximation<operation>(operation == Operation::log ? normalize(size_of(x)) : x);
  return enclose_elementary<operation>(x, y - elementary_slack, y + elementary_slack);
}

}  // namespace qfast::QFAST_ISA
