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
};

}  // namespace qfast
