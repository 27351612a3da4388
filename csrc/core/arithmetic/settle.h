// The few results that float64 cannot settle, worked out in 256 bits.
#pragma once

#include "core/arithmetic/enclose.h"
#include "core/arithmetic/wide.h"
#include "core/dispatch.h"
#include "core/table.h"

namespace qfast::QFAST_ISA {

// A result that is right in its first 128 bits, and in whether more follow, unless it is
// `doubtful`.
struct Result {
  Wide value;
  bool doubtful = false;
};

// For an inexact result that errs by under 2^-236. The error can reach its first 128 bits only
// through a run of over 104 equal ones. A quotient has no such run, and no operand is known that
// gives any other operation one.
QFAST_INLINE Result approximate(const Wide& x) {
  const uint32_t* d = x.digits;
  const bool run = d[3] + 1 <= 1 && d[2] == d[3] && d[1] == d[3] && (d[0] ^ d[3]) >> 24 == 0;
  return {x, run};
}

// Newton's steps, from float64's 52 bits to 104, 208 and all.
QFAST_OUTLINE Result quotient(const Wide& x, const Wide& y) {
  const double of_x = nearest(scaled(x, -x.scale())), of_y = nearest(scaled(y, -y.scale()));
  const Wide guess = scaled(wide(of_x / of_y), x.scale() - y.scale()), one = wide(1);
  if ((guess * y - x).is_zero()) return {guess};
  Wide inverse = scaled(wide(1 / of_y), -y.scale());
  for (int step = 0; step < 3; ++step) inverse = inverse + (one - y * inverse) * inverse;
  return approximate(x * inverse);
}

QFAST_OUTLINE Result square_root(const Wide& x) {
  const int half = x.scale() >> 1;
  const double root = Lanes<uint64_t>::sqrt(nearest(scaled(x, -2 * half)));
  const Wide guess = scaled(wide(root), half), one = wide(1);
  if ((guess * guess - x).is_zero()) return {guess};
  Wide inverse = scaled(wide(1 / root), -half);
  for (int step = 0; step < 3; ++step)
    inverse = inverse + scaled((one - x * inverse * inverse) * inverse, -1);
  return approximate(x * inverse);
}

// e^x = 2^k (1 + rest), for |x| <= 1200. `rest` errs by 2^-248 of itself, and by 2^-243 more unless
// k is 0.
struct WideReduced {
  int k;
  Wide rest;
};

QFAST_OUTLINE WideReduced wide_reduced(double x) {
  const Wide ln2{{0x8BAAFA2B, 0x8A0D175B, 0x7298B62D, 0x40F34326, 0x03F2F6AF, 0xC9E3B398,
                  0xD1CF79AB, 0xB17217F7},
                 -Wide::bits,
                 false};
  const int halvings = 8, k = static_cast<int>(x * log2_e + (x < 0 ? -0.5 : 0.5));
  const Wide r = scaled(wide(x) - wide(k) * ln2, -halvings), one = wide(1), two = wide(2);
  Wide rest = one;
  for (uint32_t n = 22; n > 1; --n) rest = one + r * rest / n;
  rest = r * rest;
  for (int step = 0; step < halvings; ++step) rest = rest * (two + rest);
  return {k, rest};
}

// The terms of a series in a tiny x lie so far apart that they make runs. The first few then give
// 128 bits, and the side on which the rest lies.
QFAST_OUTLINE Result exponential(double x) {
  const Wide w = wide(x), one = wide(1);
  if (w.is_zero() || w.scale() < -70) return {one + (w + scaled(w * w, -1))};
  // No format can tell e^1200 from a larger number, nor its reciprocal from a smaller one.
  const WideReduced e = wide_reduced(x < -1200 ? -1200 : x > 1200 ? 1200 : x);
  return approximate(scaled(one + e.rest, e.k));
}

QFAST_OUTLINE Result hyperbolic_tangent(double x) {
  const double size = x < 0 ? -x : x;
  const Wide one = wide(1);
  Result result{one};
  if (size < 0x1p-45) {
    const Wide w = wide(size), cube = w * w * w;
    result = {w + (scaled(cube * w * w, 1) / 15 - cube / 3)};
  } else if (size <= 46) {
    const WideReduced e = wide_reduced(2 * size);
    const Wide less_one = scaled(e.rest, e.k) + (scaled(one, e.k) - one);
    result = approximate(quotient(less_one, less_one + wide(2)).value);
  } else if (bit_cast<uint64_t>(size) != Binary64::infinity) {
    result = {one - scaled(one, -200)};
  }
  result.value.negative = x < 0;
  return result;
}

// guess + log(1 + t), where t = x e^-guess - 1 is below 2^-34.
QFAST_OUTLINE Result logarithm(double x) {
  const double guess = as_real(enclose_elementary<Operation::log>(bit_cast<uint64_t>(x)).lo);
  const WideReduced e = wide_reduced(-guess);
  const Wide one = wide(1), near_one = scaled(wide(x), e.k);
  const Wide t = (near_one - one) + near_one * e.rest;
  Wide series{};
  for (uint32_t n = 8; n > 0; --n) series = t * (one / n - series);
  return approximate(wide(guess) + series);
}

QFAST_OUTLINE Result evaluate(const Arithmetic& how, double x, double y, double z) {
  switch (how.operation) {
    case Operation::mul:
      return {wide(x) * wide(y)};
    case Operation::div:
      return quotient(wide(x), wide(y));
    case Operation::sqrt:
      return square_root(wide(x));
    case Operation::exp:
      return exponential(x);
    case Operation::log:
      return logarithm(x);
    case Operation::tanh:
      return hyperbolic_tangent(x);
    default:
      Wide sum = how.operation == Operation::fma
                     ? wide(x) * wide(y) + wide(z)
                     : wide(x) + wide(how.operation == Operation::add ? y : -y);
      if (sum.is_zero()) sum.negative = how.rounds_down;
      return {sum};
  }
}

// The value or the infinity's place that a stochastic mode takes. `head` has a sticky bit.
QFAST_OUTLINE uint64_t drawn_place(const Wide& x, uint64_t head, uint64_t noise,
                                   const Rounding<uint64_t>& rounding, const Table& table) {
  uint64_t index = 0;
  for (int level = 0; level < table.levels; ++level)
    index = descend(index, ordered(head), table, level);
  const auto distance = [&](double lo, double) { return nearest(x - wide(lo)); };
  index = with_constant<Mode::stochastic, Mode::stochastic_c>(rounding.mode, [&](auto m) {
    return draw_index<decltype(m)::value>(index, head, noise, table, rounding.constants, distance);
  });
  const uint64_t place = Lanes<uint64_t>::lookup(table.exact, 0, index);
  return magnitude_of(place) == 0 ? head & Binary64::sign : place;
}

// A float64 that the rounding, with this random word, takes where it would take the exact result.
// It serves operands whose enclosure left that open. A result that is refused gives NaN.
QFAST_OUTLINE uint64_t settle(const Arithmetic& how, const uint64_t (&operands)[3], uint32_t word,
                              const Rounding<uint64_t>& rounding, const Table& table,
                              bool& refused) {
  const auto [a, b, c] = operands;
  if (how.operation == Operation::fma && magnitude_of(c) >= Binary64::infinity)
    return as_operand(how, c);
  const Result result = evaluate(how, as_real(a), as_real(b), as_real(c));
  if (result.doubtful || (!result.value.is_zero() && result.value.scale() >= how.limit)) {
    refused = true;
    return Binary64::nan;
  }
  const Wide x = rounding.wraps ? modulo(result.value, static_cast<int>(how.period)) : result.value;
  const uint64_t beyond = x.negative ? how.beyond.negative : how.beyond.positive;
  if (!x.is_zero() && x.scale() > (table.levels >= 0 ? 1021 : 1023)) return beyond;

  const Extended<uint64_t> e = extended(x);
  const uint64_t noise = uint64_t{word} << 32, sticky = e.head | (e.tail != 0);
  if (table.levels >= 0) {
    return is_stochastic(rounding.mode) ? drawn_place(x, sticky, noise, rounding, table) : sticky;
  }
  const uint64_t chosen = with_constant<Shape::grid, Shape::posit>(rounding.shape, [&](auto s) {
    return with_constant<Mode::nearest_even, Mode::stochastic_c>(rounding.mode, [&](auto m) {
      return collapse<decltype(s)::value, decltype(m)::value>(e, noise, rounding.constants);
    });
  });
  return magnitude_of(chosen) == Binary64::infinity ? beyond : chosen;
}

}  // namespace qfast::QFAST_ISA
