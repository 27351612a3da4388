#include "cpu/rotation.h"

#include "cpu/job.h"
#include "cpu/system.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define QFAST_WITH_FMA __attribute__((target("avx2,fma")))
#define QFAST_INLINED inline __attribute__((always_inline))

namespace qfast {
namespace {

constexpr int lanes = 8, line = cache_line / sizeof(float);

// Columns that are copied together. Rows a power of two apart would evict each other.
constexpr int strip = 64;

// Row i multiplies the vector at `vectors + i * Down` by `Count` numbers, which start at
// `numbers + i * Next` and lie `Apart`. Several at a time, since each chain waits on itself.
template <int Size, int Count, int Down, int Next, int Apart>
struct Sums {
  __m256 sums[Count][Size / lanes];

  // Adds rows `Begin` to `End`, and goes on to the next power of two. Within the first m rows,
  // columns repeat every m. So do the sums, which saves a third of the work.
  template <int Begin = 0, int End = lanes>
  QFAST_WITH_FMA QFAST_INLINED void add(const float* vectors, const float* numbers) {
#pragma GCC unroll 64
    for (int row = Begin; row < End; ++row) {
      const __m256 vector = _mm256_loadu_ps(vectors + row * Down);
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        const __m256 number = _mm256_broadcast_ss(numbers + row * Next + i * Apart);
#pragma GCC unroll 16
        for (int v = End / lanes - 1; v >= 0; --v) {
          const __m256 sum = row ? sums[i][row == Begin ? v & (Begin / lanes - 1) : v] : __m256{};
          // The rest of the matrix's row is its first eight again, with either sign.
          sums[i][v] = __builtin_parity(row / lanes & v) ? _mm256_fnmadd_ps(number, vector, sum)
                                                         : _mm256_fmadd_ps(number, vector, sum);
        }
      }
    }
    if constexpr (End < Size) add<End, 2 * End>(vectors, numbers);
  }

  QFAST_WITH_FMA QFAST_INLINED void store(float* dst, int for_number, int for_vector) const {
#pragma GCC unroll 16
    for (int at = 0; at < Count * Size / lanes; ++at) {
      const int i = at / (Size / lanes), v = at % (Size / lanes);
      _mm256_storeu_ps(dst + i * for_number + v * for_vector, sums[i][v]);
    }
  }
};

QFAST_INLINED void prefetch(const float* from, int64_t elements) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + elements * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const char*>(address));
}

template <int Size, int Count = 96 / Size>
QFAST_WITH_FMA void along_rows(const float* src, float* dst, int64_t blocks, const float* matrix) {
  for (; blocks >= Count; blocks -= Count, src += Count * Size, dst += Count * Size) {
    for (int at = 0; at < Count * Size; at += line) prefetch(src, prefetch_distance / 4 + at);
    Sums<Size, Count, Size, 1, Size> sums;
    sums.add(matrix, src);
    sums.store(dst, Size, lanes);
  }
  if constexpr (Count > 1) along_rows<Size, 1>(src, dst, blocks, matrix);
}

QFAST_WITH_FMA QFAST_INLINED void copy_strip(const float* src, float* dst) {
#pragma GCC unroll 32
  for (int at = 0; at < strip; at += lanes) _mm256_storeu_ps(dst + at, _mm256_loadu_ps(src + at));
}

template <int Size, int Count = 64 / Size>
QFAST_WITH_FMA void along_columns(const float* src, float* dst, int64_t step, const float* matrix) {
  alignas(cache_line) float before[Size * strip], after[Size * strip];
  for (int row = 0; row < Size; ++row) copy_strip(src + row * step, before + row * strip);
  int fetched = 0;
  for (int column = 0; column < strip; column += lanes) {
    for (int first = 0; first < lanes; first += Count) {
      // The next strip, a little at a time.
      for (const int end = fetched + Size * Count; fetched < end; fetched += line) {
        prefetch(src, fetched / strip * step + strip + fetched % strip);
        prefetch(dst, fetched / strip * step + fetched % strip);
      }
      Sums<Size, Count, strip, Size, 1> sums;
      sums.add(before + column, matrix + first);
      sums.store(after + first * strip + column, strip, lanes * strip);
    }
  }
  for (int row = 0; row < Size; ++row) copy_strip(after + row * strip, dst + row * step);
}

template <int Size>
void rotate_all(const float* src, float* dst, int64_t blocks, int64_t step, const float* matrix) {
  if (step == 1) {
    return parallel_for(blocks, parallel_grain / Size, [=](int64_t begin, int64_t end) {
      along_rows<Size>(src + begin * Size, dst + begin * Size, end - begin, matrix);
    });
  }
  const int64_t strips = step / strip;
  parallel_for(blocks * strips, parallel_grain / (Size * strip), [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t at = i / strips * Size * step + i % strips * strip;
      along_columns<Size>(src + at, dst + at, step, matrix);
    }
  });
}

}  // namespace

bool rotate(const float* src, float* dst, int64_t blocks, int size, int64_t step,
            const float* matrix) {
  const auto loop = size == 16   ? rotate_all<16>
                    : size == 32 ? rotate_all<32>
                    : size == 64 ? rotate_all<64>
                                 : nullptr;
  const bool usable = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!loop || !usable || (step != 1 && step % strip)) return false;
  loop(src, dst, blocks, step, matrix);
  return true;
}

}  // namespace qfast
#else
bool qfast::rotate(const float*, float*, int64_t, int, int64_t, const float*) { return false; }
#endif
