#include "cpu/noise.h"

#include <cstring>

namespace qfast {
namespace {

constexpr int64_t longest_row = 1 << 16, counters_at_once = 8 * philox_batch;

void deal_out(const uint32_t* __restrict fours, int64_t count, uint32_t* __restrict a,
              uint32_t* __restrict b, uint32_t* __restrict c, uint32_t* __restrict d) {
  for (int64_t i = 0; i < count; ++i) {
    a[i] = fours[4 * i], b[i] = fours[4 * i + 1], c[i] = fours[4 * i + 2], d[i] = fours[4 * i + 3];
  }
}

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

NoiseRows::NoiseRows(const Kernels& kernels, const Noise& noise, const Layout& layout)
    : kernels_(kernels), noise_(noise), layout_(layout) {
  for (int d = 0; d < layout.ndim() && row_ <= longest_row; row_ *= layout[d++].size) {
    if (layout[d].stride.noise != 1) {
      aligned_ &= layout[d].stride.noise % 4 == 0;
      continue;
    }
    size_ = layout[d].size;
    if (d > 0 && size_ >= 4)
      rows_ = std::clamp<int64_t>(2048 / row_ * 4, 8, 4 * counters_at_once - 4);
    return;
  }
}

void NoiseRows::read(int64_t position, int64_t count, uint32_t* words) {
  while (count > 0) {
    if (position < begin_ || position >= end_) fill(position);
    const int64_t part = std::min(count, end_ - position);
    std::memcpy(words, kept_.get() + (position - begin_), 4 * part);
    position += part, words += part, count -= part;
  }
}

void NoiseRows::fill(int64_t position) {
  if (!kept_) kept_.reset(new uint32_t[row_ * std::min(rows_, size_)]);
  begin_ = position / row_ * row_;
  Cursor cursor(layout_, begin_);
  // Ending on a counter's last word lets the next rows start on a first one.
  const int64_t phase = (noise_.offset + cursor.at().noise) % 4;
  const int64_t rows = std::min(rows_ - phase, size_ - position / row_ % size_);
  end_ = begin_ + rows * row_;

  const int64_t each = (rows + (aligned_ ? phase : 3) + 3) / 4;  // counters
  const int64_t stride = layout_[0].stride.noise, most = counters_at_once / each;
  alignas(64) uint64_t counters[counters_at_once] = {};
  alignas(64) uint32_t all[4 * counters_at_once];
  uint64_t indices[counters_at_once];
  for (int64_t first = 0; first < row_; first += most) {
    const int64_t count = std::min(most, row_ - first);
    cursor.walk(count, [&](const Offsets& at, int64_t done, int64_t length) {
      for (int64_t i = 0; i < length; ++i)
        indices[done + i] = noise_.offset + at.noise + i * stride;
    });
    for (int64_t c = 0; c < each; ++c) {
      for (int64_t i = 0; i < count; ++i) counters[c * count + i] = indices[i] / 4 + c;
    }
    kernels_.philox_at(noise_.key, counters, each * count, all);
    for (int64_t r = 0; r < rows;) {
      uint32_t* to = kept_.get() + r * row_ + first;
      if (aligned_ && (phase + r) % 4 == 0 && r + 4 <= rows) {
        deal_out(all + (phase + r) * count, count, to, to + row_, to + 2 * row_, to + 3 * row_);
        r += 4;
        continue;
      }
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t word = indices[i] % 4 + r;
        to[i] = all[4 * (word / 4 * count + i) + word % 4];
      }
      ++r;
    }
  }
}

NoiseReader::NoiseReader(const Kernels& kernels, const Noise& noise, const Layout& layout,
                         int random_bits)
    : kernels_(kernels),
      noise_(noise),
      stride_(layout[0].stride.noise),
      unused_bits_(32 - random_bits),
      row_major_(layout.in_row_major_order()),
      rows_(kernels, noise, layout) {}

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
  } else if (rows_.usable()) {
    rows_.read(cursor.position(), count, words_);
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
