#include "cpu/vdpbf16ps.h"

#include <stdexcept>

#if defined(__x86_64__) && defined(__GNUC__)
#include <cpuid.h>
#define QFAST_HAS_X86_ASSEMBLY
#endif

namespace qfast {

bool has_vdpbf16ps() {
#ifdef QFAST_HAS_X86_ASSEMBLY
  // The first test also asks whether the system saves the wide registers.
  unsigned eax = 0, ebx, ecx, edx;
  return __builtin_cpu_supports("avx512vl") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) &&
         (eax >> 5 & 1);
#else
  return false;
#endif
}

void vdpbf16ps([[maybe_unused]] const uint32_t* a, [[maybe_unused]] const uint32_t* b,
               [[maybe_unused]] uint32_t* sums, [[maybe_unused]] int64_t count) {
  if (!has_vdpbf16ps()) throw std::runtime_error("this processor does not have avx512_bf16");
#ifdef QFAST_HAS_X86_ASSEMBLY
  for (int64_t i = 0; i < count; ++i) {
    // The bytes are vdpbf16ps xmm0, xmm1, xmm2, which older assemblers do not know by name.
    asm("movd %0, %%xmm0\n\tmovd %1, %%xmm1\n\tmovd %2, %%xmm2\n\t"
        ".byte 0x62, 0xf2, 0x76, 0x08, 0x52, 0xc2\n\tmovd %%xmm0, %0"
        : "+r"(sums[i])
        : "r"(a[i]), "r"(b[i])
        : "xmm0", "xmm1", "xmm2");
  }
#endif
}

}  // namespace qfast
