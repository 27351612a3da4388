#include "cpu/tiling.h"

#include "cpu/block_arrays.h"

namespace qfast {
namespace {

static_assert(chunk % longest_tile_block == 0);

// With fewer rows to a block, a panel's rows would be longer than a chunk.
constexpr int64_t fewest_rows = panel_elements / chunk;

}  // namespace

Tiling::Tiling(const Job& job) : loops_(job.kernels.tile_loops(job.plan)) {
  if (!loops_ || job.plan.output_code_bytes) return;
  const Layout& layout = job.layout;
  const Dim& row = layout[0];
  const int64_t src_bytes = job.plan.input_bytes(), dst_bytes = job.plan.output_bytes();
  if (row.block == 1) {
    const bool dense_rows = row.stride.src == src_bytes && row.stride.dst == dst_bytes;
    bool columns = dense_rows && layout.ndim() > 1 && layout[1].block >= fewest_rows;
    for (int d = 2; d < layout.ndim(); ++d) columns &= layout[d].block == 1;
    if (columns) shift_ = 0;
    return;
  }
  bool in_one_row = row.size % row.block == 0 && layout.is_dense(&Offsets::src, src_bytes) &&
                    layout.is_dense(&Offsets::dst, dst_bytes);
  for (int d = 1; d < layout.ndim(); ++d) in_one_row &= layout[d].block == 1;
  if (in_one_row) shift_ = shift_for(row.block);
}

int Tiling::shift_for(int64_t length) {
  for (int shift = 0; 1 << shift <= longest_tile_block; ++shift) {
    if (length == 1 << shift && length >= shortest_tile_block) return shift;
  }
  return -1;
}

bool Tiling::fits(const Layout& box) const {
  if (shift_ != 0) return shift_ > 0 && box.count() % tile_granule == 0;
  return box[0].size % tile_granule == 0 && box.count() == box[0].size * box[1].size;
}

int64_t Tiling::tile_size(const Layout& box) const {
  return in_one_row() ? box.count() : box[0].size * box[1].block;
}

Tile Tiling::tile_at(const Job& panel, int64_t position, int64_t count) const {
  const Layout& box = panel.layout;
  const Offsets& step = box[in_one_row() ? 0 : 1].stride;
  const int64_t length = in_one_row() ? count : box[0].size;
  const int64_t steps = in_one_row() ? position : position / length;
  char* dst = panel.dst + steps * step.dst;
  const bool aligned = reinterpret_cast<uintptr_t>(dst) % cache_line == 0 &&
                       (in_one_row() || step.dst % cache_line == 0);
  return {panel.src + steps * step.src,
          dst,
          length,
          shift_,
          count / length,
          step.src,
          step.dst,
          nullptr,
          panel.stream && aligned,
          panel.prefetch_bytes};
}

void Tiling::find_maxima(const Job& panel, Side side, char* maxima) const {
  const Layout& box = panel.layout;
  for (int64_t at = 0, size = tile_size(box); at < box.count(); at += size) {
    loops_->find_maxima(tile_at(panel, at, std::min(size, box.count() - at)), side, maxima);
    if (!in_one_row()) maxima += 4 * box[1].stride.scale;
  }
}

std::optional<bool> Tiling::estimate_errors(const Job& panel, const BlockScales& blocks,
                                            const Estimates& best) const {
  const int64_t count = panel.layout.count();
  if (!in_one_row() || (count >> shift_) % granule != 0 ||
      !loops_->are_ordinary(panel.plan, blocks, count >> shift_))
    return {};
  return loops_->estimate_errors(panel.plan, tile_at(panel, 0, count), blocks, best);
}

void Tiling::round(const Job& panel, const BlockScales& blocks) const {
  const Layout& box = panel.layout;
  const Program& plan = panel.plan;
  const bool draws = is_stochastic(plan.rounding.mode);
  NoiseReader noise(panel.kernels, panel.noise, box, plan.random_bits);
  // Returns false, and writes nothing, if a block is not ordinary.
  const auto round_tile = [&](int64_t begin, int64_t end) {
    const auto scales_at = [&](int64_t position) {
      return 4 *
             (in_one_row() ? position >> shift_ : position / tile_size(box) * box[1].stride.scale);
    };
    if (!loops_->are_ordinary(plan, blocks.from(scales_at(begin)),
                              in_one_row() ? (end - begin) >> shift_ : box[0].size)) {
      return false;
    }
    const int64_t most = !draws ? end - begin : in_one_row() ? chunk : chunk - chunk % box[0].size;
    for (int64_t at = begin; at < end; at += most) {
      const int64_t count = std::min(most, end - at);
      Tile tile = tile_at(panel, at, count);
      if (draws) tile.words = noise.read(Cursor(box, at), count);
      loops_->round(plan, tile, blocks.from(scales_at(at)));
    }
    return true;
  };
  if (in_one_row() && round_tile(0, box.count())) return;
  for (int64_t at = 0, size = in_one_row() ? chunk : tile_size(box); at < box.count(); at += size) {
    const int64_t end = std::min(at + size, box.count());
    if (!round_tile(at, end)) round_range(panel, at, end);
  }
}

std::optional<uint32_t> Tiling::maximum(const Job& job, int64_t begin, int64_t end) const {
  const int64_t bytes = job.plan.input_bytes();
  if (!loops_ || (end - begin) % tile_granule != 0 || !job.layout.is_dense(&Offsets::src, bytes)) {
    return {};
  }
  const uint32_t largest = loops_->maximum(job.src + begin * bytes, end - begin);
  if (largest >= 0x7F800000) return {};
  return largest;
}

}  // namespace qfast
