// A matrix product as a tensor core sums it, with the steps of `AlignedUnit`.
//
// A thread block takes a square tile of the result, and stages each block's operands in shared
// memory with their exponents. A product's exponent is then one integer addition.
#include "core/units/terms.h"
#include "cuda/kernels.h"
#include "cuda/rounding.cuh"

namespace qfast::gpu {
namespace {

constexpr int side = 32;        // of a tile
constexpr int own = 2;          // a thread has this many of its rows, and of its columns
constexpr int most_terms = 32;  // in a block
constexpr int together = 4;     // terms in one turn of a loop. A short block is padded with zeros

static_assert(side / own * (side / own) == threads);

constexpr int bias = Binary64::bias;

struct CoreProduct {
  Summing summing;
  Matrices matrices;
  uint32_t tiles_down, tiles_across;
};

QFAST_DEVICE int field_of(uint64_t x) {
  return static_cast<int>(power_of(x) >> Binary64::man_bits);
}

QFAST_DEVICE double power_at(int field) {
  return as_real(static_cast<uint64_t>(field) << Binary64::man_bits);
}

// A subnormal of the format has the exponent of its smallest normal value. No operand is a
// subnormal float64, so a field of zero is a zero.
QFAST_DEVICE int exponent_of(uint64_t x, uint64_t lowest, int of_zero) {
  const int field = field_of(x), least = field_of(lowest);
  return field == 0 ? of_zero : (field > least ? field : least) - bias;
}

// For each term of a block, one operand of every row, or of every column.
struct Staged {
  template <class T>
  struct alignas(own * sizeof(T)) Own {
    T at[own];
  };
  // The spare entry spreads a row's terms over the banks of shared memory.
  Own<double> values[most_terms][side / own + 1];
  Own<int> exponents[most_terms][side / own + 1];

