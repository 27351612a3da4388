// The memory of one arithmetic operation.
#pragma once

#include "call/layout.h"
#include "call/operands.h"
#include "core/constants.h"

namespace qfast {

// Every operand's layout meets the elements in the same order, which is that of the dense output.
struct Input {
  const char* data;
  DType dtype;
  Layout layout;
};

struct Computation {
  Arithmetic how;
  std::vector<Input> inputs;
  char* dst;  // just allocated
  Noise noise;

  const Layout& layout() const { return inputs[0].layout; }
};

}  // namespace qfast
