#include "cpu/rotation.h"

#include "cpu/job.h"
#include "cpu/system.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define QFAST_WITH_FMA __attribute__((target("avx2,fma")))

namespace qfast {
namespace {

constexpr int lanes = 8;

// Adds rows `Begin` to `End` to the sums of `Count` blocks, and goes on to the next power of two.
// Within the first m rows, columns repeat every m. So do the sums, which saves a third of the work.
template <int Size, int Count, int Begin, int End>
QFAST_WITH_FMA __attribute__((always_inline)) inline void add_rows(
    const float* src, const float* matrix, __m256 (&sums)[Count][Size / lanes]) {
#pragma GCC unroll 64
  for (int row = Begin; row < End; ++row) {
    const __m256 first = _mm256_loadu_ps(matrix + row * Size);
#pragma GCC unroll 8
    for (int block = 0; block < Count; ++block) {
      const __m256 x = _mm256_broadcast_ss(src + block * Size + row);
#pragma GCC unroll 16
      for (int v = End / lanes - 1; v >= 0; --v) {
        const __m256 sum = sums[block][row == Begin && Begin ? v % (Begin / lanes + !Begin) : v];
        // The rest of a row is its first vector again, with either sign.
        sums[block][v] = __builtin_parity(row / lanes & v) ? _mm256_fnmadd_ps(x, first, sum)
                                                           : _mm256_fmadd_ps(x, first, sum);
      }
    }
  }
  if constexpr (End < Size) add_rows<Size, Count, End, 2 * End>(src, matrix, sums);
}

// Several blocks at a time, since each chain waits on itself.
template <int Size, int Count>
QFAST_WITH_FMA void rotate_blocks(const float* src, float* dst, int64_t blocks,
                                  const float* matrix) {
  for (; blocks >= Count; blocks -= Count, src += Count * Size, dst += Count * Size) {
    for (int at = 0; at < Count * Size * 4; at += cache_line) {
      __builtin_prefetch(
          reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(src) + prefetch_distance + at));
    }
    __m256 sums[Count][Size / lanes] = {};
    add_rows<Size, Count, 0, lanes>(src, matrix, sums);
#pragma GCC unroll 16
    for (int i = 0; i < Count * Size / lanes; ++i) {
      _mm256_storeu_ps(dst + i * lanes, sums[i / (Size / lanes)][i % (Size / lanes)]);
    }
  }
  if constexpr (Count > 1) rotate_blocks<Size, 1>(src, dst, blocks, matrix);
}

}  // namespace

bool rotate(const float* src, float* dst, int64_t blocks, const float* matrix, int size) {
  const auto loop = size == 16   ? rotate_blocks<16, 6>
                    : size == 32 ? rotate_blocks<32, 3>
                    : size == 64 ? rotate_blocks<64, 1>
                                 : nullptr;
  if (!loop || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return false;
  parallel_for(blocks, parallel_grain / size, [=](int64_t begin, int64_t end) {
    loop(src + begin * size, dst + begin * size, end - begin, matrix);
  });
  return true;
}

}  // namespace qfast
#else
bool qfast::rotate(const float*, float*, int64_t, const float*, int) { return false; }
#endif
