// Moves each dtype between memory and lanes of its working dtype.
#pragma once

#include "cpu/build.h"

namespace qfast::QFAST_ISA {

template <DType dtype>
using LanesOf = std::conditional_t<dtype == DType::float64, V64, V32>;

template <DType dtype>
constexpr int64_t bytes = bytes_of(dtype);

template <DType dtype>
QFAST_INLINE LanesOf<dtype> load_working(const char* src) {
  if constexpr (dtype == DType::float16) {
    return load_float16(src);
  } else if constexpr (dtype == DType::bfloat16) {
    return load_bfloat16(src);
  } else {
    return load<LanesOf<dtype>>(src);
  }
}

// A bfloat16 is cut short. A float16 is rounded to nearest, in the default environment.
template <DType dtype>
QFAST_INLINE auto pack_working(LanesOf<dtype> x) {
  if constexpr (dtype == DType::float16) {
    return pack_float16(x);
  } else if constexpr (dtype == DType::bfloat16) {
    return pack_bfloat16(x);
  } else {
    return x;
  }
}

template <class V>
constexpr DType working_dtype = lane_bits<V> == 64 ? DType::float64 : DType::float32;

// The address may lie past the end of the input, so it is an integer.
template <int64_t span>
QFAST_INLINE void prefetch([[maybe_unused]] uintptr_t address) {
#ifndef _MSC_VER
  QFAST_UNROLL
  for (int64_t line = 0; line < span; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line));
  }
#endif
}

QFAST_INLINE uintptr_t address_ahead(const char* at) {
  return reinterpret_cast<uintptr_t>(at) + prefetch_distance;
}

template <class V>
QFAST_INLINE V load_noise(const uint32_t* noise) {
  if constexpr (lane_bits<V> == 64) {
    return load_words(noise) << 32;
  } else {
    return load<V>(noise);
  }
}

template <DType dtype, int count, class V>
QFAST_INLINE void store_all(char* dst, const V (&y)[count], bool stream) {
  constexpr int64_t step = Lanes<V>::count * bytes<dtype>;
  if (stream) {
    QFAST_UNROLL
    for (int j = 0; j < count; ++j) store_streaming(dst + j * step, pack_working<dtype>(y[j]));
  } else {
    QFAST_UNROLL
    for (int j = 0; j < count; ++j) store(dst + j * step, pack_working<dtype>(y[j]));
  }
}

}  // namespace qfast::QFAST_ISA
