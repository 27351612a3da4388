// Everything about a call that does not depend on the tensors.
#pragma once

#include <cstddef>
#include <vector>

#include "core/constants.h"

namespace qfast {

// qfast/_plan/plan.py writes this, in the same order. A table's three arrays follow it.
struct Plan {
  DType input, output;
  DType staged;  // what the rounding runs on. It holds every input value
  // Not zero if the input, or the output, is codes of this many bytes. Its dtype is then float64,
  // but for some outputs on the CPU, which are float32.
  int64_t input_code_bytes, output_code_bytes;
  uint64_t stores;  // the output may not hold a result, so `storing` rounds it again
  uint64_t random_bits;
  Rounding<uint64_t> rounding, storing;
  Rounding<uint64_t> shifted;   // the overflow rule, once a zero point is added
  Rounding<uint64_t> to_scale;  // to a block's scale format
  Scaling scaling;
  Coding coding;
  int64_t table_levels;  // negative if the element is not a table
  int64_t table_bytes;   // of each array
};

// A plan with its table.
class Program : public Plan {
 public:
  Program(const char* data, size_t size);
  Program(const Program&) = delete;

  bool has_table() const { return table_levels >= 0; }
  int64_t input_bytes() const { return input_code_bytes ? input_code_bytes : bytes_of(input); }
  int64_t output_bytes() const { return output_code_bytes ? output_code_bytes : bytes_of(output); }

  // The table, for a copy of its arrays that starts at `first`.
  Table table_at(const char* first) const {
    return {static_cast<int>(table_levels), first, first + table_bytes, first + 2 * table_bytes};
  }

  Table table;

 private:
  std::vector<char> arrays_;
};

}  // namespace qfast
