// Tries each multiplier of a search, and keeps for each block the first with the least error.
#pragma once

#include "cpu/block_arrays.h"
#include "cpu/job.h"

namespace qfast {

// Rounds a range of the walk to nearest with the blocks' present scales, and adds each squared
// error to its block's sum. A whole block has `size` elements.
void add_errors(const Job& job, const BlockScales& blocks, int64_t size, int64_t begin, int64_t end,
                uint64_t* sums);

class Search {
 public:
  Search(const Program& plan, const BlockArrays& blocks)
      : plan_(plan),
        blocks_(blocks),
        sums_(plan.trials.length ? blocks.count() : 0),
        least_(sums_.size()),
        best_(sums_.size()) {}

  // Chooses the scales, and returns the tensor scale. `find_errors(sums)` overwrites its array.
  template <class FindErrors>
  uint64_t choose(TensorScale tensor, FindErrors find_errors) {
    for (int64_t trial = 0; trial < plan_.trials.length; ++trial) {
      try_multiplier(trial);
      blocks_.choose(tensor);
      find_errors(sums_.data());
      keep_best(trial);
    }
    if (plan_.trials.length) take_best();
    return blocks_.choose(tensor);
  }

 private:
  uint64_t multiplier(int64_t trial) const;
  void try_multiplier(int64_t trial);
  void keep_best(int64_t trial);
  void take_best();

  const Program& plan_;
  const BlockArrays& blocks_;
  std::vector<uint64_t> sums_, least_, best_;
};

}  // namespace qfast
