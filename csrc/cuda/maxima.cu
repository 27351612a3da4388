// The first pass, for a tensor scale and for blocks too large for one thread group.
#include "cuda/groups.cuh"
#include "cuda/kernels.h"
#include "cuda/scales.cuh"

namespace qfast::gpu {
namespace {

// The types that `atomicMax` takes.
template <class V>
using Atomic = std::conditional_t<sizeof(V) == 8, unsigned long long, unsigned>;

struct Maxima {
  const char* src;
  char* maxima;
  DType dtype;
  bool finite_only;
  Tiles tiles;
};

template <class V, bool across>
__global__ __launch_bounds__(threads) void maxima_kernel(const Maxima __grid_constant__ job) {
  const Tile tile(job.tiles);
  const Offsets& stride = job.tiles.axes[0].stride;
  Pack<V, blocks_in_tile<across>> amax{};
  for (int pack = tile.lane; pack < tile.packs; pack += tile.group) {
    const Place place = tile.place(pack);
    raise_to(amax, read_values<V>(job.dtype, {job.src + place.at.src, stride.src, place.count}),
             job.finite_only);
  }
  share_maxima(amax, tile.group);
  auto* maxima = reinterpret_cast<Atomic<V>*>(job.maxima) + tile.scale();
  QFAST_UNROLL
  for (int j = 0; j < blocks_in_tile<across>; ++j) {
    if (tile.lane == 0 && j < tile.width)
      atomicMax(maxima + j * stride.scale, Atomic<V>{amax.at[j]});
  }
}

template <class V>
struct Choice {
  Chooser<V> chooser;
  const V* maxima;
  V *before, *after;
};

template <class V>
__global__ __launch_bounds__(threads) void choice_kernel(const Choice<V> __grid_constant__ job) {
  const int64_t block = thread_index();
  if (block >= job.chooser.blocks) return;
  const Factors<V> factors = job.chooser.choose(job.chooser.rule(), job.maxima[block], block, true);
  job.before[block] = factors.before;
  job.after[block] = factors.after;
}

}  // namespace

void raise_maxima(const Job& job, const Tiles& tiles, bool finite_only, char* maxima) {
  with_lanes(job.plan, [&](auto lane) {
    using V = decltype(lane);
    launch(tiles.across ? maxima_kernel<V, true> : maxima_kernel<V, false>,
           tiles.count << tiles.group_bits,
           Maxima{job.src, maxima, job.plan.input, finite_only, tiles}, job.stream);
  });
}

void choose_factors(const Job& job, const char* maxima, const char* tensor_amax, char* before,
                    char* after) {
  with_lanes(job.plan, [&](auto lane) {
    using V = decltype(lane);
    const Choice<V> choice{Chooser<V>(job, tensor_amax), reinterpret_cast<const V*>(maxima),
                           reinterpret_cast<V*>(before), reinterpret_cast<V*>(after)};
    launch(choice_kernel<V>, job.blocks, choice, job.stream);
  });
}

}  // namespace qfast::gpu
