// Takes each chunk through the steps of core/arithmetic/enclose.h: in float32 if that settles all
// of its elements, and otherwise in float64.
#include "cpu/arithmetic.h"

#include <optional>

#define QFAST_ISA scalar
#include "core/arithmetic/settle.h"
#include "cpu/stage.h"

namespace qfast {
namespace {

struct alignas(cache_line) Buffer {
  uint64_t words[chunk];

  char* bytes() { return reinterpret_cast<char*>(words); }
};

// Exactly, by way of `spare`. The dtypes differ.
void convert(const Kernels& kernels, DType from, DType to, const char* src, char* dst, char* spare,
             int64_t count) {
  if (from != DType::float32) {
    char* singles = to == DType::float32 ? dst : spare;
    kernels.to_float32(from, src, singles, count);
    src = singles;
  }
  if (to != DType::float32) kernels.from_float32(to, src, dst, count);
}

class Reader {
 public:
  Reader(const Input& input, int64_t begin) : input_(input), cursor_(input.layout, begin) {}

  const Cursor& cursor() const { return cursor_; }
  void skip(int64_t count) { cursor_.skip(count); }

  // The next `count` elements, padded to a whole granule.
  const char* read(const Kernels& kernels, DType working, int64_t count, Buffer (&spare)[2]) {
    const int64_t bytes = bytes_of(input_.dtype), stride = input_.layout[0].stride.src;
    const bool in_run = count <= cursor_.left_in_run(), converts = input_.dtype != working;
    const char* src = input_.data + cursor_.at().src;
    // A number is spread out once.
    const std::tuple spread{stride == 0 && in_run ? src : nullptr, working, count};
    if (std::get<0>(spread) && spread == held_) return buffer_.bytes();
    held_ = spread;
    if (stride != bytes || !in_run || count % granule != 0) {
      char* gathered = (converts ? spare[0] : buffer_).bytes();
      Cursor(cursor_).walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
        copy_strided(bytes, input_.data + at.src, stride, gathered + done * bytes, bytes, length);
      });
      std::memset(gathered + count * bytes, 0, (whole_granules(count) - count) * bytes);
      src = gathered;
    }
    if (!converts) return src;
    convert(kernels, input_.dtype, working, src, buffer_.bytes(), spare[1].bytes(),
            whole_granules(count));
    return buffer_.bytes();
  }

 private:
  const Input& input_;
  Cursor cursor_;
  std::tuple<const char*, DType, int64_t> held_{};
  Buffer buffer_;
};

class Worker {
 public:
  Worker(const Kernels& kernels, const Computation& job, const Program& wide, const Program* narrow,
         int64_t begin)
      : kernels_(kernels),
        job_(job),
        wide_(wide),
        narrow_(narrow),
        noise_(kernels, job.noise, job.layout(), static_cast<int>(wide.random_bits)) {
    for (size_t i = 0; i < job.inputs.size(); ++i) readers_[i].emplace(job.inputs[i], begin);
  }

  // Returns false if a result was refused.
  bool run(int64_t end) {
    for (const Cursor& cursor = readers_[0]->cursor(); cursor.position() < end;) {
      count_ = std::min(end - cursor.position(), chunk), padded_ = whole_granules(count_);
      dst_ = job_.dst + cursor.position() * wide_.output_bytes();
      words_ = is_stochastic(wide_.rounding.mode) ? noise_.read(cursor, count_) : nullptr;
      if (narrow_ && enclose(DType::float32)) {
        finish(*narrow_);
      } else {
        if (!enclose(DType::float64)) settle_open_results();
        finish(wide_);
      }
      for (size_t i = 0; i < job_.inputs.size(); ++i) readers_[i]->skip(count_);
    }
    return !refused_;
  }

 private:
  bool enclose(DType working) {
    for (size_t i = 0; i < 3; ++i)
      operands_[i] =
          readers_[i] ? readers_[i]->read(kernels_, working, count_, spare_) : operands_[0];
    const EncloseLoop loop = kernels_.enclose_loop(job_.how.operation, working);
    return loop(job_.how, operands_, lo_.bytes(), hi_.bytes(), padded_);
  }

  void round(const Program& plan, const char* src, char* dst) {
    const Run run{src, dst, words_, padded_, false, 0};
    if (plan.has_table()) {
      kernels_.table_loop(plan.rounding.mode, plan.staged)(plan.table, plan.rounding, run);
    } else {
      kernels_.round_loop(plan.rounding.shape, plan.rounding.mode, plan.staged)(plan.rounding, run);
    }
  }

  // Puts a number that rounds rightly in the place of each `lo` that may not.
  void settle_open_results() {
    round(wide_, lo_.bytes(), spare_[0].bytes());
    round(wide_, hi_.bytes(), spare_[1].bytes());
    for (int64_t i = 0; i < count_; ++i) {
      const uint64_t unknown = (lo_.words[i] ^ hi_.words[i]) >> 63;
      if (!(unknown | (spare_[0].words[i] ^ spare_[1].words[i]))) continue;
      uint64_t operands[3];
      for (int j = 0; j < 3; ++j) operands[j] = scalar::load<uint64_t>(operands_[j] + 8 * i);
      lo_.words[i] = scalar::settle(job_.how, operands, words_ ? words_[i] : 0, wide_.rounding,
                                    wide_.table, refused_);
    }
  }

  // Rounds each `lo` to the output.
  void finish(const Program& plan) {
    char* last = count_ == padded_ ? dst_ : spare_[0].bytes();
    char* rounded = plan.output == plan.staged ? last : lo_.bytes();
    round(plan, lo_.bytes(), rounded);
    if (plan.stores) {
      const Run run{rounded, rounded, nullptr, padded_, false, 0};
      kernels_.round_loop(plan.storing.shape, plan.storing.mode, plan.staged)(plan.storing, run);
    }
    if (rounded != last)
      convert(kernels_, plan.staged, plan.output, rounded, last, spare_[1].bytes(), padded_);
    if (last != dst_) std::memcpy(dst_, last, count_ * plan.output_bytes());
  }

  const Kernels& kernels_;
  const Computation& job_;
  const Program& wide_;
  const Program* const narrow_;
  NoiseReader noise_;
  std::optional<Reader> readers_[3];
  bool refused_ = false;
  // The chunk.
  int64_t count_, padded_;
  const char* operands_[3];
  const uint32_t* words_;
  char* dst_;
  Buffer lo_, hi_, spare_[2];
};

}  // namespace

bool compute(const Kernels& kernels, const Computation& computation, const Program& wide,
             const Program* narrow) {
  if (narrow && narrow->staged != DType::float32) narrow = nullptr;
  for (const Input& input : computation.inputs) {
    if (input.dtype == DType::float64) narrow = nullptr;
  }
  const int64_t count = computation.layout().count();
  advise_huge_pages(computation.dst, count * wide.output_bytes());
  std::atomic<bool> refused{false};
  for_ranges(count, parallel_grain / 2, [&](int64_t begin, int64_t end) {
    const DefaultFloatingPoint guard(true);
    if (!Worker(kernels, computation, wide, narrow, begin).run(end)) refused = true;
  });
  return !refused;
}

}  // namespace qfast
