// What a kernel is told about a rounding. Python derives it, in the same order.
#pragma once

#include <cstdint>

namespace qfast {

enum class DType : uint64_t { float16, bfloat16, float32, float64 };

constexpr int64_t bytes_of(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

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

// Magnitudes and results are bit patterns of the working dtype: float32 in 32-bit lanes, or
// float64.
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
  T least_kept;  // the least whose neighbours are found by dropping bits. It is below `smallest`
                 // only in a format that flushes after rounding
  BySign<T> last_to_underflow;  // the largest that a deterministic mode takes down
  T underflow;                  // their lower neighbour: zero, unless the format has none

  // Stochastic modes.
  T unused_bits;  // the lane's width less N
  T drawn_bits;   // a mask of the top N bits

  // The ends of the range.
  BySign<T> cap;     // the furthest result that may be stored
  T missing_zero;    // -0 if the format has none, and otherwise +0
  T least_ordinary;  // a posit drops exponent bits below this, which stochastic modes must see
  T ordinary;  // magnitudes up to this take the fast path, which has none of the constants below
  BySign<T> escape;    // the first rounded magnitude that becomes `beyond`
  BySign<T> beyond;    // a result, with its sign, as are the next two
  BySign<T> zero;      // for a zero input
  BySign<T> infinite;  // for an infinite input
  T wrap_base;         // the exponent field at which the working dtype's step is the format's
  T wrap_mask;         // 2^width - 1
  T wrap_offset;       // minus the lowest integer
};

template <class T>
struct Rounding {
  Shape shape;
  Mode mode;
  uint64_t normalizes;  // the working dtype's subnormals need their true exponents
  uint64_t wraps;
  uint64_t flushes;  // no draw takes a magnitude below `least_kept` up
  Constants<T> constants;
};

// An input above the threshold takes the next bucket's result.
struct Bucket {
  uint32_t result;
  // Its sign bit is flipped, since an unsigned comparison leaves a carry to add.
  uint32_t threshold;
};

// csrc/cpu/buckets.h describes these, which only the CPU has.
struct Buckets {
  const Bucket* middle = nullptr;  // that of +0. Negative inputs have those before it
  uint32_t offset = 0, shift = 0, last = 0;
};

// Each array is padded, so that a lookup may load whole vectors from anywhere in use.
struct Table {
  int levels;     // of the search, which covers 2^levels entries. Negative if there is no table
  bool mirrored;  // a draw takes a negative input to the entry before, and not to the one after
  // Level l of the search starts at entry 2^l. An input above a threshold goes up.
  const char* thresholds;
  const char* results;  // each value, as the output holds it
  const char* exact;    // each value in float64, and the last again. To decode, each code's value
  Buckets buckets = {};
};

// Where a table's three arrays lie, among those that follow a plan.
struct TableLayout {
  int64_t levels, mirrored;
  int64_t offset, bytes;  // of the first array, and of each

  constexpr bool exists() const { return levels >= 0; }
  constexpr int64_t end() const { return offset + 3 * bytes; }
  constexpr Table in(const char* arrays) const {
    const char* first = arrays + offset;
    return {static_cast<int>(levels), mirrored != 0, first, first + bytes, first + 2 * bytes};
  }
};

enum class Rule : uint64_t {
  none,
  given,
  power_of_two,
  absmax,
  minmax,
  two_level,
  two_level_torchao
};

struct Scaling {
  Rule rule;
  uint64_t single;   // scaling rounds to float32, although the working dtype is float64
  uint64_t guarded;  // the element needs `guard_quotient`
  // Patterns of the working dtype.
  uint64_t largest;      // what a value is limited to
  uint64_t element_max;  // the element's largest value, or its range or half of that
  uint64_t reach;        // its largest value, times the scale of the tensor's largest block
  uint64_t least;        // the least scale
  // Powers of two.
  uint64_t carry;  // added to amax before its exponent is taken
  uint64_t emax;
  uint64_t lowest_field, highest_field;  // the range of the scale's exponent field
  uint64_t element_min;                  // a pattern, with its sign
  uint64_t code_parity;  // added to a scale's exponent field, it gives the last bit of its code

  // Whether an input is divided by its first factor, and not multiplied.
  constexpr bool divides() const {
    return rule == Rule::given || rule == Rule::absmax || rule == Rule::minmax;
  }
};

// A search for each block's scale.
struct Trials {
  int64_t length;  // how many multipliers there are, or 0
  // Errors are taken in the input's precision, even where scaling is exact.
  uint64_t single;                 // that is float32, although the working dtype is float64
  uint64_t largest, least_normal;  // its limits, as patterns of the working dtype
};

enum class Family : uint64_t { floating, fixed, posit, table };

struct Coding {
  Family family;
  int64_t bits;
  int64_t man_bits, es;
  int64_t quantum;  // the exponent of the finest step
  uint64_t is_signed, has_zero, has_subnormals, has_infinity;
  uint64_t top_code;
  uint64_t nan_code;       // all ones if there is none
  BySign<uint64_t> limit;  // the largest magnitudes, as patterns of the values' lanes
};

// csrc/core/units has each of these.
enum class UnitKind : uint64_t {
  none,
  aligned,
  interleaved,
  grouped,
  exact,
  pairwise,
  floored,
  fused
};

// A matrix unit, which adds a block of products at a time.
struct Unit {
  UnitKind kind;
  int64_t block, fraction_bits;
  uint64_t lowest_a, lowest_b, lowest_sum;  // the formats' smallest normal values
  uint64_t least_top;                       // 2 to the least exponent that terms are aligned to
  int64_t scale_block;                      // how many operands share a scale, or 0

  constexpr bool exists() const { return kind != UnitKind::none; }
};

// How the products of a matrix multiplication are summed. Values are float64 patterns.
struct Summing {
  uint64_t wide;     // a product may need two float64s
  uint64_t precise;  // a sum's rounding may depend on more than its first 52 bits and a sticky one
  uint64_t rounds_products, exact;
  int64_t run;      // the length of a chunk or of a promotion, or 0
  uint64_t period;  // of a format that wraps, or 0
  // Rounding to nearest even by adding a large number and taking it away, unless `least` is 0. That
  // number is `factor` times the sum's power of two, or `least` if more. It serves up to `highest`.
  struct {
    uint64_t least, factor, highest, sign;  // `sign` is the sign bit if the format has -0
  } shortcut;
  Unit unit;
  // A sum of finite terms can pass float64's own range. It then has one of these results.
  uint64_t leaves_float64;
  BySign<uint64_t> overflowed;
  // In a unit, `product` rounds the addition that follows each two interleaved blocks.
  Rounding<uint64_t> sum, product, total;
  TableLayout sum_table, product_table;  // for listed formats. The total shares the sum's
};

enum class Operation : uint64_t { add, sub, mul, div, fma, sqrt, exp, log, tanh };

// One arithmetic operation, whose rounding is a plan's. Values are float64 patterns.
struct Arithmetic {
  Operation operation;
  // Whether a result that is rounded to odd in that dtype then rounds as the exact one does.
  uint64_t odd_float32_serves, odd_float64_serves;
  uint64_t infinity_is_nan;  // as an operand
  uint64_t rounds_down;
  // Where the range has no end. From `far` on, both ends of an enclosure could wrap to one value.
  uint64_t far;
  int64_t limit, period;    // a result from 2^limit on is refused, and it wraps around at 2^period
  BySign<uint64_t> beyond;  // what stands for a result of 2^1024 or more
};

}  // namespace qfast
