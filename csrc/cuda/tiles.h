// Shares a layout out among thread groups.
//
// A tile is a box of rows, and a row is a run of packs along dimension 0. It never straddles two
// blocks. Where blocks are one element wide, a tile is one pack wide, and lies `across` as many
// blocks as the pack has elements.
#pragma once

#include "call/layout.h"

namespace qfast::gpu {

constexpr int pack_size = 8;

struct Axis {
  int64_t size;
  int64_t period;  // a block's length, or a pack's if the tiles lie across blocks
  int64_t extent;  // a tile's length
  int64_t parts;   // tiles in a period
  int64_t tiles;
  Offsets stride;
};

struct Tiles {
  static constexpr int max_dims = 25;  // as in torch's own kernels

  // Each is one pack, for one thread.
  static Tiles of_packs(const Layout& layout);
  // Each is as much of a block as a thread group should take.
  static Tiles of_blocks(const Layout& layout);
  // The same, but never across blocks. Where they are one element wide, so is a tile, and it is for
  // one thread.
  static Tiles of_single_blocks(const Layout& layout);

  int64_t count;
  int ndim;
  int rows;        // the dimension along which a tile's rows lie, or 0 if it has one row
  int group_bits;  // a thread group is 2^thread group_bits threads: up to a warp, or a whole thread
                   // block
  bool across;
  bool hold_blocks;  // no block is shared between tiles
  Axis axes[max_dims];
};

}  // namespace qfast::gpu
