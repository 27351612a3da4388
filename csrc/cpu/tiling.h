// Takes panels through the loops of tiles.h, where the plan and the layout allow it.
#pragma once

#include <optional>

#include "cpu/job.h"

namespace qfast {

class Tiling {
 public:
  explicit Tiling(const Job& job);

  // Whether the next three can take this panel.
  bool fits(const Layout& box) const;
  void find_maxima(const Job& panel, Side side, char* maxima) const;
  // As in `TileLoops`. It has no value if those cannot take these blocks.
  std::optional<bool> estimate_errors(const Job& panel, const BlockScales& blocks,
                                      const Estimates& best) const;
  void round(const Job& panel, const BlockScales& blocks) const;

  // Of elements in a dense input. It has no value unless that is finite and this is the quick way.
  std::optional<uint32_t> maximum(const Job& job, int64_t begin, int64_t end) const;

  // A tile's shift for blocks of this length along a row, or -1 if tiles have no such blocks.
  static int shift_for(int64_t length);

 private:
  // Whether blocks follow one another in memory, so that each panel is one run of them.
  bool in_one_row() const { return shift_ > 0; }
  // `count` elements of the panel's walk, which are whole blocks or whole rows.
  Tile tile_at(const Job& panel, int64_t position, int64_t count) const;
  // How many of them a tile has at most.
  int64_t tile_size(const Layout& box) const;

  const TileLoops* loops_;
  int shift_ = -1;  // as in `Tile`, or negative if the layout has no tiles
};

}  // namespace qfast
