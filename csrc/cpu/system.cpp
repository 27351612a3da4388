#include "cpu/system.h"

#include <atomic>
#include <stdexcept>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif
#ifndef _WIN32
#include <pthread.h>
#include <sys/mman.h>
#endif

namespace qfast {

namespace avx512 {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}
namespace scalar {
extern const Kernels kernels;
}

std::vector<Build> builds() {
  std::vector<Build> all;
  // These also ask whether the system saves the wide registers. Every AVX2 processor has F16C.
#ifdef QFAST_BUILDS_AVX512
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  all.push_back({&avx512::kernels, has_avx512});
#endif
#ifdef QFAST_BUILDS_AVX2
  all.push_back({&avx2::kernels, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")});
#endif
#ifdef QFAST_BUILDS_NEON
  all.push_back({&neon::kernels, true});
#endif
  all.push_back({&scalar::kernels, true});
  return all;
}

namespace {
std::atomic<ParallelFor> borrowed{nullptr};
}

void borrow_threads(ParallelFor parallel_for) {
  borrowed = parallel_for;
#ifndef _WIN32
  // A child has none of its parent's threads, and OpenMP would wait for them for ever.
  pthread_atfork(nullptr, nullptr, [] { borrowed = nullptr; });
#endif
}

void run_ranges(int64_t count, int64_t grain, RangeFunction function, void* context) {
  const ParallelFor parallel_for = borrowed;
  if (count <= grain || !parallel_for) {
    function(0, count, context);
  } else if (parallel_for(0, count, grain, function, context) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
}

DefaultFloatingPoint::DefaultFloatingPoint(bool needed) : needed_(needed) {
  if (!needed_) return;
#ifdef __x86_64__
  saved_ = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
#else
  std::fegetenv(&saved_);
  std::fesetenv(FE_DFL_ENV);
#endif
}

DefaultFloatingPoint::~DefaultFloatingPoint() {
#ifdef __x86_64__
  if (needed_) _mm_setcsr(saved_);
#else
  if (needed_) std::fesetenv(&saved_);
#endif
}

void advise_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t huge_page = 2 << 20;
  if (bytes < 2 * huge_page) return;
  // Only pages wholly inside the output, so that no memory beyond it is made resident.
  const int64_t head = (0 - reinterpret_cast<uintptr_t>(data)) % huge_page;
  madvise(data + head, (bytes - head) / huge_page * huge_page, MADV_HUGEPAGE);  // only a hint
#endif
}

}  // namespace qfast
