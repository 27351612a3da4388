// Tries each multiplier of a search, and keeps for each block the first with the least error.
#pragma once

#include "cpu/block_arrays.h"
#include "cpu/tiling.h"

namespace qfast {

// Rounds a range of the walk to nearest with the blocks' present scales, and adds each squared
// error to its block's sum. A whole block has `size` elements.
void add_errors(const Job& job, const BlockScales& blocks, int64_t size, int64_t begin, int64_t end,
                uint64_t* sums);

class Search {
 public:
  Search(const Program& plan, const BlockArrays& blocks, TensorScale tensor);

  // Chooses the scales, and returns the tensor scale. `add(sums)` adds every block's errors.
  template <class Add>
  uint64_t choose(Add add) {
    try_exactly(add);
    if (plan_.trials.length) take_exact();
    return blocks_.choose(tensor_);
  }

  // The same for a panel whose whole blocks have `size` elements. `tiling` is null unless it fits.
  void choose(const Job& panel, int64_t size, const Tiling* tiling);

 private:
  template <class Add>
  void try_exactly(Add add) {
    for (int64_t trial = 0; trial < plan_.trials.length; ++trial) {
      start(trial);
      std::fill(sums_.begin(), sums_.end(), 0);
      add(sums_.data());
      keep_best(trial);
    }
  }

  // Returns false, with nothing chosen, if the panel has no estimates.
  bool choose_by_estimates(const Job& panel, int64_t size, const Tiling& tiling);
  uint64_t multiplier(int64_t trial) const;
  void start(int64_t trial);
  void keep_best(int64_t trial);
  void take_exact();

  const Program& plan_;
  const BlockArrays& blocks_;
  const TensorScale tensor_;
  std::vector<uint64_t> sums_, least_, best_;
  std::vector<uint32_t> estimates_;
};

}  // namespace qfast
