// The loops for block formats as models use them: whole blocks in dense rows, rounded to a grid.
// They read and write the tensor's own dtype. Whether an element may need the slow path, a guard or
// a clamp is asked once for each block, and such blocks are left to the general loops.
#pragma once

#include <cstdint>

#include "call/plan.h"

namespace qfast {

// A row is a multiple of this many elements, which is two vectors in the widest build.
constexpr int64_t tile_granule = 32;

// A block along a row has a power of two of elements, within these limits.
constexpr int64_t shortest_tile_block = 16, longest_tile_block = 512;

// What a maximum is taken of: magnitudes, finite ones, or those on one side of zero.
enum class Side { both, above, below, finite };

// An entry for each block, in the working dtype.
struct BlockScales {
  char *amax, *scale, *before, *after;
  char *above, *below, *zero_point;  // under minmax
  char* multiplier;                  // in a search

  // What `TileLoops` read of later blocks, this many bytes on.
  BlockScales from(int64_t bytes) const {
    BlockScales rest = *this;
    rest.amax += bytes, rest.before += bytes, rest.after += bytes;
    if (zero_point) rest.zero_point += bytes;
    return rest;
  }
};

// A float32 for each block, from the best trial of a search so far.
struct Estimates {
  char *error, *scale, *multiplier;
  char* unsure;  // not zero if only the exact sums can tell which trial is best
  bool are_empty;
};

// One row of blocks of 2^shift elements each. Or, with a shift of 0, rows whose columns are blocks.
struct Tile {
  const char* src;
  char* dst;
  int64_t count;  // of a row
  int shift;
  int64_t rows, src_step, dst_step;
  const uint32_t* words;  // a random word for each element, row after row
  bool stream;
  int64_t prefetch_bytes;  // how far ahead of the input to prefetch
};

// Each array has a float32 for each block, and a granule of room beyond.
struct TileLoops {
  void (*find_maxima)(const Tile& tile, Side side, char* maxima);
  // The largest magnitude of one row.
  uint32_t (*maximum)(const char* src, int64_t count);
  // Whether `round` is right for all of these blocks.
  bool (*are_ordinary)(const Plan& plan, const BlockScales& blocks, int64_t count);
  // It writes codes if the plan does.
  void (*round)(const Plan& plan, const Tile& tile, const BlockScales& blocks);
  // Takes one row of ordinary blocks through a trial of a search. Returns whether any is unsure.
  // They are a whole number of granules.
  bool (*estimate_errors)(const Plan& plan, const Tile& tile, const BlockScales& blocks,
                          const Estimates& best);
};

}  // namespace qfast
