// A thread's place in its thread group and its tile, and reductions over a thread group.
#pragma once

#include "cuda/packs.cuh"
#include "cuda/tiles.h"

namespace qfast::gpu {

// Where a pack starts, and how many elements it has.
struct Place {
  Offsets at;
  int count;
};

// This thread's tile. Past the last tile it is empty, and its threads still join each reduction.
class Tile {
 public:
  QFAST_DEVICE explicit Tile(const Tiles& tiles)
      : group(1 << tiles.group_bits),
        lane(static_cast<int>(threadIdx.x) & (group - 1)),
        tiles_(tiles) {
    uint64_t rest = thread_index() >> tiles.group_bits;
    if (rest >= static_cast<uint64_t>(tiles.count)) return;
    int height = 1;
    for (int d = 0; d < tiles.ndim; ++d) {
      const Axis& axis = tiles.axes[d];
      // Division is slow, and most calls need none.
      const uint64_t outer = d + 1 < tiles.ndim ? rest / axis.tiles : 0;
      const uint64_t index = rest - outer * axis.tiles;
      const int64_t block = axis.parts == 1            ? index
                            : axis.period == axis.size ? 0
                                                       : index / axis.parts;
      const int64_t inside = (index - block * axis.parts) * axis.extent;
      const int64_t start = block * axis.period + inside;
      const int64_t length = least(axis.extent, least(axis.period - inside, axis.size - start));
      at_.add(axis.stride, start);
      at_.scale += (d == 0 && tiles.across ? start : block) * axis.stride.scale;
      if (d == 0) width = static_cast<int>(length);
      if (d > 0 && d == tiles.rows) height = static_cast<int>(length);
      rest = outer;
    }
    in_row_ = (width + pack_size - 1) / pack_size;
    packs = in_row_ * height;
  }

  // The index of its first scale.
  QFAST_DEVICE int64_t scale() const { return at_.scale; }

  QFAST_DEVICE Place place(int pack) const {
    Offsets at = at_;
    if (tiles_.rows > 0) {
      const int row = static_cast<int>(static_cast<unsigned>(pack) / in_row_);
      at.add(tiles_.axes[tiles_.rows].stride, row);
      pack -= row * in_row_;
    }
    at.add(tiles_.axes[0].stride, pack * pack_size);
    return {at, least(width - pack * pack_size, int{pack_size})};
  }

  const int group, lane;
  int width = 0, packs = 0;

 private:
  template <class T>
  static QFAST_DEVICE T least(T a, T b) {
    return a < b ? a : b;
  }

  const Tiles& tiles_;
  Offsets at_{};
  int in_row_ = 1;
};

// How many blocks a tile has.
template <bool across>
constexpr int blocks_in_tile = across ? pack_size : 1;

template <class V, int blocks, int n>
QFAST_DEVICE void raise_to(Pack<V, blocks>& amax, const Pack<V, n>& x, bool finite_only) {
  QFAST_UNROLL
  for (int j = 0; j < n; ++j) {
    const V a = x.at[j] & (Working<V>::sign - 1);
    amax.at[j % blocks] =
        max(amax.at[j % blocks], finite_only && a >= Working<V>::infinity ? V{} : a);
  }
}

// Every thread of the block must call this, with a barrier before any second call. Each gets its
// thread group's values, combined.
template <class V, int blocks, class Combine>
QFAST_DEVICE void share(Pack<V, blocks>& x, int group, Combine combine) {
  for (int distance = 1; distance < group && distance < warp; distance *= 2) {
    x = each(x, [&](V a, int) { return combine(a, __shfl_xor_sync(~0u, a, distance)); });
  }
  if constexpr (blocks == 1) {
    if (group <= warp) return;
    __shared__ V of_warp[threads / warp];
    if (threadIdx.x % warp == 0) of_warp[threadIdx.x / warp] = x.at[0];
    __syncthreads();
    x.at[0] = of_warp[0];
    QFAST_UNROLL
    for (int w = 1; w < threads / warp; ++w) x.at[0] = combine(x.at[0], of_warp[w]);
  }
}

template <class V, int blocks>
QFAST_DEVICE void share_maxima(Pack<V, blocks>& amax, int group) {
  share(amax, group, [](V a, V b) { return max(a, b); });
}

// The types that atomic functions take.
template <class V>
using Atomic = std::conditional_t<sizeof(V) == 8, unsigned long long, unsigned>;

template <class V>
QFAST_DEVICE Pack<V, pack_size> read_values(DType dtype, const Span<const char>& span) {
  return with_constant<DType::float16, working_dtype<V>>(dtype, [&](auto d) {
    using T = Bits<decltype(d)::value>;
    return each(read<T, pack_size>(span),
                [](T bits, int) { return to_working<V, decltype(d)::value>(bits); });
  });
}

}  // namespace qfast::gpu
