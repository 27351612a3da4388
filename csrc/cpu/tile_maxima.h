// The largest magnitude of each block of a tile. 16-bit dtypes are compared as they lie, two to a
// lane, and only the results are widened.
#pragma once

#include "cpu/maxima.h"

namespace qfast::QFAST_ISA {

template <DType dtype, Side side = Side::both>
struct TileMaxima {
  using Magnitudes = std::conditional_t<dtype == DType::float32, Lanes<V32>::Signed, V16>;
  static constexpr int lanes = Lanes<V32>::count, per_vector = sizeof(V32) / bytes<dtype>;

  static QFAST_INLINE Magnitudes read(const char* src) {
    constexpr uint32_t signs = dtype == DType::float32 ? 0x80000000 : 0x80008000;
    const V32 x = load<V32>(src);
    if constexpr (side == Side::both) return Magnitudes(x & ~signs);
    return max_of(Magnitudes(side == Side::below ? x ^ signs : x), Magnitudes{});
  }

  // Of `count` vectors, `step` bytes apart.
  static QFAST_INLINE Magnitudes read(const char* src, int64_t count, int64_t step) {
    Magnitudes largest = read(src);
    for (int64_t i = 1; i < count; ++i) largest = max_of(largest, read(src + i * step));
    return largest;
  }

  // The larger magnitude of each lane, as a float32.
  static QFAST_INLINE V32 widen(Magnitudes pairs) {
    if constexpr (dtype == DType::float32) {
      return V32(pairs);
    } else {
      const V32 high = V32(max_of(pairs, V16(V32(pairs) << 16))) & 0xFFFF0000;
      if constexpr (dtype == DType::bfloat16) return high;
      const auto halves = pack_bfloat16(high);
      return load_float16(&halves);
    }
  }

  // A piece is a block, or a vector of two blocks. `pieces` of them give a vector of maxima.
  template <int pieces, class Count>
  static QFAST_INLINE void of_pieces(const Tile tile, Count vectors, char* amax) {
    const int64_t step = vectors * sizeof(V32);
    const char* src = tile.src;
    const auto piece = [&](int i) QFAST_INLINE_LAMBDA {
      return read(src + i * step, vectors, sizeof(V32));
    };
    int64_t left = tile.count * bytes<dtype> / step;
    for (; left >= pieces; left -= pieces, src += pieces * step, amax += sizeof(V32)) {
      store(amax, widen(fold<pieces>(0, piece)));
    }
    if (left == 0) return;
    Magnitudes last[pieces] = {};
    for (int i = 0; i < left; ++i) last[i] = piece(i);
    store(amax, widen(fold<pieces>(0, [&](int i) QFAST_INLINE_LAMBDA { return last[i]; })));
  }

  template <int length>
  static QFAST_INLINE void of_blocks(const Tile& tile, char* amax) {
    constexpr bool halves = length < per_vector;
    of_pieces<halves ? lanes / 2 : lanes>(
        tile, std::integral_constant<int, halves ? 1 : length / per_vector>{}, amax);
  }

  static void of_columns(const Tile tile, char* amax) {
    // Rows far apart compete for a few sets of the cache, so they are read a few at a time.
    constexpr int64_t together = 4;
    for (int64_t row = 0; row < tile.rows; row += together) {
      const int64_t rows = tile.rows - row < together ? tile.rows - row : together;
      for (int64_t i = 0; i < tile.count; i += per_vector) {
        const char* src = tile.src + row * tile.src_step + i * bytes<dtype>;
        const Magnitudes found =
            rows == together ? read(src, together, tile.src_step) : read(src, rows, tile.src_step);
        char* kept = amax + 4 * i;
        store(kept, row == 0 ? found : max_of(found, load<Magnitudes>(kept)));
      }
    }
    if constexpr (dtype != DType::float32) {
      for (int64_t i = 0; i < tile.count; i += per_vector) {
        const V32 low = load_working<dtype>(amax + 4 * i);
        const V32 high = load_working<dtype>(amax + 4 * i + 2 * lanes);
        store(amax + 4 * i, low);
        store(amax + 4 * (i + lanes), high);
      }
    }
  }

  static void find(const Tile& tile, char* amax) {
    if (tile.shift == 0) return of_columns(tile, amax);
    // The lengths of NVFP4 and MX are spelled out, so that their loops unroll.
    if (tile.shift == 4) return of_blocks<16>(tile, amax);
    if (tile.shift == 5) return of_blocks<32>(tile, amax);
    of_pieces<lanes>(tile, (int64_t{1} << tile.shift) / per_vector, amax);
  }

  static uint32_t of_row(const char* row, int64_t count) {
    Magnitudes largest{};
    // Backward: what was written last may still be in the cache, and rounding starts at the front.
    for (int64_t i = count - tile_granule; i >= 0; i -= tile_granule) {
      const char* src = row + i * bytes<dtype>;
      prefetch<tile_granule * bytes<dtype>>(reinterpret_cast<uintptr_t>(src) - prefetch_distance);
      largest = max_of(largest, read(src, tile_granule / per_vector, sizeof(V32)));
    }
    const V32 each = widen(largest);
    uint32_t result = 0;
    for (int lane = 0; lane < lanes; ++lane) result = max(result, each[lane]);
    return result;
  }
};

}  // namespace qfast::QFAST_ISA
