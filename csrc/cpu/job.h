// One call: a plan, a build's kernels, and the tensors.
#pragma once

#include <atomic>

#include "call/plan.h"
#include "cpu/byte_values.h"
#include "cpu/cursor.h"
#include "cpu/kernels.h"
#include "cpu/noise.h"
#include "cpu/system.h"

namespace qfast {

// Returns false if a value had no code, or a code no value.
bool run(const Kernels& kernels, const Program& plan, const Layout& layout,
         const Operands& operands);

struct Job : Operands {
  const Kernels& kernels;
  const Program& plan;
  const Layout& layout;
  bool stream;             // the output may bypass the cache
  int64_t prefetch_bytes;  // how far ahead of the input to prefetch
  std::atomic<bool>& refused;
  const ByteValues* byte_values;  // if the input is many codes of one byte
};

// Rounds the elements from `begin` to `end` of the walk, on this thread, with the job's scales.
void round_range(const Job& job, int64_t begin, int64_t end);

// The same for all of them, on every thread.
void round_all(const Job& job);

// Rounds to a scaled format, whose scales come from the input.
void round_blocks(const Job& job);

// Below this many elements, waking another thread costs more than it saves.
constexpr int64_t parallel_grain = 20 * chunk;

// Calls `body(begin, end)` on ranges of a walk. Threads share out whole chunks, so that no two
// write to one cache line of a dense output.
template <class Body>
void for_ranges(int64_t count, int64_t grain, Body body) {
  parallel_for((count + chunk - 1) / chunk, grain / chunk, [&](int64_t begin, int64_t end) {
    body(begin * chunk, std::min(end * chunk, count));
  });
}

}  // namespace qfast
