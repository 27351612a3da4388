#include "cpu/stage.h"

#include <cstring>

namespace qfast {
namespace {

// Shorter runs are gathered into chunks, to spread the cost of starting a loop.
constexpr int64_t shortest_direct_run = 256;

template <int64_t bytes>
void copy_each(const char* src, int64_t src_stride, char* dst, int64_t dst_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(dst + i * dst_stride, src + i * src_stride, bytes);
  }
}

void copy(int64_t bytes, const char* src, int64_t src_stride, char* dst, int64_t dst_stride,
          int64_t count) {
  if (src_stride == bytes && dst_stride == bytes) {
    std::memcpy(dst, src, count * bytes);
  } else {
    const auto each = bytes == 1   ? copy_each<1>
                      : bytes == 2 ? copy_each<2>
                      : bytes == 4 ? copy_each<4>
                                   : copy_each<8>;
    each(src, src_stride, dst, dst_stride, count);
  }
}

}  // namespace

bool Stage::reads_directly() const {
  return plan_.input == plan_.work && !plan_.input_code_bytes &&
         stride_.src == plan_.input_bytes() &&
         (job_.layout.ndim() == 1 || job_.layout[0].size >= shortest_direct_run);
}

void Stage::gather(Cursor cursor, int64_t count) {
  const int64_t bytes = plan_.input_bytes(), padded = whole_granules(count);
  cursor.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
    copy(bytes, job_.src + at.src, stride_.src, data_ + done * bytes, bytes, length);
  });
  std::memset(data_ + count * bytes, 0, (padded - count) * bytes);
  if (plan_.input_code_bytes) {
    if (!job_.kernels.decode(plan_.coding, plan_.table, data_, bytes, spare_, padded)) {
      job_.refused = true;
    }
    std::swap(data_, spare_);
  }
  convert(plan_.input, plan_.work, padded);
}

void Stage::scatter(Cursor cursor, int64_t count) {
  convert(plan_.work, plan_.output, whole_granules(count));
  if (plan_.output_code_bytes) {
    if (!job_.kernels.encode(plan_.coding, data_, spare_, plan_.output_code_bytes, count)) {
      job_.refused = true;
    }
    std::swap(data_, spare_);
  }
  const int64_t bytes = plan_.output_bytes();
  cursor.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
    copy(bytes, data_ + done * bytes, bytes, job_.dst + at.dst, stride_.dst, length);
  });
}

void Stage::convert(DType from, DType to, int64_t count) {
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

}  // namespace qfast
