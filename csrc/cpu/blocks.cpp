// Scaled formats: find each block's amax, choose its scale, and round with it.
#include <cstring>
#include <mutex>
#include <vector>

#include "cpu/search.h"
#include "cpu/stage.h"
#include "cpu/tiling.h"

namespace qfast {
namespace {

constexpr int64_t shortest_panel_run = 1024;
constexpr int64_t largest_panel = 1 << 17;

template <class T>
void raise_strided(const char* candidates, int64_t count, char* maxima, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    T candidate, maximum;
    std::memcpy(&candidate, candidates + i * sizeof(T), sizeof(T));
    std::memcpy(&maximum, maxima + i * stride * sizeof(T), sizeof(T));
    if (candidate > maximum) std::memcpy(maxima + i * stride * sizeof(T), &candidate, sizeof(T));
  }
}

void raise_each(int64_t bytes, const char* candidates, int64_t count, char* maxima,
                int64_t stride) {
  (bytes == 4 ? raise_strided<uint32_t> : raise_strided<uint64_t>)(candidates, count, maxima,
                                                                   stride);
}

void raise_maxima(const Job& job, int64_t begin, int64_t end, Side side, char* maxima) {
  const auto raise = job.kernels.scale_loops(job.plan.staged).raise_maxima;
  const int64_t bytes = bytes_of(job.plan.staged);
  const Dim& dim = job.layout[0];
  const bool adjacent = dim.stride.scale == 1 || dim.block >= dim.size;
  Stage stage(job);
  const bool direct = stage.reads_directly() && adjacent;
  for (Cursor cursor(job.layout, begin); cursor.position() < end;) {
    const int64_t count =
        direct ? end - cursor.position() : std::min(end - cursor.position(), chunk);
    if (!direct) stage.gather(cursor, count);
    if (!direct && job.layout.scales_in_order()) {
      raise(stage.data(), count, dim.block, cursor.phase(), side, maxima + cursor.scale() * bytes);
      cursor.skip(count);
      continue;
    }
    cursor.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
      const char* src = direct ? job.src + at.src : stage.data() + done * bytes;
      char* first = maxima + cursor.scale() * bytes;
      if (adjacent) return raise(src, length, dim.block, cursor.phase(), side, first);
      char in_order[8 * (chunk + 1)];
      const int64_t blocks = (cursor.phase() + length - 1) / dim.block + 1;
      std::memset(in_order, 0, blocks * bytes);
      raise(src, length, dim.block, cursor.phase(), side, in_order);
      raise_each(bytes, in_order, blocks, first, dim.stride.scale);
    });
  }
}

// Each thread finds maxima of its own, so the more blocks there are, the fewer threads are worth
// it.
void find_maxima(const Job& job, Side side, char* maxima) {
  const int64_t blocks = job.blocks, bytes = bytes_of(job.plan.staged);
  std::mutex merging;
  for_ranges(job.layout.count(), std::max(parallel_grain, 8 * blocks),
             [&](int64_t begin, int64_t end) {
               std::vector<char> own(blocks * bytes);
               raise_maxima(job, begin, end, side, own.data());
               const std::lock_guard<std::mutex> lock(merging);
               raise_each(bytes, own.data(), blocks, maxima, 1);
             });
}

int64_t block_size(const Layout& layout) {
  int64_t size = 1;
  for (int d = 0; d < layout.ndim(); ++d) size *= layout[d].block;
  return size;
}

void add_all_errors(const Job& job, const BlockScales& arrays, uint64_t* sums) {
  std::mutex merging;
  for_ranges(job.layout.count(), std::max(parallel_grain, 2 * job.blocks),
             [&](int64_t begin, int64_t end) {
               const DefaultFloatingPoint guard(true);
               std::vector<uint64_t> own(job.blocks);
               add_errors(job, arrays, block_size(job.layout), begin, end, own.data());
               const std::lock_guard<std::mutex> lock(merging);
               for (int64_t i = 0; i < job.blocks; ++i) sums[i] += own[i];
             });
}

Job with_layout(const Job& job, const Layout& layout) {
  return {job,        job.kernels,        job.plan,    layout,
          job.stream, job.prefetch_bytes, job.refused, job.byte_values};
}

TensorScale find_tensor_scale(const Job& job, const Tiling& tiling) {
  TensorScale tensor{};  // little-endian, so a float32 fills the low half of a word
  if (!job.plan.has_tensor_scale()) return tensor;
  if (job.scales.before) {
    std::memcpy(&tensor.given, job.scales.before, bytes_of(job.plan.staged));
    return tensor;
  }
  std::mutex merging;
  for_ranges(job.layout.count(), parallel_grain, [&](int64_t begin, int64_t end) {
    const std::optional<uint32_t> quick = tiling.maximum(job, begin, end);
    uint64_t own = quick.value_or(0);
    if (!quick) {
      const Layout whole = job.layout.as_one_block();
      raise_maxima(with_layout(job, whole), begin, end, Side::finite,
                   reinterpret_cast<char*>(&own));
    }
    const std::lock_guard<std::mutex> lock(merging);
    tensor.amax = std::max(tensor.amax, own);
  });
  return tensor;
}

