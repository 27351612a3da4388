// A buffer in the first-level cache, between strided memory of any dtype and the kernels.
#pragma once

#include "cpu/job.h"

namespace qfast {

class Stage {
 public:
  explicit Stage(const Job& job) : job_(job), plan_(job.plan), stride_(job.layout[0].stride) {}

  // Whether runs of the input can be read where they lie.
  bool reads_directly() const;

  char* data() { return data_; }

  // Brings in up to a chunk of elements as the plan's `work` dtype, padded to a whole granule.
  void gather(Cursor cursor, int64_t count);

  // Sends them on to the output.
  void scatter(Cursor cursor, int64_t count);

 private:
  void convert(DType from, DType to, int64_t count);

  const Job& job_;
  const Program& plan_;
  const Offsets stride_;
  alignas(cache_line) char buffers_[2][8 * chunk];
  char* data_ = buffers_[0];
  char* spare_ = buffers_[1];
};

}  // namespace qfast
