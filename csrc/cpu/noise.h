// Each element's random word, from a seed or from the caller, a chunk at a time.
#pragma once

#include <cstdint>

#include "call/operands.h"
#include "cpu/cursor.h"
#include "cpu/kernels.h"

namespace qfast {

// Elements handled at a time. The buffers of a chunk stay in the first-level cache.
constexpr int64_t chunk = 1536;

// The word of each listed element of a seed's stream.
void words_at(const Kernels& kernels, uint64_t key, const uint64_t* indices, int64_t count,
              uint32_t* words);

class NoiseReader {
 public:
  NoiseReader(const Kernels& kernels, const Noise& noise, const Layout& layout, int random_bits);

  // The words of up to a chunk of elements from `cursor` on, readable up to a whole granule.
  const uint32_t* read(Cursor cursor, int64_t count);

 private:
  const Kernels& kernels_;
  const Noise& noise_;
  const int64_t stride_;
  const int unused_bits_;
  const bool row_major_;
  alignas(64) uint32_t words_[chunk + 4 * philox_batch + granule];
};

}  // namespace qfast
