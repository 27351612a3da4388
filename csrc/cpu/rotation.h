// Multiplies blocks of float32 by a Hadamard matrix, with the bits of a plain matrix product.
#pragma once

#include <cstdint>

namespace qfast {

// Rotates the middle dimension of a dense [blocks, size, step]. `dst` must not overlap `src`.
// `matrix` is Sylvester's, with each row times any factor. Each result is one chain of fused
// multiply-adds from zero, in the order of the rows. Returns false, having written nothing, if this
// processor, size or step has no loop.
bool rotate(const float* src, float* dst, int64_t blocks, int size, int64_t step,
            const float* matrix);

}  // namespace qfast
