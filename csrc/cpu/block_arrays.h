// Room for blocks' values in the working dtype.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/noise.h"

namespace qfast {

// A panel is a box of whole blocks that goes through all three steps while it is in the cache.
constexpr int64_t panel_elements = 4 * chunk;

class BlockArrays {
 public:
  BlockArrays(const Kernels& kernels, const Program& plan, int64_t count)
      : kernels_(kernels),
        plan_(plan),
        count_(whole_granules(count)),
        bytes_(count_ * bytes_of(plan.staged)) {
    const bool minmax = plan.scaling.rule == Rule::minmax, searches = plan.trials.length > 0;
    words_.resize((4 + 3 * minmax + searches) * bytes_ / 8 + granule);
    char* next = reinterpret_cast<char*>(words_.data());
    const auto take = [&](bool needed = true) {
      return needed ? std::exchange(next, next + bytes_) : nullptr;
    };
    arrays_ = {take(),       take(),       take(),       take(),
               take(minmax), take(minmax), take(minmax), take(searches)};
  }
  BlockArrays(const BlockArrays&) = delete;

  const BlockScales& arrays() const { return arrays_; }
  Scales scales() const { return {arrays_.before, arrays_.after, arrays_.zero_point}; }
  // It is rounded up to a whole granule.
  int64_t count() const { return count_; }

  void clear(char* array) const { std::memset(array, 0, bytes_); }

  // Calls `find(side, maxima)` for each array of maxima that the rule reads.
  template <class Find>
  void find_maxima(Find find) const {
    if (!arrays_.zero_point) return find(Side::both, arrays_.amax);
    find(Side::above, arrays_.above);
    find(Side::below, arrays_.below);
  }

  // Returns the tensor scale.
  uint64_t choose(TensorScale tensor) const {
    return kernels_.scale_loops(plan_.staged)
        .choose(plan_, plan_.arrays.data(), tensor, arrays_, count_);
  }

 private:
  const Kernels& kernels_;
  const Program& plan_;
  const int64_t count_, bytes_;
  std::vector<uint64_t> words_;
  BlockScales arrays_;
};

}  // namespace qfast
