#include "cpu/stage.h"

#include <cstring>

namespace qfast {
namespace {

// Shorter runs are gathered into chunks, to spread the cost of starting a loop.
constexpr int64_t shortest_direct_run = 256;

template <class T>
void copy_each(const char* __restrict src, int64_t src_stride, char* __restrict dst,
               int64_t dst_stride, int64_t count) {
  const auto with_strides = [=](auto from, auto to) {
    for (int64_t i = 0; i < count; ++i) {
      T value;
      std::memcpy(&value, src + i * from, sizeof value);
      std::memcpy(dst + i * to, &value, sizeof value);
    }
  };
  // The compiler can vectorize constant strides.
  constexpr std::integral_constant<int64_t, sizeof(T)> one;
  constexpr std::integral_constant<int64_t, 2 * sizeof(T)> two;
  src_stride == two&& dst_stride == one ? with_strides(two, one)
                                        : with_strides(src_stride, dst_stride);
}

}  // namespace

void copy_strided(int64_t bytes, const char* src, int64_t src_stride, char* dst, int64_t dst_stride,
                  int64_t count) {
  if (src_stride == bytes && dst_stride == bytes) {
    std::memcpy(dst, src, count * bytes);
  } else {
    with_unsigned(bytes, [=](auto zero) {
      copy_each<decltype(zero)>(src, src_stride, dst, dst_stride, count);
    });
  }
}

Stage::Stage(const Job& job)
    : job_(job),
      plan_(job.plan),
      stride_(job.layout[0].stride),
      dense_input_(job.layout.is_dense(&Offsets::src, plan_.input_bytes())),
      dense_output_(job.layout.is_dense(&Offsets::dst, plan_.output_bytes())) {}

const char* Stage::source(const Cursor& cursor, int64_t count) const {
  const bool in_run = stride_.src == plan_.input_bytes() && count <= cursor.left_in_run();
  return count % granule == 0 && (dense_input_ || in_run) ? job_.src + cursor.at().src : nullptr;
}

char* Stage::destination(const Cursor& cursor, int64_t count) const {
  const bool in_run = stride_.dst == plan_.output_bytes() && count <= cursor.left_in_run();
  return count % granule == 0 && (dense_output_ || in_run) ? job_.dst + cursor.at().dst : nullptr;
}

bool Stage::reads_directly() const {
  return plan_.input == plan_.staged && !plan_.input_code_bytes &&
         stride_.src == plan_.input_bytes() &&
         (job_.layout.ndim() == 1 || job_.layout[0].size >= shortest_direct_run);
}

void Stage::gather(Cursor cursor, int64_t count) {
  const int64_t bytes = plan_.input_bytes(), padded = whole_granules(count);
  const char* src = source(cursor, count);
  if (!src) {
    cursor.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
      copy_strided(bytes, job_.src + at.src, stride_.src, data_ + done * bytes, bytes, length);
    });
    std::memset(data_ + count * bytes, 0, (padded - count) * bytes);
    src = data_;
  }
  if (plan_.input_code_bytes) {
    const bool accepted = job_.byte_values ? job_.byte_values->look_up(src, spare_, padded)
                                           : job_.kernels.decode(plan_.coding, plan_.table, src,
                                                                 bytes, spare_, padded);
    if (!accepted) job_.refused = true;
    std::swap(data_, spare_);
    src = data_;
  }
  convert(plan_.input, plan_.staged, src, nullptr, padded);
}

void Stage::scatter(Cursor cursor, int64_t count) {
  char* dst = destination(cursor, count);
  convert(plan_.staged, plan_.output, data_, plan_.output_code_bytes ? nullptr : dst,
          whole_granules(count));
  if (plan_.output_code_bytes) {
    if (!job_.kernels.encode(plan_.coding, plan_.output, data_, dst ? dst : spare_,
                             plan_.output_code_bytes, count)) {
      job_.refused = true;
    }
    std::swap(data_, spare_);
  }
  if (dst) return;
  const int64_t bytes = plan_.output_bytes();
  cursor.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
    copy_strided(bytes, data_ + done * bytes, bytes, job_.dst + at.dst, stride_.dst, length);
  });
}

void Stage::convert(DType from, DType to, const char* src, char* dst, int64_t count) {
  const auto next = [&](bool is_last) {
    if (is_last && dst) return dst;
    std::swap(data_, spare_);
    return data_;
  };
  if (from == to) {
    if (dst || src != data_) std::memcpy(next(true), src, count * bytes_of(to));
    return;
  }
  if (from != DType::float32) {
    char* singles = next(to == DType::float32);
    job_.kernels.to_float32(from, src, singles, count);
    src = singles;
  }
  if (to != DType::float32) job_.kernels.from_float32(to, src, next(true), count);
}

}  // namespace qfast
