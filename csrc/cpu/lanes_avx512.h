// AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#include "cpu/vectors.h"

namespace qfast::QFAST_ISA {

template <>
struct Lanes<V32> : VectorLanes32 {
  static QFAST_INLINE Real sqrt(Real x) { return Real(_mm512_sqrt_ps(__m512(x))); }
  static QFAST_INLINE V32 lookup(const char* array, int64_t size, V32 index) {
    if (size <= 16) return V32(_mm512_permutexvar_epi32(__m512i(index), load<__m512i>(array)));
    return V32(_mm512_i32gather_epi32(__m512i(index), array, 4));
  }
  static QFAST_INLINE V32 shl(V32 x, V32 n) {
    return V32(_mm512_sllv_epi32(__m512i(x), __m512i(n)));
  }
  static QFAST_INLINE V32 shr(V32 x, V32 n) {
    return V32(_mm512_srlv_epi32(__m512i(x), __m512i(n)));
  }
  static QFAST_INLINE bool any_less(Signed a, Signed b) {
    return _mm512_cmplt_epi32_mask(__m512i(a), __m512i(b)) != 0;
  }
};

template <>
struct Lanes<V64> : VectorLanes64 {
  static QFAST_INLINE Real sqrt(Real x) { return Real(_mm512_sqrt_pd(__m512d(x))); }
  static QFAST_INLINE Real truncate(Real x) {
    return Real(_mm512_roundscale_pd(__m512d(x), _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC));
  }
  static QFAST_INLINE Real floor(Real x) { return Real(_mm512_floor_pd(__m512d(x))); }
  static QFAST_INLINE Singles narrow(Real x) { return Singles(_mm512_cvtpd_ps(__m512d(x))); }
  static QFAST_INLINE Real widen(Singles x) { return Real(_mm512_cvtps_pd(__m256(x))); }
  static QFAST_INLINE V64 lookup(const char* array, int64_t size, V64 index) {
    if (size > 16) return V64(_mm512_i64gather_epi64(__m512i(index), array, 8));
    return V64(
        _mm512_permutex2var_epi64(load<__m512i>(array), __m512i(index), load<__m512i>(array + 64)));
  }
  static QFAST_INLINE V64 shl(V64 x, V64 n) {
    return V64(_mm512_sllv_epi64(__m512i(x), __m512i(n)));
  }
  static QFAST_INLINE V64 shr(V64 x, V64 n) {
    return V64(_mm512_srlv_epi64(__m512i(x), __m512i(n)));
  }
  static QFAST_INLINE bool any_less(Signed a, Signed b) {
    return _mm512_cmplt_epi64_mask(__m512i(a), __m512i(b)) != 0;
  }
};

template <class T>
QFAST_INLINE void store_streaming(void* dst, T value) {
  if constexpr (sizeof(T) == 64) {
    _mm512_stream_si512(static_cast<__m512i*>(dst), __m512i(value));
  } else {
    _mm256_stream_si256(static_cast<__m256i*>(dst), value);
  }
}

inline void fence() { _mm_sfence(); }

QFAST_INLINE V32 load_float16(const void* src) { return V32(_mm512_cvtph_ps(load<__m256i>(src))); }
QFAST_INLINE V32 load_bfloat16(const void* src) {
  return V32(_mm512_cvtepu16_epi32(load<__m256i>(src))) << 16;
}
QFAST_INLINE V64 load_words(const void* src) {
  return V64(_mm512_cvtepu32_epi64(load<__m256i>(src)));
}

QFAST_INLINE __m256i pack_float16(V32 x) {
  return _mm512_cvtps_ph(__m512(x), _MM_FROUND_TO_NEAREST_INT);
}
QFAST_INLINE __m256i pack_bfloat16(V32 x) { return _mm512_cvtepi32_epi16(__m512i(x >> 16)); }
QFAST_INLINE __m256i pack_words(V64 x) { return _mm512_cvtepi64_epi32(__m512i(x)); }

QFAST_INLINE void store_bytes(char* dst, const V32 (&magnitudes)[2], const V32 (&x)[2], char sign) {
  for (int i = 0; i < 2; ++i) {
    const V32 codes = magnitudes[i] | (sar(x[i], 31) & static_cast<uint8_t>(sign));
    store(dst + 16 * i, _mm512_cvtepi32_epi8(__m512i(codes)));
  }
}

template <int blocks, class V, class Combine>
QFAST_INLINE V combine_pairs(V a, V b, Combine combine) {
  const V32 even{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  const auto pick = [=](V32 lanes) {
    return V(_mm512_permutex2var_epi32(__m512i(a), __m512i(lanes), __m512i(b)));
  };
  return combine(pick(even), pick(even + 1));
}

using PhiloxLanes = V64;
constexpr int philox_ways = 6;

template <>
QFAST_INLINE Product<V64> multiply(V64 x, uint32_t factor) {
  const __m512i product = _mm512_mul_epu32(__m512i(x), _mm512_set1_epi64(factor));
  return {V64(_mm512_shuffle_epi32(product, _MM_PERM_CDAB)), V64(product)};
}

// Counters sit in the lanes in the order that lets `store_philox` stay within 128-bit blocks.
QFAST_INLINE V64 counter_order() { return V64{0, 4, 1, 5, 2, 6, 3, 7}; }

QFAST_INLINE PhiloxWords<V64> counters_at(const uint64_t* c) {
  const V64 counters = V64(_mm512_permutexvar_epi64(__m512i(counter_order()), load<__m512i>(c)));
  return {counters, counters >> 32, V64{}, V64{}};
}

QFAST_INLINE void store_philox(uint32_t* dst, const PhiloxWords<V64>& words) {
  const auto join = [](V64 low, V64 high) {
    return _mm512_mask_shuffle_epi32(__m512i(low), 0xAAAA, __m512i(high), _MM_PERM_CDAB);
  };
  const __m512i first = join(words.w0, words.w1), second = join(words.w2, words.w3);
  store(dst, _mm512_unpacklo_epi64(first, second));
  store(dst + 16, _mm512_unpackhi_epi64(first, second));
}

}  // namespace qfast::QFAST_ISA
