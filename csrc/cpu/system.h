// What the kernels ask of the machine: its instruction sets, threads and memory.
#pragma once

#include <cfenv>
#include <cstdint>
#include <vector>

#include "cpu/kernels.h"

namespace qfast {

constexpr int64_t cache_line = 64;

struct Build {
  const Kernels* kernels;
  bool usable;  // this processor and system can run it
};

// Every build that was compiled in, best first.
std::vector<Build> builds();

// The signature of `torch_parallel_for`, from torch's stable C interface.
using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RangeFunction function,
                                void* context);

// Until this is called, and again in the child of a fork, work runs on the calling thread.
void borrow_threads(ParallelFor parallel_for);

void run_ranges(int64_t count, int64_t grain, RangeFunction function, void* context);

// Calls `body(begin, end)` on ranges that cover 0 to `count`.
template <class Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  const RangeFunction function = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  run_ranges(count, grain, function, &body);
}

// While one lives, this thread rounds to nearest and keeps subnormals, whatever torch has set.
class DefaultFloatingPoint {
 public:
  explicit DefaultFloatingPoint(bool needed);
  DefaultFloatingPoint(const DefaultFloatingPoint&) = delete;
  ~DefaultFloatingPoint();

 private:
  const bool needed_;
#ifdef __x86_64__
  unsigned saved_;  // MXCSR alone, since no kernel uses x87, whose state is slow to save
#else
  std::fenv_t saved_;
#endif
};

// Page faults cost more than rounding does, and one huge page takes the place of 512 of them.
void advise_huge_pages(char* data, int64_t bytes);

}  // namespace qfast
