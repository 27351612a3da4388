#include "cpu/matmul.h"

#include <algorithm>
#include <vector>

#include "cpu/system.h"

namespace qfast {
namespace {

// Fewer products than this are not worth waking another thread for.
constexpr int64_t products_for_a_thread = 1 << 14;

constexpr int64_t parts_in(int64_t size, int64_t part) { return (size + part - 1) / part; }

Panel panel_at(const Matrices& matrices, int64_t number) {
  const int64_t rows = matrices.rows, columns = matrices.columns;
  const int64_t down = parts_in(rows, panel_height), across = parts_in(columns, panel_width);
  const int64_t band = number / across;
  const int64_t top = band % down * panel_height, left = number % across * panel_width;
  return {(band / down * rows + top) * columns + left,
          static_cast<int>(std::min<int64_t>(rows - top, panel_height)),
          static_cast<int>(std::min<int64_t>(columns - left, panel_width))};
}

void sum_panels(const Kernels& kernels, const Summing& summing, const Matrices& matrices,
                int64_t start, int64_t count) {
  const Panel largest = panel_at(matrices, 0);
  const int64_t products = largest.height * largest.width * (matrices.length + 1);
  parallel_for(count, products_for_a_thread / products + 1, [&](int64_t begin, int64_t end) {
    const DefaultFloatingPoint guard(true);
    struct alignas(cache_line) Line {
      uint64_t words[cache_line / 8];
    };
    std::vector<Line> scratch(parts_in(8 * panel_scratch_words(summing.unit), cache_line));
    for (int64_t i = begin; i < end; ++i) {
      kernels.sum_panel(summing, matrices, panel_at(matrices, start + i),
                        reinterpret_cast<uint64_t*>(scratch.data()));
    }
  });
}

}  // namespace

int64_t panel_count(int64_t rows, int64_t columns) {
  return parts_in(rows, panel_height) * parts_in(columns, panel_width);
}

void matmul(const Kernels& kernels, const Summing& summing, const Matrices& matrices, int64_t start,
            int64_t count) {
  if (summing.unit.exists()) return sum_panels(kernels, summing, matrices, start, count);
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
