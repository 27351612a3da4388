// The kernel for any call: strides, scales, tables, codes and changes of dtype.
#include "cuda/kernels.h"
#include "cuda/steps.cuh"

namespace qfast::gpu {
namespace {

template <class V>
struct General {
  Steps<V> steps;
  Chooser<V> chooser;
  Scales scales;
  Tiles tiles;
};

// As many as leave each thread the registers that it needs.
template <class V, bool across>
constexpr int resident_blocks = sizeof(V) == 8 ? 1
                                : across       ? 2
                                               : 3;

template <class V, bool across>
__global__ __launch_bounds__(threads, (resident_blocks<V, across>)) void general_kernel(
    const General<V> __grid_constant__ job) {
  constexpr int blocks = blocks_in_tile<across>;
  const Tile tile(job.tiles);
  const bool finds_scales = job.chooser.blocks > 0;

  // The last pack that a thread reads stays in its registers, and is often its only one.
  Pack<V, pack_size> x{};
  Pack<V, blocks> amax{}, before{}, after{};
  int last = -1;
  for (int pack = tile.lane; pack < tile.packs; pack += tile.group) {
    x = job.steps.read_pack(tile.place(last = pack));
    if (finds_scales) raise_to(amax, x, false);
  }

  if (finds_scales) share_maxima(amax, tile.group);
  if (last < 0) return;
  if (finds_scales) {
    const ScaleRule<V> rule = job.chooser.rule();
    QFAST_UNROLL
    for (int j = 0; j < blocks; ++j) {
      const int64_t block = tile.scale() + j * job.tiles.axes[0].stride.scale;
      const Factors<V> f =
          job.chooser.choose(rule, amax.at[j], block, tile.lane == 0 && j < tile.width);
      before.at[j] = f.before, after.at[j] = f.after;
    }
  } else if (job.scales.before) {
    before = job.steps.template read_scales<blocks>(job.scales.before, tile.scale(), tile.width);
    after = job.steps.template read_scales<blocks>(job.scales.after, tile.scale(), tile.width);
  }

  for (int pack = last; pack >= 0; pack -= tile.group) {
    const Place place = tile.place(pack);
    if (pack != last) x = job.steps.read_pack(place);
    job.steps.finish_pack(x, place, before, after);
  }
}

}  // namespace

void round_tiles(const Job& job, const Tiles& tiles, const char* tensor_amax) {
  with_lanes(job.plan, [&](auto lane) {
    using V = decltype(lane);
    const General<V> general{Steps<V>(job, tiles.axes[0].stride), Chooser<V>(job, tensor_amax),
                             job.scales, tiles};
    launch(tiles.across ? general_kernel<V, true> : general_kernel<V, false>,
           tiles.count << tiles.group_bits, general, job.stream);
  });
}

}  // namespace qfast::gpu
