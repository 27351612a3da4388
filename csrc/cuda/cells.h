// Shares a layout out among teams of threads.
//
// A cell is a box of rows, and a row is a run of packs along dimension 0. It never straddles two
// blocks. Where blocks are one element wide, a cell is one pack wide, and lies `across` as many
// blocks as the pack has elements.
#pragma once

#include "call/layout.h"

namespace qfast::gpu {

constexpr int pack_size = 8;

struct Axis {
  int64_t size;
  int64_t period;  // a block's length, or a pack's if the cells lie across blocks
  int64_t extent;  // a cell's length
  int64_t parts;   // cells in a period
  int64_t cells;
  Offsets stride;
};

struct Cells {
  static constexpr int max_dims = 25;  // as in torch's own kernels

  // Each is one pack, for one thread.
  static Cells of_packs(const Layout& layout);
  // Each is as much of a block as a team should take.
  static Cells of_blocks(const Layout& layout);

  int64_t count;
  int ndim;
  int rows;       // the dimension along which a cell's rows lie, or 0 if it has one row
  int team_bits;  // a team is 2^team_bits threads: up to a warp, or a whole thread block
  bool across;
  bool hold_blocks;  // no block is shared between cells
  Axis axes[max_dims];
};

}  // namespace qfast::gpu
