// Room for blocks' values in the working dtype.
#pragma once

#include <cstring>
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
        bytes_(whole_granules(count) * bytes_of(plan.staged)),
        words_(bytes_ / 2 + granule) {}

  BlockScales arrays() {
    char* first = reinterpret_cast<char*>(words_.data());
    return {first, first + bytes_, first + 2 * bytes_, first + 3 * bytes_};
  }

  void clear_maxima() { std::memset(words_.data(), 0, bytes_); }

  // Returns the tensor scale.
  uint64_t choose(uint64_t tensor_amax) {
    return kernels_.scale_loops(plan_.staged)
        .choose(plan_.scaling, plan_.to_scale, plan_.scale_table.in(plan_.arrays.data()),
                tensor_amax, arrays(), bytes_ / bytes_of(plan_.staged));
  }

 private:
  const Kernels& kernels_;
  const Program& plan_;
  const int64_t bytes_;
  std::vector<uint64_t> words_;
};

}  // namespace qfast
