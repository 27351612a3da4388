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

bool needs_survey(const Program& plan) {
  return plan.scaling.rule == Rule::minmax || plan.trials.length > 0;
}

// Scratch memory starts with room for the tensor's amax.
constexpr int64_t amax_bytes = 8;

// After that it holds each block's amax, and then its factors.
Scales factors_from_maxima(const Job& job, const Tiles& tiles, const char* tensor_amax) {
  const int64_t array = job.blocks * bytes_of(job.plan.staged);
  char *maxima = job.scratch + amax_bytes, *before = maxima + array, *after = before + array;
  job.blocks == 1 ? raise_tensor_amax(job, false, maxima) : raise_maxima(job, tiles, false, maxima);
  choose_factors(job, maxima, tensor_amax, before, after);
  return {before, after};
}

void round_blocks(const Job& job) {
  const Tiles tiles = Tiles::of_blocks(job.layout);
  const bool surveys = needs_survey(job.plan);
  const bool finds_amax = job.plan.has_tensor_scale() && !job.gives_tensor_scale();
  const int64_t maxima = surveys || tiles.hold_blocks ? 0 : job.blocks * bytes_of(job.plan.staged);
  if (finds_amax || maxima > 0) {
    check(cudaMemsetAsync(job.scratch, 0, amax_bytes + maxima, job.stream));
  }
  char* tensor_amax = finds_amax ? job.scratch : nullptr;
  if (finds_amax) raise_tensor_amax(job, true, tensor_amax);
  if (is_lean(job)) return round_lean(job, tensor_amax);
  if (tiles.hold_blocks && !surveys) return round_tiles(job, tiles, tensor_amax);

  Job scaled = job;
  scaled.scales = surveys ? survey_blocks(job, tensor_amax, job.scratch + amax_bytes)
                          : factors_from_maxima(job, tiles, tensor_amax);
  scaled.blocks = 0;
  round_elements(scaled);
}

}  // namespace

int64_t scratch_bytes(const Job& job) {
  if (job.blocks == 0 || job.layout.count() == 0) return 0;
  const bool surveys = needs_survey(job.plan);
  if (surveys ? is_lean(job) : Tiles::of_blocks(job.layout).hold_blocks) {
    return job.plan.has_tensor_scale() ? amax_bytes : 0;
  }
  return amax_bytes + (surveys ? survey_bytes(job) : 3 * job.blocks * bytes_of(job.plan.staged));
}

void run(const Job& job) {
  if (job.layout.count() == 0) return;
  check_memory(job);
  job.blocks > 0 ? round_blocks(job) : round_elements(job);
}

}  // namespace qfast::gpu