  QFAST_DEVICE void put(int term, int line, uint64_t x, uint64_t lowest) {
    values[term][line / own].at[line % own] = as_real(x);
    // Even times infinity, a zero is below every other term.
    exponents[term][line / own].at[line % own] = exponent_of(x, lowest, -4 * far);
  }
};

using Sums = Pack<uint64_t, own * own>;

// The exact sum of the aligned terms.
QFAST_DEVICE Sums add_block(const Unit& k, const Sums& start, const Staged& a, const Staged& b,
                            int row, int column, int terms) {
  const int least = field_of(k.least_top) - bias;
  const uint64_t lowest = max<uint64_t>(k.lowest_sum, k.least_top);
  auto top = each(start, [&](uint64_t sum, int) { return exponent_of(sum, lowest, least); });
  QFAST_ROLLED
  for (int first = 0; first < terms; first += together) {
    QFAST_UNROLL
    for (int t = 0; t < together; ++t) {
      const auto of_a = a.exponents[first + t][row], of_b = b.exponents[first + t][column];
      top = each(top, [&](int most, int i) {
        const int exponent = of_a.at[i / own] + of_b.at[i % own];
        return exponent > most ? exponent : most;
      });
    }
  }
  // From here a sum counts the last bit that alignment keeps.
  const auto last = each(top, [&](int most, int) {
    return (most < far ? most : far) - static_cast<int>(k.fraction_bits);
  });
  const auto scale = each(last, [](int exponent, int) { return power_at(bias - exponent); });
  auto sum =
      each(start, [&](uint64_t x, int i) { return 0.0 + ::trunc(as_real(x) * scale.at[i]); });
  QFAST_ROLLED
  for (int first = 0; first < terms; first += together) {
    QFAST_UNROLL
    for (int t = 0; t < together; ++t) {
      const auto of_a = a.values[first + t][row], of_b = b.values[first + t][column];
      sum = each(sum, [&](double x, int i) {
        return x + ::trunc(of_a.at[i / own] * of_b.at[i % own] * scale.at[i]);
      });
    }
  }
  return each(sum,
              [&](double x, int i) { return bit_cast<uint64_t>(x * power_at(bias + last.at[i])); });
}

__global__ __launch_bounds__(threads,
                             2) void tensor_core_kernel(const CoreProduct __grid_constant__ job) {
  __shared__ Staged of_a, of_b;
  const Summing& k = job.summing;
  const Matrices& m = job.matrices;
  const uint32_t strip = blockIdx.x / job.tiles_across;
  const int64_t matrix = strip / job.tiles_down;
  const int64_t top = int64_t{strip % job.tiles_down} * side;
  const int64_t left = int64_t{blockIdx.x % job.tiles_across} * side;
  const int height = static_cast<int>(min<uint64_t>(m.rows - top, side));
  const int width = static_cast<int>(min<uint64_t>(m.columns - left, side));
  const uint64_t* a = m.a + (m.which[2 * matrix] * m.rows + top) * m.length;
  const uint64_t* b = m.b + m.which[2 * matrix + 1] * m.length * m.columns + left;

  const int thread = static_cast<int>(threadIdx.x);
  const int row = thread / (side / own), column = thread % (side / own);
  const auto exists = [&](int i) {
    return row * own + i / own < height && column * own + i % own < width;
  };
  const auto element = [&](int i) {
    return (matrix * m.rows + top + row * own + i / own) * m.columns + left + column * own +
           i % own;
  };
  Sums total = each(Sums{}, [&](uint64_t, int i) { return exists(i) ? m.totals[element(i)] : 0; });

  const int64_t run = k.run ? k.run : m.length;
  for (int64_t begin = 0; begin < m.length; begin += run) {
    const int64_t end = m.length - begin < run ? m.length : begin + run;
    Sums sum = k.run ? Sums{} : total;
    for (int64_t first = begin; first < end; first += k.unit.block) {
      const int terms = static_cast<int>(end - first < k.unit.block ? end - first : k.unit.block);
      __syncthreads();
      // Neighbouring threads read neighbouring values: along a's rows, and across b's columns.
      constexpr int sweep = threads / side;
      QFAST_ROLLED
      for (int done = 0; done < terms; done += sweep) {
        const int term_a = done + thread % sweep, line_a = thread / sweep;
        const int term_b = done + thread / side, line_b = thread % side;
        const bool in_a = term_a < terms && line_a < height,
                   in_b = term_b < terms && line_b < width;
        const uint64_t x = in_a ? a[line_a * m.length + first + term_a] : 0;
        const uint64_t y = in_b ? b[(first + term_b) * m.columns + line_b] : 0;
        of_a.put(term_a, line_a, x, k.unit.lowest_a);
        of_b.put(term_b, line_b, y, k.unit.lowest_b);
      }
      __syncthreads();
      if (!exists(0)) continue;
      sum = add_block(k.unit, sum, of_a, of_b, row, column, terms);
      round_pack<Mode::nearest_even, Mode::to_odd>(sum, {}, k.sum);
    }
    if (k.run) {
      sum = each(sum, [&](uint64_t x, int i) { return to_odd(two_sum(total.at[i], x)); });
      round_pack<Mode::nearest_even, Mode::nearest_even>(sum, {}, k.total);
    }
    total = sum;
  }
  QFAST_UNROLL
  for (int i = 0; i < own * own; ++i) {
    if (exists(i)) m.totals[element(i)] = total.at[i];
  }
}

}  // namespace

bool suits_tensor_core_tiles(const Summing& summing, const Matrices& matrices) {
  // With fewer rows or columns, so much of a tile is empty that a thread for each element is
  // faster.
  const bool fills = matrices.rows >= side / 4 && matrices.columns >= side / 4;
  const Unit& unit = summing.unit;
  return unit.kind == UnitKind::aligned && unit.scale_block == 0 && unit.block <= most_terms &&
         fills;
}

void multiply_in_tiles(const Summing& summing, const Matrices& matrices, cudaStream_t stream) {
  const int64_t down = ceil_div(matrices.rows, side), across = ceil_div(matrices.columns, side);
  launch(tensor_core_kernel, matrices.batch * down * across * threads,
         CoreProduct{summing, matrices, static_cast<uint32_t>(down), static_cast<uint32_t>(across)},
         stream);
}

}  // namespace qfast::gpu
