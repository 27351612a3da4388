// What a kernel is told about a rounding. qfast/_constants.py derives it, in the same order.
#pragma once

#include <cstdint>

namespace qfast {

enum class DType : uint64_t { float16, bfloat16, float32, float64 };

// Floats and fixed point differ only in where their step stops shrinking, so both are grids.
enum class Shape : uint64_t { grid, posit };

enum class Mode : uint64_t {
  nearest_even,
  nearest_away,
  nearest_up,
  toward_zero,
  toward_positive,
  toward_negative,
  to_odd,
  stochastic,
  stochastic_b,
  stochastic_c,
};

constexpr bool is_stochastic(Mode mode) { return mode >= Mode::stochastic; }

template <class T>
struct BySign {
  T positive, negative;
};

// Magnitudes and results are bit patterns of the carrier: float32 in 32-bit lanes, or float64.
template <class T>
struct Constants {
  // How many high bits of a pattern the format keeps.
  T kept_base;     // grid: the count at exponent field 0. posit: the count at the shortest regime
  T kept_limit;    // grid: the greatest count. posit: the least
  T regime_shift;  // posit: the position of the regime in a pattern
  T parity;        // flips the exponent bit that stands in for the code's last bit

  // Magnitudes below the smallest positive value. These patterns are normalized if inputs are.
  T nothing;  // zero
  T smallest;
  T half_smallest;
  T underflow;  // their lower neighbour: zero, unless the format has none

  // Stochastic modes.
  T unused_bits;  // the lane's width less N
  T drawn_bits;   // a mask of the top N bits

  // The ends of the range.
  BySign<T> cap;       // the furthest result that may be stored
  T missing_zero;      // -0 if the format has none, and otherwise +0
  T least_ordinary;    // a posit drops exponent bits below this, which stochastic modes must see
  T ordinary;          // magnitudes up to this need none of the constants below
  BySign<T> escape;    // the first rounded magnitude that becomes `beyond`
  BySign<T> beyond;    // a result, with its sign, as are the next two
  BySign<T> zero;      // for a zero input
  BySign<T> infinite;  // for an infinite input
  T wrap_base;         // the exponent field at which the carrier's step is the format's
  T wrap_mask;         // 2^width - 1
  T wrap_offset;       // minus the lowest integer
};

template <class T>
struct Rounding {
  Shape shape;
  Mode mode;
  uint64_t normalizes;  // the carrier's subnormals need their true exponents
  uint64_t wraps;
  Constants<T> constants;
};

}  // namespace qfast
