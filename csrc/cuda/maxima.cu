// The first pass, for a tensor scale and for blocks too large for one thread group.
#include "cuda/groups.cuh"
#include "cuda/kernels.h"
#include "cuda/scales.cuh"
#include "cuda/words.cuh"

namespace qfast::gpu {
namespace {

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

struct RunAmax {
  const char* src;
  unsigned* amax;
  uint32_t vectors, last_block;
  bool finite_only;
};

constexpr int vectors_per_thread = 8;

// The amax of one run of whole vectors. It goes from the end to the start, so that what the second
// pass reads first may still be in the cache.
template <DType dtype>
__global__ __launch_bounds__(threads) void amax_kernel(const RunAmax __grid_constant__ job) {
  const uint32_t first =
      (job.last_block - blockIdx.x) * (threads * vectors_per_thread) + threadIdx.x;
  const auto read = [&](int k) { return read_words(job.src, first + k * threads, job.vectors); };
  const auto x =
      each(Pack<Words, vectors_per_thread>{}, [&](const Words&, int k) { return read(k); });
  uint32_t largest = 0;
  QFAST_UNROLL
  for (const Words& words : x.at)
    largest = larger_magnitudes<dtype>(largest, largest_magnitudes<dtype>(words));
  Pack<uint32_t, 1> amax{};
  raise_to(amax, values_in<dtype>(Pack<uint32_t, 1>{largest}), false);
  if (QFAST_RARELY(amax.at[0] >= Binary32::infinity)) {
    amax = {};
    QFAST_ROLLED
    for (int k = 0; k < vectors_per_thread; ++k)
      raise_to(amax, values_in<dtype>(read(k)), job.finite_only);
  }
  share_maxima(amax, threads);
  if (threadIdx.x == 0) atomicMax(job.amax, amax.at[0]);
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

void raise_tensor_amax(const Job& job, bool finite_only, char* amax) {
  const Layout whole = job.layout.as_one_block();
  const int64_t bytes = bytes_of(job.plan.input);
  if (job.plan.staged == DType::float64 ||
      !is_whole_vectors(whole, job.src, &Offsets::src, bytes)) {
    return raise_maxima(job, Tiles::of_blocks(whole), finite_only, amax);
  }
  const int64_t vectors = whole.count() * bytes / vector_bytes;
  const int64_t blocks = ceil_div(vectors, threads * vectors_per_thread);
  const RunAmax run{job.src, reinterpret_cast<unsigned*>(amax), static_cast<uint32_t>(vectors),
                    static_cast<uint32_t>(blocks - 1), finite_only};
  with_constant<DType::float16, DType::float32>(job.plan.input, [&](auto dtype) {
    launch(amax_kernel<decltype(dtype)::value>, blocks * threads, run, job.stream);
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
