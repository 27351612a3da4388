#include "cpu/quantize.h"

#include <cstring>

#include "cpu/system.h"

namespace qfast {
namespace {

// Below this many elements, waking another thread costs more than it saves.
constexpr int64_t parallel_grain = 20 * block;

// An output this large would only push the input out of the cache, so it bypasses the cache. That
// also saves reading each line before it is overwritten.
constexpr int64_t streaming_bytes = 16 << 20;

// Shorter runs are gathered into blocks, to spread the cost of starting a loop.
constexpr int64_t shortest_direct_run = 256;

template <int64_t bytes>
void copy_each(const char* src, int64_t src_stride, char* dst, int64_t dst_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(dst + i * dst_stride, src + i * src_stride, bytes);
}

void copy(DType dtype, const char* src, int64_t src_stride, char* dst, int64_t dst_stride,
          int64_t count) {
  const int64_t bytes = bytes_of(dtype);
  if (src_stride == bytes && dst_stride == bytes) {
    std::memcpy(dst, src, count * bytes);
  } else {
    const auto each = bytes == 2 ? copy_each<2> : bytes == 4 ? copy_each<4> : copy_each<8>;
    each(src, src_stride, dst, dst_stride, count);
  }
}

// One thread's share of a job.
class Worker {
 public:
  Worker(const Job& job, int64_t begin)
      : job_(job),
        plan_(job.plan),
        stride_(job.layout[0].stride),
        loop_(loop_for(plan_.rounding)),
        cursor_(job.layout, begin),
        noise_(job.kernels, job.noise, job.layout, static_cast<int>(plan_.random_bits)) {}

  void run(int64_t end) {
    const int64_t bytes = bytes_of(plan_.output);
    const bool direct = plan_.input == plan_.work && plan_.output == plan_.work && !plan_.stores &&
                        stride_.src == bytes && stride_.dst == bytes &&
                        (job_.layout.ndim() == 1 || job_.layout[0].size >= shortest_direct_run);
    // Lines that were just read, or just zeroed by the system, are in the cache already.
    const bool large = job_.layout.count() * bytes >= streaming_bytes;
    const bool stream = direct && large && !job_.fresh && job_.src != job_.dst;
    while (cursor_.position() < end) {
      const int64_t left = end - cursor_.position();
      if (direct) {
        round_run(std::min(left, cursor_.left_in_run()), stream);
      } else {
        round_staged(std::min(left, block));
      }
    }
    if (stream) job_.kernels.fence();
  }

 private:
  RoundLoop loop_for(const Rounding<uint64_t>& rounding) const {
    return job_.kernels.round_loop(rounding.shape, rounding.mode, plan_.work);
  }

  const uint32_t* noise(int64_t count) {
    return is_stochastic(plan_.rounding.mode) ? noise_.read(cursor_, count) : nullptr;
  }

  // A contiguous run goes straight from the input to the output, but for its ragged ends.
  void round_run(int64_t count, bool stream) {
    const int64_t bytes = stride_.dst;
    if (stream) {
      const auto address = reinterpret_cast<uintptr_t>(job_.dst + cursor_.at().dst);
      const int64_t gap = (0 - address) % cache_line;
      stream = gap % bytes == 0;
      const int64_t head = stream ? std::min(gap / bytes, count) : 0;
      if (head > 0) round_staged(head);
      count -= head;
    }
    while (count >= granule) {
      const int64_t most = is_stochastic(plan_.rounding.mode) ? std::min(count, block) : count;
      const int64_t length = most / granule * granule;
      const Offsets& at = cursor_.at();
      loop_(plan_.rounding, job_.src + at.src, job_.dst + at.dst, noise(length), length, stream);
      cursor_.advance(length);
      count -= length;
    }
    if (count > 0) round_staged(count);
  }

  // Anything else goes through a buffer: gather, widen, round, narrow, scatter.
  void round_staged(int64_t count) {
    const int64_t in_bytes = bytes_of(plan_.input), out_bytes = bytes_of(plan_.output);
    const int64_t padded = whole_granules(count);
    Cursor(cursor_).walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
      copy(plan_.input, job_.src + at.src, stride_.src, data_ + done * in_bytes, in_bytes, length);
    });
    std::memset(data_ + count * in_bytes, 0, (padded - count) * in_bytes);
    convert(plan_.input, plan_.work, padded);
    loop_(plan_.rounding, data_, data_, noise(count), padded, false);
    if (plan_.stores) loop_for(plan_.storing)(plan_.storing, data_, data_, nullptr, padded, false);
    convert(plan_.work, plan_.output, padded);
    cursor_.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
      copy(plan_.output, data_ + done * out_bytes, out_bytes, job_.dst + at.dst, stride_.dst,
           length);
    });
  }

  void convert(DType from, DType to, int64_t count) {
    if (from == to) return;
    if (from != DType::float32) {
      job_.kernels.to_float32(from, data_, spare_, count);
      std::swap(data_, spare_);
    }
    if (to != DType::float32) {
      job_.kernels.from_float32(to, data_, spare_, count);
      std::swap(data_, spare_);
    }
  }

  const Job& job_;
  const Plan& plan_;
  const Offsets stride_;
  const RoundLoop loop_;
  Cursor cursor_;
  NoiseReader noise_;
  alignas(cache_line) char buffers_[2][8 * block];
  char* data_ = buffers_[0];
  char* spare_ = buffers_[1];
};

}  // namespace

void quantize(const Job& job) {
  const int64_t count = job.layout.count();
  if (count == 0) return;
  if (job.fresh) advise_huge_pages(job.dst, count * bytes_of(job.plan.output));
  // Threads share out whole blocks, so that no two write to one cache line of a dense output.
  parallel_for((count + block - 1) / block, parallel_grain / block,
               [&](int64_t begin, int64_t end) {
                 Worker(job, begin * block).run(std::min(end * block, count));
               });
}

}  // namespace qfast
