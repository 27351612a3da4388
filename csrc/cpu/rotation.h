// Multiplies blocks of float32 by a Hadamard matrix, with the bits of a plain matrix product.
#pragma once

#include <cstdint>

namespace qfast {

// `matrix` is Sylvester's of `size` rows, each times any factor. Each result is one chain of fused
// multiply-adds from zero, in the order of the rows. `dst` is `src`, or apart from it. Returns
// false, having written nothing, if this processor or size has no loop.
bool rotate(const float* src, float* dst, int64_t blocks, const float* matrix, int size);

}  // namespace qfast
