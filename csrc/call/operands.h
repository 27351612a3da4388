// The memory of one call.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace qfast {

struct Noise {
  // Given: integers that hold R in their low bits.
  const char* data = nullptr;
  int bytes = 0;
  bool is_signed = false;
  // Seeded, when there is no data.
  uint64_t key = 0;
  uint64_t offset = 0;

  // The same noise, for a walk that starts at this offset.
  Noise from(int64_t at) const {
    return {data ? data + at : nullptr, bytes, is_signed, key, offset + at};
  }
};

// Arrays of the working dtype's dtype, which the layout's `scale` offsets index. Each may be
// absent.
struct Scales {
  const char* before = nullptr;
  const char* after = nullptr;
  const char* zero_point = nullptr;
};

struct Operands {
  const char* src;
  char* dst;
  Noise noise;
  Scales scales;
  // For a scaled format: the number of blocks, and optionally where their scales go. That has room
  // for every amax, then every scale, then the tensor scale, then any zero points, each as a
  // float64. Under a rule that has a tensor scale, `scales.before` is a given one, or null.
  int64_t blocks = 0;
  char* block_scales = nullptr;
  bool fresh = false;  // dst was just allocated
};

// For a call that has elements.
inline void check_memory(const Operands& operands) {
  if (!operands.src || !operands.dst || (operands.noise.bytes > 0 && !operands.noise.data)) {
    throw std::invalid_argument("a tensor has elements but no memory: its storage was freed");
  }
}

}  // namespace qfast
