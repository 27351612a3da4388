#include "cpu/search.h"

#include <numeric>

#include "cpu/scale_reader.h"
#include "cpu/stage.h"

namespace qfast {
namespace {

// Writes `word(i)` to each entry of an array of the working dtype.
template <class Word>
void fill(DType working, char* __restrict array, int64_t count, Word word) {
  const auto as = [&](auto zero) {
    for (int64_t i = 0; i < count; ++i) {
      const auto narrowed = static_cast<decltype(zero)>(word(i));
      std::memcpy(array + i * sizeof zero, &narrowed, sizeof zero);
    }
  };
  working == DType::float64 ? as(uint64_t{}) : as(uint32_t{});
}

}  // namespace

void add_errors(const Job& job, const BlockScales& blocks, int64_t size, int64_t begin, int64_t end,
                uint64_t* sums) {
  const Program& plan = job.plan;
  const ScaleLoops& loops = job.kernels.scale_loops(plan.staged);
  const Rounding<uint64_t>& nearest = plan.nearest;
  const Dim& dim = job.layout[0];
  Scaling scaling = plan.scaling;
  scaling.largest = plan.trials.largest;  // whatever the output can hold
  Stage stage(job);
  ScaleReader reader(job);
  alignas(cache_line) char y[8 * chunk];
  uint64_t counts[chunk];
  for (Cursor cursor(job.layout, begin); cursor.position() < end;) {
    const int64_t count = std::min(end - cursor.position(), chunk), padded = whole_granules(count);
    const auto spread = [&](const char* array) { return reader.read(array, cursor, count); };
    stage.gather(cursor, count);
    loops.divide(scaling, spread(blocks.before), stage.data(), y, padded);
    if (blocks.zero_point) loops.shift(scaling, spread(blocks.zero_point), false, y, padded);
    const Run run{y, y, nullptr, padded, false, 0};
    if (plan.nearest_table.exists()) {
      job.kernels.table_loop(nearest.mode, plan.staged)(plan.nearest_table.in(plan.arrays.data()),
                                                        nearest, run);
    } else {
      job.kernels.round_loop(nearest.shape, nearest.mode, plan.staged)(nearest, run);
    }
    if (blocks.zero_point) loops.shift(scaling, spread(blocks.zero_point), true, y, padded);
    loops.multiply(scaling, spread(blocks.after), y, y, padded, false);
    loops.count_errors(plan.trials, size, spread(blocks.amax), stage.data(), y, counts, padded);
    cursor.walk(count, [&](const Offsets&, int64_t done, int64_t length) {
      uint64_t* sum = sums + cursor.scale();
      for (int64_t i = 0, part = dim.block - cursor.phase(); i < length;
           i += part, part = dim.block, sum += dim.stride.scale) {
        const uint64_t* first = counts + done + i;
        *sum = std::accumulate(first, first + std::min(part, length - i), *sum);
      }
    });
  }
}

Search::Search(const Program& plan, const BlockArrays& blocks, TensorScale tensor)
    : plan_(plan),
      blocks_(blocks),
      tensor_(tensor),
      sums_(plan.trials.length ? blocks.count() : 0),
      least_(sums_.size()),
      best_(sums_.size()) {}

void Search::choose(const Job& panel, int64_t size, const Tiling* tiling) {
  if (plan_.trials.length && tiling && choose_by_estimates(panel, size, *tiling)) return;
  choose([&](uint64_t* sums) {
    add_errors(panel, blocks_.arrays(), size, 0, panel.layout.count(), sums);
  });
}

bool Search::choose_by_estimates(const Job& panel, int64_t size, const Tiling& tiling) {
  const int64_t room = blocks_.count(), count = panel.layout.count() / size;
  estimates_.resize(4 * room);
  uint32_t *chosen = &estimates_[2 * room], *unsure = &estimates_[3 * room];
  const auto array = [&](int i) { return reinterpret_cast<char*>(&estimates_[i * room]); };
  std::optional<bool> any_unsure;
  for (int64_t trial = 0; trial < plan_.trials.length; ++trial) {
    start(trial);
    any_unsure = tiling.estimate_errors(panel, blocks_.arrays(),
                                        {array(0), array(1), array(2), array(3), trial == 0});
    if (!any_unsure) return false;
  }
  if (*any_unsure) {
    try_exactly([&](uint64_t* sums) {
      for (int64_t first = 0, end = 0; first < count; first = ++end) {
        while (end < count && unsure[end]) ++end;
        if (end > first) add_errors(panel, blocks_.arrays(), size, first * size, end * size, sums);
      }
    });
    for (int64_t i = 0; i < count; ++i) chosen[i] = unsure[i] ? uint32_t(best_[i]) : chosen[i];
  }
  std::memcpy(blocks_.arrays().multiplier, chosen, 4 * room);
  blocks_.choose(tensor_);
  return true;
}

uint64_t Search::multiplier(int64_t trial) const {
  uint64_t pattern;
  std::memcpy(&pattern, plan_.arrays.data() + 8 * trial, 8);
  return pattern;
}

void Search::start(int64_t trial) {
  fill(plan_.staged, blocks_.arrays().multiplier, blocks_.count(),
       [pattern = multiplier(trial)](int64_t) { return pattern; });
  blocks_.choose(tensor_);
}

void Search::keep_best(int64_t trial) {
  const uint64_t pattern = multiplier(trial);
  if (trial == 0) {
    std::fill(best_.begin(), best_.end(), pattern);
    return least_.swap(sums_);
  }
  uint64_t* __restrict least = least_.data();
  uint64_t* __restrict best = best_.data();
  const uint64_t* __restrict sums = sums_.data();
  for (int64_t i = 0, count = blocks_.count(); i < count; ++i) {
    // The sums wrap around, and their difference does not. A branch would often be mispredicted.
    const uint64_t difference = sums[i] - least[i], better = 0 - (difference >> 63);
    least[i] += difference & better;
    best[i] ^= (best[i] ^ pattern) & better;
  }
}

void Search::take_exact() {
  fill(plan_.staged, blocks_.arrays().multiplier, blocks_.count(),
       [best = best_.data()](int64_t i) { return best[i]; });
}

}  // namespace qfast
