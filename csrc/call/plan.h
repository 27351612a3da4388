// Everything about a call that does not depend on the tensors.
#pragma once

#include <cstddef>
#include <vector>

#include "core/constants.h"

namespace qfast {

// qfast/_plan/plan.py writes this, in the same order. Its arrays follow it: a word of 64 bits
// for each multiplier of a search, and then those of its tables.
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
  Rounding<uint64_t> nearest;   // the element's, for a zero point or a trial
  Scaling scaling;
  Trials trials;
  Coding coding;
  TableLayout element_table, scale_table, nearest_table;  // for listed formats

  constexpr int64_t array_bytes() const { return nearest_table.end(); }
};

// A plan with its tables.
class Program : public Plan {
 public:
  Program(const char* data, size_t size);
  Program(const Program&) = delete;

  bool has_table() const { return element_table.exists(); }
  bool has_tensor_scale() const {
    return scaling.rule == Rule::two_level || scaling.rule == Rule::two_level_torchao;
  }
  int64_t input_bytes() const { return input_code_bytes ? input_code_bytes : bytes_of(input); }
  int64_t output_bytes() const { return output_code_bytes ? output_code_bytes : bytes_of(output); }

  std::vector<char> arrays;
  Table table;  // the element's
  std::vector<Bucket> buckets;
};

}  // namespace qfast
