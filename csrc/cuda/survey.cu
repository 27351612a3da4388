// The first pass for the rules that need more of a block than its amax: minmax, and any search.
#include "core/squared_error.h"
#include "cuda/groups.cuh"
#include "cuda/kernels.h"
#include "cuda/rounding.cuh"
#include "cuda/scales.cuh"

namespace qfast::gpu {
namespace {

// Where tiles hold whole blocks, one launch does it all. Otherwise each part has its own.
enum class Part { all, ends, errors, choice };

template <class V>
struct Survey {
  Part part;
  const char* src;
  DType dtype;
  Chooser<V> chooser;
  Rounding<V> nearest;
  Table nearest_table;
  SquaredError<V> error;
  int trials;
  const uint64_t* multipliers;
  // What the parts leave for each other: a sum for each trial of each block, and its two ends.
  Atomic<uint64_t>* errors;
  Atomic<V>* ends;
  V *before, *after, *zero_points;
  Tiles tiles;
};

// How far a block reaches on either side of zero. Infinity and NaN are furthest.
template <class V>
struct Ends {
  V above, below;

  QFAST_DEVICE V amax() const { return max(above, below); }
};

template <class V>
struct Trial {
  V scale, zero_point;
  Factors<V> factors;
};

// A tile of one column has a pack for each element, so those of several rows are joined.
template <class V, class Use>
QFAST_DEVICE void for_each_pack(const Survey<V>& job, const Tile& tile, Use use) {
  const bool column = job.tiles.axes[0].extent == 1;
  const int64_t stride = job.tiles.axes[column ? job.tiles.rows : 0].stride.src;
  QFAST_ROLLED
  for (int pack = tile.lane; pack < tile.packs; pack += column ? pack_size : tile.group) {
    const Place place = tile.place(pack);
    const int count = column ? min<uint32_t>(tile.packs - pack, pack_size) : place.count;
    use(read_values<V>(job.dtype, {job.src + place.at.src, stride, count}), count);
  }
}

// As `share`, for one value, and as often as need be.
template <class T, class Combine>
QFAST_DEVICE T over_group(T value, const Tile& tile, Combine combine) {
  Pack<T, 1> pack{value};
  share(pack, tile.group, combine);
  if (tile.group > warp) __syncthreads();
  return pack.at[0];
}

template <class V>
QFAST_DEVICE Ends<V> ends_of(const Survey<V>& job, const Tile& tile) {
  Ends<V> ends{};
  for_each_pack(job, tile, [&](const Pack<V, pack_size>& x, int) {
    // As integers, the patterns that have the other sign are negative.
    QFAST_UNROLL
    for (const V v : x.at) ends = {max(ends.above, v), max<V>(ends.below, v ^ Working<V>::sign)};
  });
  const auto further = [](V a, V b) { return max(a, b); };
  return {over_group(ends.above, tile, further), over_group(ends.below, tile, further)};
}

template <class V, int n>
QFAST_DEVICE void round_to_nearest(const Survey<V>& job, Pack<V, n>& x) {
  if (job.nearest_table.levels < 0) {
    return round_pack<Mode::nearest_even, Mode::nearest_even>(x, {}, job.nearest);
  }
  x = each(x, [&](V v, int) {
    return round_to_table<Mode::nearest_even>(v, V{}, job.nearest_table, job.nearest.constants);
  });
}

template <class V>
QFAST_DEVICE Trial<V> trial_of(const Survey<V>& job, const ScaleRule<V>& rule, Ends<V> ends,
                               int index) {
  const V amax = Chooser<V>::seen(rule, ends.amax());
  const V multiplier = job.trials > 0 ? job.multipliers[index] : Working<V>::one;
  const V span = job.zero_points ? rule.span(ends.above, ends.below) : amax;
  const V scale = job.chooser.scale_for(rule, span, multiplier);
  Pack<V, 1> zero_point{};
  if (job.zero_points) {
    zero_point = {rule.unrounded_zero_point(amax, ends.below, scale)};
    round_to_nearest(job, zero_point);
  }
  return {scale, zero_point.at[0], rule.factors(amax, scale)};
}

// The tile's share of its block's.
template <class V>
QFAST_DEVICE uint64_t error_of(const Survey<V>& job, const Tile& tile, V amax,
                               const Trial<V>& trial) {
  const ScaleArithmetic<V> w{job.chooser.scaling.single != 0};
  const V factor = job.error.factor(amax);
  uint64_t sum = 0;
  for_each_pack(job, tile, [&](const Pack<V, pack_size>& x, int count) {
    Pack<V, pack_size> q = x;
    scale_down(q, Pack<V, 1>{trial.factors.before}, job.chooser.scaling);
    if (job.zero_points) q = each(q, [&](V v, int) { return w.add(v, trial.zero_point); });
    round_to_nearest(job, q);
    QFAST_UNROLL
    for (int j = 0; j < pack_size; ++j) {
      const V y =
          w.mul(w.settle(as_real(q.at[j]) - as_real(trial.zero_point)), trial.factors.after);
      const double relative = as_real(job.error.relative(x.at[j], y, factor));
      sum += j < count ? bit_cast<uint64_t>(job.error.counted(relative)) : 0;
    }
  });
  return over_group(sum, tile, [](uint64_t a, uint64_t b) { return a + b; });
}

template <class V>
__global__ __launch_bounds__(threads, (sizeof(V) == 8 ? 1 : 3)) void survey_kernel(
    const Survey<V> __grid_constant__ job) {
  const Tile tile(job.tiles);
  const int64_t block = tile.scale();
  const bool writes = tile.lane == 0 && tile.packs > 0;

  const Ends<V> ends = job.part <= Part::ends
                           ? ends_of(job, tile)
                           : Ends<V>{job.ends[2 * block], job.ends[2 * block + 1]};
  if (job.part == Part::ends) {
    if (writes) atomicMax(job.ends + 2 * block, Atomic<V>{ends.above});
    if (writes) atomicMax(job.ends + 2 * block + 1, Atomic<V>{ends.below});
    return;
  }

  const ScaleRule<V> rule = job.chooser.rule();
  Trial<V> best{};
  uint64_t least = 0;
  QFAST_ROLLED
  for (int index = 0; index == 0 || index < job.trials; ++index) {
    const Trial<V> trial = trial_of(job, rule, ends, index);
    uint64_t error = 0;
    if (job.trials > 1) {
      const int64_t at = block * job.trials + index;
      error = job.part == Part::choice ? job.errors[at] : error_of(job, tile, ends.amax(), trial);
      if (job.part == Part::errors && writes) atomicAdd(job.errors + at, Atomic<uint64_t>{error});
    }
    if (index == 0 || job.error.is_less(error, least)) best = trial, least = error;
  }
  if (job.part == Part::errors || !writes) return;

  job.before[block] = best.factors.before;
  job.after[block] = best.factors.after;
  if (job.zero_points) job.zero_points[block] = best.zero_point;
  job.chooser.keep(rule, block, Chooser<V>::seen(rule, ends.amax()), best.scale);
  if (job.zero_points) job.chooser.keep_zero_point(block, best.zero_point);
}

// In bytes. Scratch memory holds the errors, the ends, two arrays of factors and the zero points.
struct Room {
  Room(const Job& job, const Tiles& tiles)
      : array(job.blocks * bytes_of(job.plan.staged)),
        errors(tiles.hold_blocks ? 0 : job.blocks * job.plan.trials.length * 8),
        ends(tiles.hold_blocks ? 0 : 2 * array),
        zero_points(job.plan.scaling.rule == Rule::minmax ? array : 0) {}

