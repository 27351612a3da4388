// Moves each dtype between memory and lanes of its carrier.
#pragma once

#include "cpu/build.h"

namespace qfast::QFAST_ISA {

template <DType dtype>
using LanesOf = std::conditional_t<dtype == DType::float64, V64, V32>;

template <DType dtype>
constexpr int64_t bytes = bytes_of(dtype);

template <DType dtype>
QFAST_INLINE LanesOf<dtype> load_carrier(const char* src) {
  if constexpr (dtype == DType::float16) {
    return load_float16(src);
  } else if constexpr (dtype == DType::bfloat16) {
    return load_bfloat16(src);
  } else {
    return load<LanesOf<dtype>>(src);
  }
}

// The dtype holds every value that it is given, so packing never rounds.
template <DType dtype>
QFAST_INLINE auto pack_carrier(LanesOf<dtype> x) {
  if constexpr (dtype == DType::float16) {
    return pack_float16(x);
  } else if constexpr (dtype == DType::bfloat16) {
    return pack_bfloat16(x);
  } else {
    return x;
  }
}

// The address may lie past the end of the input, so it is formed as an integer.
QFAST_INLINE void prefetch([[maybe_unused]] const char* at, [[maybe_unused]] int64_t ahead) {
#ifndef _MSC_VER
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + ahead));
#endif
}

template <class V>
QFAST_INLINE V load_noise(const uint32_t* noise) {
  if constexpr (lane_bits<V> == 64) {
    return load_words(noise) << 32;
  } else {
    return load<V>(noise);
  }
}

// The processor's own prefetcher stops at each page boundary.
constexpr int64_t prefetch_distance = 4096;

template <DType dtype, int count, class V>
QFAST_INLINE void store_all(char* dst, const V (&y)[count], bool stream) {
  constexpr int64_t step = Lanes<V>::count * bytes<dtype>;
  if (stream) {
    QFAST_UNROLL
    for (int j = 0; j < count; ++j) store_streaming(dst + j * step, pack_carrier<dtype>(y[j]));
  } else {
    QFAST_UNROLL
    for (int j = 0; j < count; ++j) store(dst + j * step, pack_carrier<dtype>(y[j]));
  }
}

}  // namespace qfast::QFAST_ISA
