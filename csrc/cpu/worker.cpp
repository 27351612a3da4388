// One thread's share of a job: it takes each chunk through the kernels, in order.
#include <algorithm>

#include "cpu/scale_reader.h"
#include "cpu/stage.h"

namespace qfast {
namespace {

class Worker {
 public:
  Worker(const Job& job, int64_t begin)
      : job_(job),
        plan_(job.plan),
        scaled_(plan_.scaling.rule != Rule::none),
        loop_(plan_.has_table() ? nullptr : loop_for(plan_.rounding)),
        cursor_(job.layout, begin),
        noise_(job.kernels, job.noise, job.layout, static_cast<int>(plan_.random_bits)),
        scales_(job),
        stage_(job) {}

  void run(int64_t end) {
    const bool direct = stage_.reads_directly() && results_are_final() &&
                        job_.layout[0].stride.dst == plan_.output_bytes();
    while (cursor_.position() < end) {
      const int64_t left = end - cursor_.position();
      if (direct) {
        round_run(std::min(left, cursor_.left_in_run()));
      } else {
        round_staged(std::min(left, chunk));
      }
    }
  }

 private:
  bool results_are_final() const {
    return plan_.output == plan_.staged && !plan_.stores && !plan_.output_code_bytes;
  }

  RoundLoop loop_for(const Rounding<uint64_t>& rounding) const {
    return job_.kernels.round_loop(rounding.shape, rounding.mode, plan_.staged);
  }

  // A contiguous run goes straight from the input to the output, but for its ragged ends.
  void round_run(int64_t count) {
    const int64_t bytes = plan_.output_bytes();
    const auto address = reinterpret_cast<uintptr_t>(job_.dst + cursor_.at().dst);
    const int64_t gap = (0 - address) % cache_line;
    // Starting at the next cache line would put a run out of step with its blocks.
    const bool stream = job_.stream && (scaled_ ? gap == 0 : gap % bytes == 0);
    const int64_t head = stream ? std::min(gap / bytes, count) : 0;
    if (head > 0) round_staged(head);
    const int64_t most = scaled_ || is_stochastic(plan_.rounding.mode) ? chunk : count;
    for (count -= head; count >= granule;) {
      const int64_t length = std::min(count, most) / granule * granule;
      round(job_.src + cursor_.at().src, job_.dst + cursor_.at().dst, length, stream);
      cursor_.advance(length);
      count -= length;
    }
    if (count > 0) round_staged(count);
  }

  void round_staged(int64_t count) {
    const char* src = plan_.input == plan_.staged && !plan_.input_code_bytes
                          ? stage_.source(cursor_, count)
                          : nullptr;
    if (!src) stage_.gather(cursor_, count), src = stage_.data();
    if (char* dst = results_are_final() ? stage_.destination(cursor_, count) : nullptr) {
      round(src, dst, count, job_.stream && reinterpret_cast<uintptr_t>(dst) % cache_line == 0);
    } else {
      round(src, stage_.data(), count, false);
      if (plan_.stores) round_in_stage(plan_.storing, count);
      stage_.scatter(cursor_, count);
    }
    cursor_.skip(count);
  }

  void round_in_stage(const Rounding<uint64_t>& rounding, int64_t count) {
    loop_for(rounding)(rounding,
                       {stage_.data(), stage_.data(), nullptr, whole_granules(count), false, 0});
  }

  // The elements from the cursor on, which lie at `src`.
  void round(const char* src, char* dst, int64_t count, bool stream) {
    const uint32_t* words =
        is_stochastic(plan_.rounding.mode) ? noise_.read(cursor_, count) : nullptr;
    const auto ahead =
        reinterpret_cast<uintptr_t>(job_.src) + cursor_.at().src + job_.prefetch_bytes;
    const Run run{src, dst, words, whole_granules(count), stream, ahead};
    if (!scaled_) {
      round_elements(run);
    } else if (!round_fused(run, count)) {
      round_in_steps(run, count);
    }
  }

  void round_elements(const Run& run) {
    if (loop_) {
      loop_(plan_.rounding, run);
    } else {
      job_.kernels.table_loop(plan_.rounding.mode, plan_.staged)(plan_.table, plan_.rounding, run);
    }
  }

  bool round_fused(const Run& run, int64_t count) {
    const Scales& scales = job_.scales;
    const bool common = loop_ && plan_.staged == DType::float32 &&
                        plan_.rounding.shape == Shape::grid && !plan_.scaling.guarded &&
                        !scales.zero_point && !plan_.input_code_bytes && !plan_.output_code_bytes;
    const Spread before = common ? scales_.find(scales.before, cursor_, count) : Spread{};
    if (!before.data) return false;
    const FusedLoop loop =
        job_.kernels.fused_loop(plan_.rounding.mode, plan_.scaling.divides(), before.shift);
    if (loop)
      loop(plan_.rounding, plan_.scaling, before, scales.after + (before.data - scales.before),
           run);
    return loop != nullptr;
  }

  void round_in_steps(const Run& run, int64_t count) {
    const ScaleLoops& loops = job_.kernels.scale_loops(plan_.staged);
    const Scales& scales = job_.scales;
    const auto spread = [&](const char* array) { return scales_.read(array, cursor_, count); };
    char* q = stage_.data();
    // Codes that are being read need no dividing, and those being written no multiplying.
    const bool divides = !plan_.input_code_bytes, multiplies = !plan_.output_code_bytes;
    if (divides) loops.divide(plan_.scaling, spread(scales.before), run.src, q, run.count);
    // A block's own zero point is added before rounding, and a given one after.
    const bool own = plan_.scaling.rule == Rule::minmax;
    if (divides && own) loops.shift(plan_.scaling, spread(scales.zero_point), false, q, run.count);
    round_elements({q, q, run.words, run.count, false, run.ahead});
    if (divides && scales.zero_point && !own) {
      loops.shift(plan_.scaling, spread(scales.zero_point), false, q, run.count);
      round_in_stage(plan_.shifted, count);
    }
    if (!multiplies) return;
    if (scales.zero_point)
      loops.shift(plan_.scaling, spread(scales.zero_point), true, q, run.count);
    loops.multiply(plan_.scaling, spread(scales.after), q, run.dst, run.count, run.stream);
  }

  const Job& job_;
  const Program& plan_;
  const bool scaled_;
  const RoundLoop loop_;
  Cursor cursor_;
  NoiseReader noise_;
  ScaleReader scales_;
  Stage stage_;
};

}  // namespace

void round_range(const Job& job, int64_t begin, int64_t end) { Worker(job, begin).run(end); }

}  // namespace qfast
