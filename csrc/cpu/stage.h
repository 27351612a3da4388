// A buffer in the first-level cache, between strided memory of any dtype and the kernels.
#pragma once

#include "cpu/job.h"

namespace qfast {

// Elements of `bytes` each. Strides are in bytes too.
void copy_strided(int64_t bytes, const char* src, int64_t src_stride, char* dst, int64_t dst_stride,
                  int64_t count);

class Stage {
 public:
  explicit Stage(const Job& job);

  // Whether runs of the input can be read where they lie.
  bool reads_directly() const;

  // Where the next `count` elements lie, if that is in one piece of whole granules. Otherwise null.
  const char* source(const Cursor& cursor, int64_t count) const;
  char* destination(const Cursor& cursor, int64_t count) const;

  char* data() { return data_; }

  // Brings in up to a chunk of elements as the plan's `staged` dtype, padded to a whole granule.
  void gather(Cursor cursor, int64_t count);

  // Sends them on to the output.
  void scatter(Cursor cursor, int64_t count);

 private:
  // The result is in the stage, unless there is a `dst`.
  void convert(DType from, DType to, const char* src, char* dst, int64_t count);

  const Job& job_;
  const Program& plan_;
  const Offsets stride_;
  const bool dense_input_, dense_output_;
  alignas(cache_line) char buffers_[2][8 * chunk];
  char* data_ = buffers_[0];
  char* spare_ = buffers_[1];
};

}  // namespace qfast
