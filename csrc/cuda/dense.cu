// The kernel for the commonest call, which should run as fast as a copy.
#include "cuda/draws.cuh"
#include "cuda/kernels.h"
#include "cuda/rounding.cuh"

namespace qfast::gpu {
namespace {

// A pack is one 128-bit vector, and a warp's packs are side by side. A thread loads several before
// it rounds any, since bandwidth depends on how many loads are in flight.
template <DType dtype>
constexpr int packs_per_thread = bytes_of(dtype) == 2 ? 2 : 4;

template <DType dtype>
using LanesOf = std::conditional_t<dtype == DType::float64, uint64_t, uint32_t>;

template <class V>
struct Dense {
  const char* src;
  char* dst;
  int64_t count;
  int64_t packs;        // from the output's first 16-byte boundary on. The last may be short
  int64_t whole_tiles;  // thread blocks whose packs are all whole, and aligned in the input too
  int head;             // elements before that boundary, which count as one more pack at the end
  Randomness random;
  Rounding<V> rounding;
};

template <DType dtype, bool stochastic>
__global__ __launch_bounds__(threads, 3) void dense_kernel(
    const Dense<LanesOf<dtype>> __grid_constant__ job) {
  using V = LanesOf<dtype>;
  using T = Bits<dtype>;
  constexpr int n = vector_bytes / sizeof(T), depth = packs_per_thread<dtype>;
  const bool whole = blockIdx.x < job.whole_tiles;
  const int64_t first_pack = int64_t{blockIdx.x} * (threads * depth) + threadIdx.x;
  const auto inner = [&](int k) { return job.head + (first_pack + k * threads) * n; };
  const auto start = [&](int k) { return first_pack + k * threads < job.packs ? inner(k) : 0; };
  const auto length = [&](int k) -> int {
    const int64_t pack = first_pack + k * threads, left = job.count - inner(k);
    return pack < job.packs ? (left < n ? static_cast<int>(left) : n)
                            : (pack == job.packs ? job.head : 0);
  };

  Pack<T, n> raw[depth];
  if (whole) {
    QFAST_UNROLL
    for (int k = 0; k < depth; ++k) raw[k] = read_vectors<T, n>(job.src + inner(k) * sizeof(T));
  } else {
    QFAST_UNROLL
    for (int k = 0; k < depth; ++k) {
      raw[k] = read_each<T, n>({job.src + start(k) * sizeof(T), sizeof(T), length(k)});
    }
  }

  Pack<V, n * depth> x;
  Pack<uint32_t, n * depth> words{};
  const uint64_t key = stochastic ? job.random.current_key() : 0;
  QFAST_UNROLL
  for (int k = 0; k < depth; ++k) {
    Pack<uint32_t, n> drawn{};
    if (stochastic) drawn = consecutive_words<n>(key, job.random.noise.offset + start(k));
    QFAST_UNROLL
    for (int j = 0; j < n; ++j) {
      x.at[k * n + j] = to_working<V, dtype>(raw[k].at[j]);
      words.at[k * n + j] = drawn.at[j];
    }
  }
  round_pack<stochastic ? Mode::stochastic : Mode::nearest_even,
             stochastic ? Mode::stochastic_c : Mode::to_odd>(x, words, job.rounding);

  const auto result = [&](int k) {
    return each(raw[k], [&](T, int j) { return from_working<dtype>(x.at[k * n + j]); });
  };
  if (whole) {
    QFAST_UNROLL
    for (int k = 0; k < depth; ++k) write_vectors(job.dst + inner(k) * sizeof(T), result(k));
  } else {
    QFAST_UNROLL
    for (int k = 0; k < depth; ++k) {
      write({job.dst + start(k) * sizeof(T), sizeof(T), length(k)}, result(k));
    }
  }
}

template <DType dtype>
void launch_dense(const Job& job) {
  using V = LanesOf<dtype>;
  constexpr int64_t bytes = bytes_of(dtype), n = vector_bytes / bytes;
  constexpr int64_t tile = threads * packs_per_thread<dtype>;
  const auto src = reinterpret_cast<uintptr_t>(job.src), dst = reinterpret_cast<uintptr_t>(job.dst);
  const int64_t count = job.layout.count();
  const int64_t head = std::min<int64_t>((0 - dst) % vector_bytes / bytes, count);
  const Dense<V> dense{job.src,
                       job.dst,
                       count,
                       ceil_div(count - head, n),
                       (src - dst) % vector_bytes == 0 ? (count - head) / n / tile : 0,
                       static_cast<int>(head),
                       {job.noise, job.key, 0},
                       broadcast<V>(job.plan.rounding)};
  const int64_t tiles = ceil_div(dense.packs + (head > 0), tile);
  launch(
      is_stochastic(dense.rounding.mode) ? dense_kernel<dtype, true> : dense_kernel<dtype, false>,
      tiles * threads, dense, job.stream);
}

}  // namespace

void round_dense(const Job& job) {
  with_constant<DType::float16, DType::float64>(
      job.plan.staged, [&](auto dtype) { launch_dense<decltype(dtype)::value>(job); });
}

std::string unusable_reason() {
  cudaFuncAttributes attributes;
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, dense_kernel<DType::float32, false>);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace qfast::gpu
