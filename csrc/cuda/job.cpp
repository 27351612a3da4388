// Chooses the kernels for a call.
#include "cuda/kernels.h"
#include "cuda/launch.h"

namespace qfast::gpu {
namespace {

bool is_dense(const Job& job) {
  const Program& plan = job.plan;
  const Offsets& stride = job.layout[0].stride;
  const int64_t bytes = bytes_of(plan.staged);
  const bool plain = plan.scaling.rule == Rule::none && !plan.has_table() && !plan.stores &&
                     !plan.input_code_bytes && !plan.output_code_bytes;
  const bool in_order =
      !is_stochastic(plan.rounding.mode) || (!job.noise.data && stride.noise == 1);
  return plain && in_order && plan.input == plan.staged && plan.output == plan.staged &&
         job.layout.ndim() == 1 && stride.src == bytes && stride.dst == bytes;
}

// The job has no blocks to find scales for.
void round_elements(const Job& job) {
  if (is_lean(job)) return round_lean(job, nullptr);
  is_dense(job) ? round_dense(job) : round_tiles(job, Tiles::of_packs(job.layout), nullptr);
}

// Scratch memory holds the tensor's amax. For two passes, each block's amax and factors follow.
void round_blocks(const Job& job) {
  const Tiles tiles = Tiles::of_blocks(job.layout);
  const int64_t bytes = bytes_of(job.plan.staged), array = job.blocks * bytes;
  const bool two_level = job.plan.has_tensor_scale();
  if (two_level || !tiles.hold_blocks) {
    check(cudaMemsetAsync(job.scratch, 0, bytes + (tiles.hold_blocks ? 0 : array), job.stream));
  }
  char* tensor_amax = two_level ? job.scratch : nullptr;
  if (two_level) raise_tensor_amax(job, true, tensor_amax);
  if (is_lean(job)) return round_lean(job, tensor_amax);
  if (tiles.hold_blocks) return round_tiles(job, tiles, tensor_amax);

  char *maxima = job.scratch + bytes, *before = maxima + array, *after = before + array;
  job.blocks == 1 ? raise_tensor_amax(job, false, maxima) : raise_maxima(job, tiles, false, maxima);
  choose_factors(job, maxima, tensor_amax, before, after);
  Job scaled = job;
  scaled.scales = {before, after};
  scaled.blocks = 0;
  round_elements(scaled);
}

}  // namespace

int64_t scratch_bytes(const Program& plan, const Layout& layout, int64_t blocks) {
  if (blocks == 0 || layout.count() == 0) return 0;
  const bool one_pass = Tiles::of_blocks(layout).hold_blocks;
  return (one_pass ? plan.has_tensor_scale() : 1 + 3 * blocks) * bytes_of(plan.staged);
}

void run(const Job& job) {
  if (job.layout.count() == 0) return;
  check_memory(job);
  job.blocks > 0 ? round_blocks(job) : round_elements(job);
}

}  // namespace qfast::gpu
