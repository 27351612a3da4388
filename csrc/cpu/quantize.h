// Rounds strided tensors with one build's kernels.
#pragma once

#include "cpu/kernels.h"
#include "cpu/layout.h"
#include "cpu/noise.h"

namespace qfast {

// qfast/_plan.py writes this, in the same order.
struct Plan {
  DType input, output;
  DType work;       // what the rounding runs on. It holds every input value
  uint64_t stores;  // the output may not hold a result, so `storing` rounds it again
  uint64_t random_bits;
  Rounding<uint64_t> rounding, storing;
};

struct Job {
  const Kernels& kernels;
  const Plan& plan;
  const Layout& layout;
  const char* src;
  char* dst;
  Noise noise;
  bool fresh;  // dst was just allocated
};

void quantize(const Job& job);

}  // namespace qfast
