// The processor's own vdpbf16ps, against which its model is checked.
#pragma once

#include <cstdint>

namespace qfast {

bool has_vdpbf16ps();

// Adds the products of pair i of `a` and of `b`, which are bfloat16, to float32 `sums[i]`. It
// throws if the processor lacks the instruction.
void vdpbf16ps(const uint32_t* a, const uint32_t* b, uint32_t* sums, int64_t count);

}  // namespace qfast
