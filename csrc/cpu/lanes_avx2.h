// AVX2 with F16C and FMA.
#pragma once

#include <immintrin.h>

#include "cpu/vectors.h"

namespace qfast::QFAST_ISA {

template <>
struct Lanes<V32> : VectorLanes32 {
  static QFAST_INLINE Real sqrt(Real x) { return Real(_mm256_sqrt_ps(__m256(x))); }
  static QFAST_INLINE V32 lookup(const char* array, int64_t size, V32 index) {
    if (size > 16) return lookup_each(array, index);
    const auto pick = [=](int at) {
      return V32(_mm256_permutevar8x32_epi32(load<__m256i>(array + at), __m256i(index)));
    };
    return size <= 8 ? pick(0) : Signed(index) > 7 ? pick(32) : pick(0);
  }
  static QFAST_INLINE V32 shl(V32 x, V32 n) {
    return V32(_mm256_sllv_epi32(__m256i(x), __m256i(n)));
  }
  static QFAST_INLINE V32 shr(V32 x, V32 n) {
    return V32(_mm256_srlv_epi32(__m256i(x), __m256i(n)));
  }
  static QFAST_INLINE bool any_less(Signed a, Signed b) {
    return _mm256_movemask_epi8(__m256i(a < b)) != 0;
  }
};

template <>
struct Lanes<V64> : VectorLanes64 {
  static QFAST_INLINE Real sqrt(Real x) { return Real(_mm256_sqrt_pd(__m256d(x))); }
  static QFAST_INLINE Real truncate(Real x) {
    return Real(_mm256_round_pd(__m256d(x), _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC));
  }
  static QFAST_INLINE Real floor(Real x) { return Real(_mm256_floor_pd(__m256d(x))); }
  static QFAST_INLINE Singles narrow(Real x) { return Singles(_mm256_cvtpd_ps(__m256d(x))); }
  static QFAST_INLINE Real widen(Singles x) { return Real(_mm256_cvtps_pd(__m128(x))); }
  static QFAST_INLINE V64 lookup(const char* array, int64_t, V64 index) {
    return lookup_each(array, index);
  }
  static QFAST_INLINE V64 shl(V64 x, V64 n) {
    return V64(_mm256_sllv_epi64(__m256i(x), __m256i(n)));
  }
  static QFAST_INLINE V64 shr(V64 x, V64 n) {
    return V64(_mm256_srlv_epi64(__m256i(x), __m256i(n)));
  }
  static QFAST_INLINE bool any_less(Signed a, Signed b) {
    return _mm256_movemask_epi8(__m256i(a < b)) != 0;
  }
};

template <class T>
QFAST_INLINE void store_streaming(void* dst, T value) {
  if constexpr (sizeof(T) == 32) {
    _mm256_stream_si256(static_cast<__m256i*>(dst), __m256i(value));
  } else {
    _mm_stream_si128(static_cast<__m128i*>(dst), value);
  }
}

inline void fence() { _mm_sfence(); }

QFAST_INLINE V32 load_float16(const void* src) { return V32(_mm256_cvtph_ps(load<__m128i>(src))); }
QFAST_INLINE V32 load_bfloat16(const void* src) {
  return V32(_mm256_cvtepu16_epi32(load<__m128i>(src))) << 16;
}
QFAST_INLINE V64 load_words(const void* src) {
  return V64(_mm256_cvtepu32_epi64(load<__m128i>(src)));
}

QFAST_INLINE __m128i pack_float16(V32 x) {
  return _mm256_cvtps_ph(__m256(x), _MM_FROUND_TO_NEAREST_INT);
}
QFAST_INLINE __m128i pack_bfloat16(V32 x) {
  const __m256i high = __m256i(x >> 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1));
}
QFAST_INLINE __m128i pack_words(V64 x) {
  const V32 low_words{0, 2, 4, 6, 0, 2, 4, 6};
  return _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(__m256i(x), __m256i(low_words)));
}

