// Lays out one of a job's arrays of scales for a chunk, without copying it where that is possible.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/job.h"

namespace qfast {

class ScaleReader {
 public:
  explicit ScaleReader(const Job& job)
      : dim_(job.layout[0]),
        bytes_(bytes_of(job.plan.staged)),
        in_order_(job.plan.scaling.rule != Rule::none && job.layout.scales_in_order()) {}

  // Where the scales lie, or no data if a kernel cannot read them there.
  Spread find(const char* scales, const Cursor& cursor, int64_t count) const {
    if (count > cursor.left_in_run() && !in_order_) return {};
    const char* first = scales + cursor.scale() * bytes_;
    const int64_t phase = cursor.phase();
    if (phase + count <= dim_.block) return {first, Spread::constant};
    if ((dim_.stride.scale != 1 && !in_order_) || phase != 0 ||
        (dim_.block & (dim_.block - 1)) != 0)
      return {};
    if (dim_.block == 1 ? count % granule != 0 : dim_.block < granule) return {};
    int shift = 0;
    while (dim_.block >> shift > 1) ++shift;
    return {first, shift};
  }

  Spread read(const char* scales, const Cursor& cursor, int64_t count) {
    if (const Spread found = find(scales, cursor, count); found.data) return found;
    return bytes_ == 4 ? expand(scales, cursor, count, narrow_)
                       : expand(scales, cursor, count, wide_);
  }

 private:
  template <class T>
  Spread expand(const char* scales, Cursor cursor, int64_t count, T* each) {
    cursor.walk(count, [&](const Offsets&, int64_t done, int64_t length) {
      const char* at = scales + cursor.scale() * sizeof(T);
      for (int64_t i = 0, part = dim_.block - cursor.phase(); i < length;
           i += part, part = dim_.block) {
        T scale;
        std::memcpy(&scale, at, sizeof scale);
        std::fill_n(each + done + i, std::min(part, length - i), scale);
        at += dim_.stride.scale * sizeof(T);
      }
    });
    std::fill(each + count, each + whole_granules(count), each[0]);
    return {reinterpret_cast<const char*>(each), 0};
  }

  const Dim dim_;
  const int64_t bytes_;
  const bool in_order_;
  union {
    uint32_t narrow_[chunk];
    uint64_t wide_[chunk];
  };
};

}  // namespace qfast
