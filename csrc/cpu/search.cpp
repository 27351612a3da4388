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

uint64_t Search::multiplier(int64_t trial) const {
  uint64_t pattern;
  std::memcpy(&pattern, plan_.arrays.data() + 8 * trial, 8);
  return pattern;
}

void Search::try_multiplier(int64_t trial) {
  fill(plan_.staged, blocks_.arrays().multiplier, blocks_.count(),
       [pattern = multiplier(trial)](int64_t) { return pattern; });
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

void Search::take_best() {
  fill(plan_.staged, blocks_.arrays().multiplier, blocks_.count(),
       [best = best_.data()](int64_t i) { return best[i]; });
}

}  // namespace qfast
