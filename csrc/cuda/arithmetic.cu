// Arithmetic, with a thread for each element of the result.
#include "core/arithmetic/settle.h"
#include "cuda/draws.cuh"
#include "cuda/kernels.h"
#include "cuda/rounding.cuh"

namespace qfast::gpu {
namespace {

struct Source {
  const char* data;  // null past the last operand
  DType dtype;
  int ndim;
  struct {
    int64_t size, stride, noise;
  } dims[Tiles::max_dims];

  QFAST_DEVICE Offsets at(int64_t index) const {
    Offsets found{};
    QFAST_ROLLED
    for (int d = 0; d < ndim; ++d) {
      const int64_t outer = d + 1 < ndim ? index / dims[d].size : 0;
      found.add({dims[d].stride, 0, dims[d].noise, 0}, index - outer * dims[d].size);
      index = outer;
    }
    return found;
  }

  QFAST_DEVICE uint64_t read(int64_t offset) const {
    if (dtype == DType::float64) return *reinterpret_cast<const uint64_t*>(data + offset);
    if (dtype == DType::float32)
      return widen<Binary32>(uint64_t{*reinterpret_cast<const uint32_t*>(data + offset)});
    const uint64_t half = *reinterpret_cast<const uint16_t*>(data + offset);
    return dtype == DType::float16 ? widen<Binary16>(half) : widen<Binary32>(half << 16);
  }
};

struct ArithmeticArguments {
  Arithmetic how;
  Source sources[3];
  Randomness random;
  Rounding<uint64_t> rounding, storing;
  TableLayout table;
  const char* arrays;
  bool stores;
  DType output;
  char* dst;
  int64_t count;
  bool* accepted;
};

QFAST_DEVICE uint32_t word_for(const Randomness& random, int64_t at) {
  const Noise& noise = random.noise;
  if (!noise.data) return word_at(random.current_key(), noise.offset + at);
  return with_unsigned(noise.bytes, [&](auto zero) {
    return random.word_of(*reinterpret_cast<const decltype(zero)*>(noise.data + at));
  });
}

QFAST_DEVICE uint64_t rounded(const ArithmeticArguments& job, uint64_t x, uint32_t word) {
  return job.table.exists() ? in_table(x, word, job.rounding, job.table, job.arrays)
                            : round_by_slow_path(x, word, job.rounding);
}

// Called, so that its numbers in local memory cost the usual path nothing.
QFAST_CALLED uint64_t settled(const ArithmeticArguments& job, uint64_t a, uint64_t b, uint64_t c,
                              uint32_t word) {
  const uint64_t operands[] = {a, b, c};
  const Table table =
      job.table.exists() ? job.table.in(job.arrays) : Table{-1, false, nullptr, nullptr, nullptr};
  bool refused = false;
  const uint64_t x = settle(job.how, operands, word, job.rounding, table, refused);
  if (refused && job.accepted) *job.accepted = false;
  return x;
}

__global__ __launch_bounds__(threads) void arithmetic_kernel(
    const ArithmeticArguments __grid_constant__ job) {
  const int64_t index = thread_index();
  if (index >= job.count) return;
  const Offsets first = job.sources[0].at(index);
  const auto other = [&](const Source& from) {
    return from.data ? from.read(from.at(index).src) : 0;
  };
  const uint64_t a = job.sources[0].read(first.src), b = other(job.sources[1]),
                 c = other(job.sources[2]);
  const uint32_t word = is_stochastic(job.rounding.mode) ? word_for(job.random, first.noise) : 0;

  const Pair<uint64_t> ends = ends_of(
      job.how, with_constant<Operation::add, Operation::tanh>(job.how.operation, [&](auto o) {
        return enclose<decltype(o)::value>(job.how, a, b, c);
      }));
  uint64_t y = rounded(job, ends.low, word);
  if (ends.low != ends.high && ((ends.low ^ ends.high) >> 63 || rounded(job, ends.high, word) != y))
    y = rounded(job, settled(job, a, b, c, word), word);
  if (job.stores) y = round_by_slow_path(y, 0, job.storing);

  if (job.output == DType::float64) {
    reinterpret_cast<uint64_t*>(job.dst)[index] = y;
  } else if (job.output == DType::float32) {
    reinterpret_cast<uint32_t*>(job.dst)[index] = static_cast<uint32_t>(narrow<Binary32>(y));
  } else {
    const uint64_t half =
        job.output == DType::float16 ? narrow<Binary16>(y) : narrow<Binary32>(y) >> 16;
    reinterpret_cast<uint16_t*>(job.dst)[index] = static_cast<uint16_t>(half);
  }
}

}  // namespace

void compute(const Computation& computation, const Plan& plan, const Buffers& buffers,
             cudaStream_t stream) {
  const Randomness random{computation.noise, buffers.key, 32 - static_cast<int>(plan.random_bits)};
  ArithmeticArguments job{computation.how,
                          {},
                          random,
                          plan.rounding,
                          plan.storing,
                          plan.element_table,
                          buffers.table,
                          plan.stores != 0,
                          plan.output,
                          computation.dst,
                          computation.layout().count(),
                          buffers.accepted};
  for (size_t i = 0; i < computation.inputs.size(); ++i) {
    const auto& [data, dtype, layout] = computation.inputs[i];
    if (layout.ndim() > Tiles::max_dims)
      throw std::invalid_argument("a CUDA tensor may have 25 dimensions that cannot be merged");
    job.sources[i] = {data, dtype, layout.ndim(), {}};
    for (int d = 0; d < layout.ndim(); ++d)
      job.sources[i].dims[d] = {layout[d].size, layout[d].stride.src, layout[d].stride.noise};
  }
  launch(arithmetic_kernel, job.count, job, stream);
}

}  // namespace qfast::gpu
