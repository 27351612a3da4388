// `pack` in one pass, for dense runs of ordinary blocks whose scales have codes of one byte.
#pragma once

#include "cpu/kernels.h"

namespace qfast {

struct Packing {
  int64_t count, length;  // of all the elements, and of a block
  const char* src;
  const uint8_t* scale_codes;  // the scale format's code for each bfloat16 that has no sign bit
  uint8_t *data, *scales;
  char* tensor_scale;  // room for a float32, if the rule has one
};

// Returns false if the general loops are needed, and may then have written anything.
bool pack_blocks(const Kernels& kernels, const Program& plan, const Packing& packing);

}  // namespace qfast