// It needs the default floating-point environment.
void copy_as_float64(DType working, const char* src, char* dst, int64_t count) {
  if (working == DType::float64) return void(std::memcpy(dst, src, 8 * count));
  for (int64_t i = 0; i < count; ++i) {
    float single;
    std::memcpy(&single, src + 4 * i, 4);
    const double value = single;
    std::memcpy(dst + 8 * i, &value, 8);
  }
}

// Reads the input at least twice. It serves blocks too large for a panel, and callers who keep the
// scales.
void round_in_two_passes(Job job, TensorScale tensor) {
  BlockArrays blocks(job.kernels, job.plan, job.blocks);
  const BlockScales arrays = blocks.arrays();
  blocks.find_maxima([&](Side side, char* maxima) { find_maxima(job, side, maxima); });
  {
    const DefaultFloatingPoint guard(true);
    const uint64_t tensor_scale = Search(job.plan, blocks, tensor).choose([&](uint64_t* sums) {
      add_all_errors(job, arrays, sums);
    });
    if (job.block_scales) {
      const auto keep = [&](int64_t first, const void* values, int64_t count) {
        copy_as_float64(job.plan.staged, static_cast<const char*>(values),
                        job.block_scales + 8 * first, count);
      };
      keep(0, arrays.amax, job.blocks);
      keep(job.blocks, arrays.scale, job.blocks);
      keep(2 * job.blocks, &tensor_scale, 1);
      if (arrays.zero_point) keep(2 * job.blocks + 1, arrays.zero_point, job.blocks);
    }
  }
  job.scales = blocks.scales();
  round_all(job);
}

class Panels {
 public:
  explicit Panels(const Layout& layout) : layout_(layout) {
    for (int d = 0; d < layout.ndim(); ++d) elements_ *= sizes_[d] = layout[d].block;
    for (int d = 0; d < layout.ndim(); ++d) {
      const Dim& dim = layout[d];
      const int64_t least = d == 0 ? (shortest_panel_run + dim.block - 1) / dim.block : 1;
      sizes_[d] = std::min(std::max(panel_elements / elements_, least) * dim.block, dim.size);
      elements_ = elements_ / dim.block * sizes_[d];
      blocks_ *= (sizes_[d] + dim.block - 1) / dim.block;
      count_ *= across(d);
    }
  }

  int64_t count() const { return count_; }
  int64_t elements() const { return elements_; }
  int64_t blocks() const { return blocks_; }

  // Where a panel starts. If `box` is given, it is cut down to the panel, with scales of its own.
  Offsets locate(int64_t panel, Layout* box) const {
    Offsets at{};
    for (int64_t d = 0, blocks = 1; d < layout_.ndim(); panel /= across(d), ++d) {
      const Dim& dim = layout_[d];
      const int64_t start = panel % across(d) * sizes_[d];
      at.add(dim.stride, start);
      if (box) box->cut(d, std::min(sizes_[d], dim.size - start), blocks);
      blocks *= (sizes_[d] + dim.block - 1) / dim.block;
    }
    return at;
  }

 private:
  int64_t across(int d) const { return (layout_[d].size + sizes_[d] - 1) / sizes_[d]; }

  const Layout& layout_;
  int64_t sizes_[Layout::max_dims];
  int64_t elements_ = 1, blocks_ = 1, count_ = 1;
};

void round_panels(const Job& job, const Panels& panels, const Tiling& tiling, TensorScale tensor,
                  int64_t begin, int64_t end) {
  const DefaultFloatingPoint guard(true);
  BlockArrays blocks(job.kernels, job.plan, panels.blocks());
  Search search(job.plan, blocks, tensor);
  const int64_t size = block_size(job.layout);
  Layout box = job.layout;
  Job part = with_layout(job, box);
  part.scales = blocks.scales();
  for (int64_t panel = begin; panel < end; ++panel) {
    const Offsets at = panels.locate(panel, &box);
    part.src = job.src + at.src;
    part.dst = job.dst + at.dst;
    part.noise = job.noise.from(at.noise);
    // The next panel comes in from memory while this one is rounded.
    part.prefetch_bytes = panels.locate(panel + 1, nullptr).src - at.src;
    const bool tiled = tiling.fits(box);
    blocks.find_maxima([&](Side side, char* maxima) {
      if (tiled) return tiling.find_maxima(part, side, maxima);
      blocks.clear(maxima);
      raise_maxima(part, 0, box.count(), side, maxima);
    });
    search.choose(part, size, tiled ? &tiling : nullptr);
    tiled ? tiling.round(part, blocks.arrays()) : round_range(part, 0, box.count());
  }
  if (job.stream) job.kernels.fence();
}

}  // namespace

void round_blocks(const Job& job) {
  const Tiling tiling(job);
  const TensorScale tensor = find_tensor_scale(job, tiling);
  const Panels panels(job.layout);
  if (job.block_scales || panels.elements() > largest_panel) {
    return round_in_two_passes(job, tensor);
  }
  const int64_t grain = std::max<int64_t>(parallel_grain / panels.elements(), 1);
  parallel_for(panels.count(), grain, [&](int64_t begin, int64_t end) {
    round_panels(job, panels, tiling, tensor, begin, end);
  });
}

}  // namespace qfast
