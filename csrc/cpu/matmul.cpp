#include "cpu/matmul.h"

#include <algorithm>

#include "cpu/system.h"

namespace qfast {

// Fewer products than this are not worth waking another thread for.
constexpr int64_t products_for_a_thread = 1 << 14;

void matmul(const Kernels& kernels, const Summing& summing, const Matrices& matrices, int64_t start,
            int64_t count) {
  const int64_t tile = summing.exact ? quire_tile : sum_tile;
  const int64_t grain = products_for_a_thread / granule / (matrices.length + 1) + 1;
  parallel_for(whole_granules(count) / granule, grain, [&](int64_t begin, int64_t end) {
    const DefaultFloatingPoint guard(true);
    const int64_t last = std::min(end * granule, count);
    for (int64_t first = begin * granule; first < last; first += tile) {
      kernels.sum_elements(summing, matrices, start + first, std::min(tile, last - first));
    }
  });
}

}  // namespace qfast
