// The memory of a matrix product. Every array is dense and row-major, and values are float64.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "core/constants.h"

namespace qfast {

// qfast/_plan/summing.py writes a `Summing`. For the CPU, the arrays of its tables follow.
inline Summing read_summing(const char* data, size_t size, bool with_tables) {
  Summing summing{};
  if (size >= sizeof summing) std::memcpy(&summing, data, sizeof summing);
  if (size != sizeof summing + (with_tables ? summing.product_table.end() : 0)) {
    throw std::runtime_error("qfast's compiled module is out of date: install qfast again");
  }
  return summing;
}

struct Matrices {
  const uint64_t *a, *b;  // `b` may be read for a vector past its end
  const int64_t* which;  // for each matrix of the result, the indices of its matrices of a and of b
  uint64_t* totals;      // c, and then the result
  // Null unless the unit has block scales. They lie as a and b do, with one for each block.
  const uint64_t *a_scales, *b_scales;
  int64_t batch, rows, length, columns;
  uint64_t key;
  const char* tables;  // the arrays of the summing's tables

  constexpr int64_t count() const { return batch * rows * columns; }

  // Where the operands of one element of the result start.
  struct Start {
    const uint64_t *a, *b;
    int64_t column;
  };
  constexpr Start start(int64_t element) const {
    const int64_t line = element / columns, matrix = line / rows, column = element % columns;
    return {a + (which[2 * matrix] * rows + line % rows) * length,
            b + which[2 * matrix + 1] * length * columns + column, column};
  }

  // The same for its scales, if `block` is not 0.
  struct Scales {
    const uint64_t *a, *b;
    int64_t length;
  };
  constexpr Scales scales(int64_t element, int64_t block) const {
    if (block == 0) return {nullptr, nullptr, 0};
    Matrices of_scales = *this;
    of_scales.a = a_scales, of_scales.b = b_scales, of_scales.length = (length + block - 1) / block;
    const Start first = of_scales.start(element);
    return {first.a, first.b, of_scales.length};
  }
};

}  // namespace qfast
