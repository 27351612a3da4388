#include "cpu/job.h"

namespace qfast {

// An output this large would only push the input out of the cache, so it bypasses the cache. That
// also saves reading each line before it is overwritten.
constexpr int64_t streaming_bytes = 16 << 20;

bool run(const Kernels& kernels, const Program& plan, const Layout& layout,
         const Operands& operands) {
  if (layout.count() == 0) return true;
  check_memory(operands);
  const int64_t bytes = layout.count() * plan.output_bytes();
  if (operands.fresh) advise_huge_pages(operands.dst, bytes);
  // Lines that were just read, or just zeroed by the system, are in the cache already.
  const bool stream = bytes >= streaming_bytes && !operands.fresh && operands.src != operands.dst;
  std::atomic<bool> refused{false};
  const Job job{operands, kernels, plan, layout, stream, prefetch_distance, refused};
  (operands.blocks > 0 ? round_blocks : round_all)(job);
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
