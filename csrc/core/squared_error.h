// What a search minimizes. Each square is rounded to a whole number of units, which come from its
// block's amax, so the sum is an integer's and is the same in any order.
//
// It needs the default floating-point environment.
#pragma once

#include "core/scaling.h"

namespace qfast::QFAST_ISA {

template <class V>
class SquaredError {
 public:
  // `size` is the number of elements in a whole block.
  QFAST_INLINE SquaredError(const Trials& trials, int64_t size)
      : w_{trials.single != 0},
        largest_(splat<V>(trials.largest)),
        least_normal_(splat<V>(trials.least_normal)) {
    for (; size > 4096; size = size / 2 + size % 2) large_ *= 2;
  }

  // The power of two that takes a block's amax to between 2 and 4.
  QFAST_INLINE V factor(V amax) const {
    return splat<V>(C::infinity) - max(amax & splat<V>(C::infinity), least_normal_);
  }

  // The error of `y`, the result for `x`, times the factor. It is a magnitude of at most 4.
  QFAST_INLINE V relative(V x, V y, V factor) const {
    return relative_to_held(x, clamp(w_.settle(as_real(y)), largest_), factor);
  }

  // The same, for a `y` that the input's precision is known to hold.
  QFAST_INLINE V relative_to_held(V x, V y, V factor) const {
    const auto error = as_real(w_.settle(as_real(x) - as_real(y))) * as_real(factor);
    return min(bit_cast<V>(error) & splat<V>(C::sign - 1),
               splat<V>(C::one + 2 * C::smallest_normal));
  }

  // Float64s whose patterns are the counts of units, plus a constant. Sum those patterns modulo
  // 2^64, and compare two sums with `is_less`, where the constants cancel.
  template <class D>
  QFAST_INLINE D counted(D relative) const {
    return relative * relative + large_;
  }

  static QFAST_INLINE bool is_less(uint64_t a, uint64_t b) { return int64_t(a - b) < 0; }

 private:
  using C = Working<V>;

  const ScaleArithmetic<V> w_;
  const V largest_, least_normal_;
  double large_ = 64;  // its last bit is one unit
};

}  // namespace qfast::QFAST_ISA
