// Each element's random word, from a seed or from the caller, a chunk at a time.
#pragma once

#include <cstdint>
#include <memory>

#include "call/operands.h"
#include "cpu/cursor.h"
#include "cpu/kernels.h"

namespace qfast {

// Elements handled at a time. The buffers of a chunk stay in the first-level cache.
constexpr int64_t chunk = 1536;

// The word of each listed element of a seed's stream.
void words_at(const Kernels& kernels, uint64_t key, const uint64_t* indices, int64_t count,
              uint32_t* words);

// Seeded words for a walk that is not in row-major order, as of a channels_last tensor. A counter's
// four words then go to elements that are far apart in the walk. So they are made for several rows
// at once, where a row is what lies inside the dimension along which the stream runs.
class NoiseRows {
 public:
  NoiseRows(const Kernels& kernels, const Noise& noise, const Layout& layout);

  // Whether the layout has such a dimension, with rows that are short enough to keep.
  bool usable() const { return rows_ > 0; }

  void read(int64_t position, int64_t count, uint32_t* words);

 private:
  void fill(int64_t position);

  const Kernels& kernels_;
  const Noise& noise_;
  const Layout& layout_;
  int64_t row_ = 1, rows_ = 0;  // elements in a row, and the most rows that are kept
  int64_t size_ = 0;            // of that dimension
  bool aligned_ = true;         // all elements of a row take the same word of their counters
  int64_t begin_ = 0, end_ = 0;
  std::unique_ptr<uint32_t[]> kept_;
};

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
  NoiseRows rows_;
  alignas(64) uint32_t words_[chunk + 4 * philox_batch + granule];
};

}  // namespace qfast