  const int64_t array, errors, ends, zero_points;
};

}  // namespace

int64_t survey_bytes(const Job& job) {
  const Room room(job, Tiles::of_single_blocks(job.layout));
  return room.errors + room.ends + 2 * room.array + room.zero_points;
}

Scales survey_blocks(const Job& job, const char* tensor_amax, char* scratch) {
  const Program& plan = job.plan;
  const Tiles tiles = Tiles::of_single_blocks(job.layout);
  const Room room(job, tiles);
  char *ends = scratch + room.errors, *before = ends + room.ends, *after = before + room.array;
  char* zero_points = room.zero_points ? after + room.array : nullptr;
  int64_t size = 1;
  for (int d = 0; d < job.layout.ndim(); ++d) size *= job.layout[d].block;

  with_lanes(plan, [&](auto lane) {
    using V = decltype(lane);
    const auto run = [&](Part part, const Tiles& over) {
      const Survey<V> survey{part,
                             job.src,
                             plan.input,
                             Chooser<V>(job, tensor_amax),
                             broadcast<V>(plan.nearest),
                             plan.nearest_table.in(job.table),
                             SquaredError<V>(plan.trials, size),
                             static_cast<int>(plan.trials.length),
                             reinterpret_cast<const uint64_t*>(job.table),
                             reinterpret_cast<Atomic<uint64_t>*>(scratch),
                             reinterpret_cast<Atomic<V>*>(ends),
                             reinterpret_cast<V*>(before),
                             reinterpret_cast<V*>(after),
                             reinterpret_cast<V*>(zero_points),
                             over};
      launch(survey_kernel<V>, over.count << over.group_bits, survey, job.stream);
    };
    if (tiles.hold_blocks) return run(Part::all, tiles);
    check(cudaMemsetAsync(scratch, 0, room.errors + room.ends, job.stream));
    run(Part::ends, tiles);
    if (plan.trials.length > 1) run(Part::errors, tiles);
    // The choice reads no element, so each block takes one thread.
    run(Part::choice, Tiles::of_single_blocks(Layout({Dim{job.blocks, {0, 0, 0, 1}, 1}})));
  });
  return {before, after, zero_points};
}

}  // namespace qfast::gpu
