// An input whose memory runs along another dimension than the output's.
#pragma once

#include "call/layout.h"

namespace qfast {

// That dimension, or 0 if walking in the output's order would waste little of each cache line.
int transposed_dim(const Layout& layout, int64_t bytes);

// Copies in square tiles, which use whole cache lines on both sides. Returns the layout of the
// output as its own input.
Layout copy_transposed(const Layout& layout, int dim, int64_t bytes, const char* src, char* dst);

}  // namespace qfast
