// Scales: how a block's amax sets them, and what they do on either side of an element's rounding.
//
// These are real floating-point operations. They need the default floating-point environment.
#pragma once

#include "core/constants.h"
#include "core/patterns.h"

namespace qfast::QFAST_ISA {

// Arithmetic on patterns. With `single`, 64-bit lanes round each result to float32. That equals the
// float32 operation, since float64 has over twice its precision.
template <class V>
struct ScaleArithmetic {
  bool single;

  QFAST_INLINE V settle(typename Lanes<V>::Real x) const {
    using L = Lanes<V>;
    if (lane_bits<V> == 64 && single) {
      x = L::template convert<typename L::Real>(L::template convert<typename L::Singles>(x));
    }
    return bit_cast<V>(x);
  }
  QFAST_INLINE V add(V a, V b) const { return settle(as_real(a) + as_real(b)); }
  QFAST_INLINE V mul(V a, V b) const { return settle(as_real(a) * as_real(b)); }
  QFAST_INLINE V div(V a, V b) const { return settle(as_real(a) / as_real(b)); }
};

// Keeps a quotient finite, and zero exactly when the input is. NaN's sign must not reach a code.
template <class V>
QFAST_INLINE V guard_quotient(V quotient, V x, V least) {
  using C = Working<V>;
  const V sign = x & splat<V>(C::sign);
  const V magnitude = min(max(quotient & splat<V>(C::sign - 1), least), splat<V>(C::infinity - 1));
  return x == sign ? x : less(splat<V>(C::infinity), x ^ sign) ? magnitude : magnitude | sign;
}

// Limits a magnitude, and keeps NaN.
template <class V>
QFAST_INLINE V clamp(V x, V largest) {
  const auto limit = as_real(largest);
  auto y = as_real(x);
  y = limit < y ? limit : y;
  return bit_cast<V>(-limit > y ? -limit : y);
}

// The pair that an element goes through: it is divided or multiplied by one, and multiplied by the
// other once it is rounded.
template <class V>
struct Factors {
  V before, after;
};

// The rules, in two halves, between which the candidate is rounded to the scale format.
template <class V>
class ScaleRule {
 public:
  // `given` is a tensor scale that takes the place of the one from the tensor's amax, or 0.
  QFAST_INLINE ScaleRule(const Scaling& scaling, uint64_t tensor_amax, uint64_t given = 0)
      : k_(scaling), w_{scaling.single != 0} {
    const V amax = splat<V>(tensor_amax), reach = splat<V>(k_.reach);
    if (given != 0) {
      tensor_scale_ = splat<V>(given);
      stretch_ = w_.div(one(), tensor_scale_);
      if (k_.rule == Rule::two_level) stretch_ = min(stretch_, splat<V>(k_.largest));
    } else if (k_.rule == Rule::two_level) {
      stretch_ = min(w_.div(reach, amax), splat<V>(k_.largest));
      tensor_scale_ = w_.div(one(), stretch_);
    } else if (k_.rule == Rule::two_level_torchao) {
      tensor_scale_ = w_.div(amax, reach);
      stretch_ = w_.div(one(), tensor_scale_);
    }
  }

  QFAST_INLINE V tensor_scale() const { return tensor_scale_; }

  // Under minmax, what stands for the amax in `candidate`: a block reaches this far above zero, and
  // this far below.
  QFAST_INLINE V span(V above, V below) const { return w_.add(above, below); }

  // In a search it takes a multiplier too.
  template <class... Multiplier>
  QFAST_INLINE V candidate(V amax, Multiplier... multiplier) const {
    const V element = splat<V>(k_.element_max);
    V s;
    switch (k_.rule) {
      case Rule::power_of_two: {
        // The rules differ in which mantissas carry into the next exponent.
        V exponent = sar(normalize(amax) + splat<V>(k_.carry), C::man_bits) - splat<V>(k_.emax);
        ((exponent = raised(exponent, multiplier)), ...);
        const V lowest = splat<V>(k_.lowest_field);
        const V field = amax == 0 ? lowest : min(max(exponent, lowest), splat<V>(k_.highest_field));
        return denormalize(field << C::man_bits);
      }
      case Rule::two_level:
        s = w_.mul(amax, min(w_.mul(stretch_, w_.div(one(), element)), splat<V>(k_.largest)));
        ((s = w_.mul(s, multiplier)), ...);
        return s;
      case Rule::two_level_torchao:
        s = w_.div(w_.div(amax, element), tensor_scale_);
        break;
      default:
        s = w_.div(amax, element);
    }
    ((s = w_.mul(s, multiplier)), ...);
    return as_real(s) > as_real(splat<V>(k_.least)) ? s : splat<V>(k_.least);
  }

  // Under minmax. It is then rounded by the plan's `nearest`. A block that is not finite has 0.
  QFAST_INLINE V unrounded_zero_point(V amax, V below, V scale) const {
    return is_finite(amax) ? w_.add(w_.div(below, scale), splat<V>(k_.element_min)) : V{};
  }

  // `scale` may still need its last rounding to float32.
  QFAST_INLINE V settled(V scale) const { return w_.settle(as_real(scale)); }

  QFAST_INLINE Factors<V> factors(V amax, V scale) const {
    Factors<V> f{scale, scale};
    if (k_.rule == Rule::power_of_two) {
      f.before = denormalize(splat<V>(2 * C::one) - normalize(scale));
    } else if (!k_.divides()) {
      f.after = min(w_.mul(tensor_scale_, scale), splat<V>(k_.largest));
      f.before = k_.rule == Rule::two_level ? min(w_.div(one(), f.after), splat<V>(k_.largest))
                                            : w_.div(stretch_, scale);
    }
    // A block of zeros stays zeros, and one that holds infinity or NaN becomes all NaN.
    const V after = amax == 0 ? amax : is_finite(amax) ? f.after : splat<V>(C::nan);
    return {amax - 1 < splat<V>(C::infinity - 1) ? f.before : one(), after};
  }

  static QFAST_INLINE auto is_finite(V amax) { return less(amax, splat<V>(C::infinity)); }

 private:
  using C = Working<V>;
  static QFAST_INLINE V one() { return splat<V>(C::one); }

  // The multiplier is a power of two, or lies halfway between two and then takes the even code.
  QFAST_INLINE V raised(V field, V multiplier) const {
    field += sar(multiplier - one(), C::man_bits);
    return field + ((field + splat<V>(k_.code_parity)) & multiplier >> (C::man_bits - 1) & 1);
  }

  const Scaling k_;
  const ScaleArithmetic<V> w_;
  V stretch_{}, tensor_scale_{};
};

}  // namespace qfast::QFAST_ISA
