#include "cuda/tiles.h"

#include "cuda/launch.h"

namespace qfast::gpu {
namespace {

// A thread group reads a tile twice unless each thread has one pack, so a tile must stay in the
// cache. This is a 128 x 128 tile.
constexpr int64_t most_packs = 2048;

int bits_for(int64_t count) {
  int bits = 0;
  while (int64_t{1} << bits < count) ++bits;
  return bits;
}

Tiles with_extents(const Layout& layout, int64_t width, int rows, int64_t height, int group_bits) {
  if (layout.ndim() > Tiles::max_dims) {
    throw std::invalid_argument(
        "a CUDA tensor may have 25 dimensions that cannot be merged, at most");
  }
  Tiles tiles{1, layout.ndim(), rows, group_bits, layout[0].block == 1 && width > 1, true, {}};
  for (int d = 0; d < layout.ndim(); ++d) {
    const Dim& dim = layout[d];
    const int64_t period = d == 0 && tiles.across ? pack_size : dim.block;
    const int64_t extent = d == 0 ? width : d == rows ? height : 1;
    const int64_t parts = ceil_div(period, extent);
    const int64_t along = dim.size / period * parts + ceil_div(dim.size % period, extent);
    tiles.axes[d] = {dim.size, period, extent, parts, along, dim.stride};
    tiles.count *= along;
    tiles.hold_blocks &= parts == 1;
  }
  return tiles;
}

}  // namespace

Tiles Tiles::of_packs(const Layout& layout) { return with_extents(layout, pack_size, 0, 1, 0); }

Tiles Tiles::of_blocks(const Layout& layout) {
  const bool across = layout[0].block == 1;
  int rows = 0;
  for (int d = 1; d < layout.ndim(); ++d) {
    if (layout[d].block > (rows ? layout[rows].block : 1)) rows = d;
  }
  // Across blocks, a row is one short piece of memory. Small thread groups put their pieces side by
  // side.
  const int64_t limit = across ? most_packs / pack_size : most_packs;
  const int64_t in_row = std::min(ceil_div(layout[0].block, pack_size), limit);
  const int64_t height = rows ? std::min(layout[rows].block, limit / in_row) : 1;
  const int64_t packs = in_row * height;
  const int64_t group = across            ? std::min<int64_t>(packs, 8)
                        : packs < threads ? std::min<int64_t>(packs, warp)
                                          : threads;
  return with_extents(layout, in_row * pack_size, rows, height, bits_for(group));
}

Tiles Tiles::of_single_blocks(const Layout& layout) {
  Tiles tiles = of_blocks(layout);
  if (tiles.across) return with_extents(layout, 1, tiles.rows, tiles.axes[tiles.rows].extent, 0);
  // Every thread works out each trial's scale, which costs more than a pack does.
  if (1 << tiles.group_bits <= warp) tiles.group_bits = std::max(tiles.group_bits - 2, 0);
  return tiles;
}

}  // namespace qfast::gpu