// Stores each magnitude, which is below 128, as a byte. It has `sign` too where `x` is negative.
QFAST_INLINE void store_bytes(char* dst, const V32 (&magnitudes)[4], const V32 (&x)[4], char sign) {
  const auto narrow = [](const V32(&v)[4]) QFAST_INLINE_LAMBDA {
    return _mm256_packs_epi16(_mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                              _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3])));
  };
  const __m256i signs = _mm256_cmpgt_epi8(__m256i{}, narrow(x)) & _mm256_set1_epi8(sign);
  const V32 order{0, 4, 1, 5, 2, 6, 3, 7};
  store(dst, _mm256_permutevar8x32_epi32(narrow(magnitudes) | signs, __m256i(order)));
}

// Only the last step crosses between the halves of a vector, which is slow.
template <int blocks, class V, class Combine>
QFAST_INLINE V combine_pairs(V a, V b, Combine combine) {
  const __m256 x = __m256(a), y = __m256(b);
  if constexpr (blocks == 8) {
    return combine(V(_mm256_blend_ps(x, y, 0xF0)), V(_mm256_permute2f128_ps(x, y, 0x21)));
  }
  return combine(V(_mm256_shuffle_ps(x, y, 0x88)), V(_mm256_shuffle_ps(x, y, 0xDD)));
}

using PhiloxLanes = V32;
constexpr int philox_ways = 3;

// One shuffle gathers the high words, and swaps the middle two lanes of each four. So words 1 and 3
// of a counter are kept swapped against words 0 and 2, which lines them up with those.
QFAST_INLINE V32 swap_middle(V32 x) { return V32(_mm256_shuffle_epi32(__m256i(x), 0xD8)); }

template <>
QFAST_INLINE Product<V32> multiply(V32 x, uint32_t factor) {
  const __m256i all = _mm256_set1_epi32(static_cast<int>(factor));
  const __m256i even = _mm256_mul_epu32(__m256i(x), all);
  const __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32(__m256i(x), 0xF5), all);
  return {V32(_mm256_shuffle_ps(__m256(even), __m256(odd), 0xDD)),
          V32(_mm256_mullo_epi32(__m256i(x), all))};
}

// Counters sit in the lanes in the order that lets `store_philox` stay within 128-bit blocks.
QFAST_INLINE V32 counter_order() { return V32{0, 2, 4, 6, 1, 3, 5, 7}; }

QFAST_INLINE PhiloxWords<V32> counters_at(const uint64_t* c) {
  const auto paired = [=](int at) {
    return __m256(_mm256_permute4x64_epi64(load<__m256i>(c + at), 0xD8));
  };
  const __m256 first = paired(0), second = paired(4);
  return {V32(_mm256_shuffle_ps(first, second, 0x88)),
          swap_middle(V32(_mm256_shuffle_ps(first, second, 0xDD))), V32{}, V32{}};
}

QFAST_INLINE void store_philox(uint32_t* dst, const PhiloxWords<V32>& words) {
  const __m256i w0 = __m256i(words.w0), w1 = __m256i(swap_middle(words.w1));
  const __m256i w2 = __m256i(words.w2), w3 = __m256i(swap_middle(words.w3));
  const __m256i low01 = _mm256_unpacklo_epi32(w0, w1), low23 = _mm256_unpacklo_epi32(w2, w3);
  const __m256i high01 = _mm256_unpackhi_epi32(w0, w1), high23 = _mm256_unpackhi_epi32(w2, w3);
  store(dst, _mm256_unpacklo_epi64(low01, low23));
  store(dst + 8, _mm256_unpackhi_epi64(low01, low23));
  store(dst + 16, _mm256_unpacklo_epi64(high01, high23));
  store(dst + 24, _mm256_unpackhi_epi64(high01, high23));
}

}  // namespace qfast::QFAST_ISA
