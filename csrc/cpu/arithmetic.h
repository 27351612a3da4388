// One arithmetic operation, on every thread.
#pragma once

#include "call/computation.h"
#include "call/plan.h"
#include "cpu/kernels.h"

namespace qfast {

// `wide` rounds a float64 to the output. `narrow` does so for a float32, or is null where that
// cannot stand for the exact result. Returns false if a result was refused.
bool compute(const Kernels& kernels, const Computation& computation, const Program& wide,
             const Program* narrow);

}  // namespace qfast
