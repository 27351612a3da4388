#include "cpu/transpose.h"

#include <cstring>

#include "core/dispatch.h"
#include "cpu/cursor.h"
#include "cpu/system.h"

namespace qfast {
namespace {

constexpr int64_t side = 64, fewest_elements = 1 << 16;

template <class T>
void copy_tile(const char* src, int64_t src_stride, char* dst, int64_t dst_stride, int64_t along,
               int64_t across) {
  T tile[side][side], line[side];
  for (int64_t i = 0; i < along; ++i)
    std::memcpy(tile[i], src + i * src_stride, across * sizeof(T));
  for (int64_t j = 0; j < across; ++j) {
    for (int64_t i = 0; i < along; ++i) line[i] = tile[i][j];
    std::memcpy(dst + j * dst_stride, line, along * sizeof(T));
  }
}

}  // namespace

int transposed_dim(const Layout& layout, int64_t bytes) {
  const Dim& inner = layout[0];
  if (layout.count() < fewest_elements || inner.stride.dst != bytes || inner.size < 16) return 0;
  for (int d = 1; d < layout.ndim() && std::abs(inner.stride.src) >= cache_line; ++d) {
    if (layout[d].stride.src == bytes && layout[d].size >= 16) return d;
  }
  return 0;
}

Layout copy_transposed(const Layout& layout, int dim, int64_t bytes, const char* src, char* dst) {
  std::vector<Dim> others, in_place;
  for (int d = 0; d < layout.ndim(); ++d) {
    const Dim& each = layout[d];
    if (d != 0 && d != dim)
      others.push_back({each.size, {each.stride.src, each.stride.dst, 0, 0}, each.size});
    in_place.push_back(each);
    in_place.back().stride.src = each.stride.dst;
  }
  const Layout planes(std::move(others));
  const Dim &along = layout[0], &across = layout[dim];
  const int64_t columns = (along.size + side - 1) / side,
                tiles = columns * ((across.size + side - 1) / side);
  parallel_for(planes.count() * tiles, 8, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t i = tile % columns * side, j = tile % tiles / columns * side;
      Offsets at = Cursor(planes, tile / tiles).at();
      at.add(along.stride, i);
      at.add(across.stride, j);
      with_unsigned(bytes, [&](auto zero) {
        copy_tile<decltype(zero)>(src + at.src, along.stride.src, dst + at.dst, across.stride.dst,
                                  std::min(side, along.size - i), std::min(side, across.size - j));
      });
    }
  });
  return Layout(std::move(in_place));
}

}  // namespace qfast
