#include "cpu/job.h"

#include <optional>

#include "cpu/transpose.h"

namespace qfast {

// An output this large would only push the input out of the cache, so it bypasses the cache. That
// also saves reading each line before it is overwritten.
constexpr int64_t streaming_bytes = 16 << 20;

#if defined(__GNUC__)
#define QFAST_UNROLL_8 _Pragma("GCC unroll 8")
#else
#define QFAST_UNROLL_8
#endif

namespace {

// With no scales, a code of one byte has one result. So only the 256 go through the kernels.
void decode_bytes(const Job& job) {
  const int64_t bytes = job.plan.output_bytes();
  uint8_t codes[256];
  std::iota(codes, codes + 256, 0);
  char results[256 * 8];
  const Operands every{reinterpret_cast<const char*>(codes), results, {}, {}};
  run(job.kernels, job.plan, Layout(256, {1, bytes, 0, 0}), every);
  for_ranges(job.layout.count(), parallel_grain, [&](int64_t begin, int64_t end) {
    with_unsigned(bytes, [begin, end, &results, src = job.src, dst = job.dst](auto zero) {
      // Rolled up, so short a loop runs at half speed if it happens to straddle a cache line.
      QFAST_UNROLL_8
      for (int64_t i = begin; i < end; ++i) {
        std::memcpy(dst + i * sizeof zero, results + static_cast<uint8_t>(src[i]) * sizeof zero,
                    sizeof zero);
      }
    });
    if (!job.byte_values->accepts(job.src + begin, end - begin)) job.refused = true;
  });
}

}  // namespace

bool run(const Kernels& kernels, const Program& plan, const Layout& layout,
         const Operands& operands) {
  if (layout.count() == 0) return true;
  check_memory(operands);
  const int64_t bytes = layout.count() * plan.output_bytes();
  if (operands.fresh) advise_huge_pages(operands.dst, bytes);
  const bool same_dtype =
      plan.input == plan.output && !plan.input_code_bytes && !plan.output_code_bytes;
  if (const int dim = same_dtype ? transposed_dim(layout, plan.input_bytes()) : 0) {
    Operands in_place = operands;
    in_place.src = operands.dst;
    return run(kernels, plan,
               copy_transposed(layout, dim, plan.input_bytes(), operands.src, operands.dst),
               in_place);
  }
  std::optional<ByteValues> byte_values;
  if (plan.input_code_bytes == 1 && layout.count() >= ByteValues::fewest_elements) {
    byte_values.emplace(kernels, plan);
  }
  // Lines that were just read, or just zeroed by the system, are in the cache already.
  const bool stream = bytes >= streaming_bytes && !operands.fresh && operands.src != operands.dst;
  std::atomic<bool> refused{false};
  const Job job{operands, kernels,           plan,    layout,
                stream,   prefetch_distance, refused, byte_values ? &*byte_values : nullptr};
  const bool plain_bytes = byte_values && plan.scaling.rule == Rule::none &&
                           layout.is_dense(&Offsets::src, 1) &&
                           layout.is_dense(&Offsets::dst, plan.output_bytes());
  (plain_bytes ? decode_bytes : operands.blocks > 0 ? round_blocks : round_all)(job);
  return !refused;
}

void round_all(const Job& job) {
  for_ranges(job.layout.count(), parallel_grain, [&](int64_t begin, int64_t end) {
    const DefaultFloatingPoint guard(job.plan.scaling.rule != Rule::none || job.plan.has_table());
    round_range(job, begin, end);
    if (job.stream) job.kernels.fence();
  });
}

}  // namespace qfast
