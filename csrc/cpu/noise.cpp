#include "cpu/noise.h"

#include <cstring>

namespace qfast {
namespace {

template <class T>
void read_given(const char* data, int64_t stride, int64_t count, int shift, uint32_t* words) {
  const auto word = [=](const char* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return static_cast<uint32_t>(value) << shift;
  };
  if (stride == sizeof(T)) {  // a constant stride, which the compiler can vectorize
    for (int64_t i = 0; i < count; ++i) words[i] = word(data + i * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; ++i) words[i] = word(data + i * stride);
  }
}

auto given_reader(const Noise& noise) {
  switch (noise.bytes) {
    case 1:
      return noise.is_signed ? read_given<int8_t> : read_given<uint8_t>;
    case 2:
      return noise.is_signed ? read_given<int16_t> : read_given<uint16_t>;
    case 4:
      return read_given<uint32_t>;
    default:
      return read_given<uint64_t>;
  }
}

}  // namespace

void words_at(const Kernels& kernels, uint64_t key, const uint64_t* indices, int64_t count,
              uint32_t* words) {
  constexpr int64_t part = 2 * philox_batch;
  alignas(64) uint64_t counters[part] = {};
  alignas(64) uint32_t all[4 * part];
  for (int64_t done = 0; done < count; done += part) {
    const int64_t length = std::min(part, count - done);
    for (int64_t i = 0; i < length; ++i) counters[i] = indices[done + i] / 4;
    kernels.philox_at(key, counters, length, all);
    for (int64_t i = 0; i < length; ++i) words[done + i] = all[4 * i + indices[done + i] % 4];
  }
}

NoiseReader::NoiseReader(const Kernels& kernels, const Noise& noise, const Layout& layout,
                         int random_bits)
    : kernels_(kernels),
      noise_(noise),
      stride_(layout[0].stride.noise),
      unused_bits_(32 - random_bits),
      row_major_(layout.in_row_major_order()) {}

const uint32_t* NoiseReader::read(Cursor cursor, int64_t count) {
  const uint64_t index = noise_.offset + cursor.at().noise;
  const bool consecutive = row_major_ || (stride_ == 1 && count <= cursor.left_in_run());
  if (!noise_.data && consecutive && index / 4 >> 32 == (index + count - 1) / 4 >> 32) {
    const int64_t skip = index % 4;
    kernels_.philox_from(noise_.key, index / 4, (skip + whole_granules(count) + 3) / 4, words_);
    return words_ + skip;
  }
  if (noise_.data) {
    cursor.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
      given_reader(noise_)(noise_.data + at.noise, stride_, length, unused_bits_, words_ + done);
    });
  } else {
    uint64_t indices[chunk];
    cursor.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
      const uint64_t first = noise_.offset + at.noise;
      for (int64_t i = 0; i < length; ++i) indices[done + i] = first + i * stride_;
    });
    words_at(kernels_, noise_.key, indices, count, words_);
  }
  std::fill_n(words_ + count, granule, 0);
  return words_;
}

}  // namespace qfast
