// A 128-bit vector as four words, each of which is one float32 or a pair of 16-bit values. The GPU
// works on both values of a pair in one instruction.
#pragma once

#include <cuda_bf16.h>

#include "cuda/packs.cuh"

namespace qfast::gpu {

using Words = Pack<uint32_t, vector_bytes / 4>;

template <DType dtype>
constexpr int in_word = 4 / bytes_of(dtype);

template <DType dtype>
constexpr int in_vector = vector_bytes / bytes_of(dtype);

QFAST_DEVICE __nv_bfloat162 as_pair(uint32_t word) { return bit_cast<__nv_bfloat162>(word); }

// The high halves of two words, and their low halves, as pairs.
QFAST_INLINE uint32_t high_halves(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xFFFF0000); }
QFAST_INLINE uint32_t low_halves(uint32_t a, uint32_t b) { return (a & 0xFFFF) | b << 16; }

// A vector past the last is zeros.
QFAST_DEVICE Words read_words(const char* array, uint32_t vector, uint32_t vectors) {
  return vector < vectors ? read_vectors<uint32_t, 4>(array + size_t{vector} * vector_bytes)
                          : Words{};
}

// As float32 patterns.
template <DType dtype, int n>
QFAST_DEVICE auto values_in(const Pack<uint32_t, n>& words) {
  return each(Pack<uint32_t, n * in_word<dtype>>{}, [&](uint32_t, int j) {
    const uint32_t word = words.at[j / in_word<dtype>];
    if constexpr (dtype == DType::bfloat16) {
      return j % 2 ? word & 0xFFFF0000 : word << 16;
    } else {
      return to_working<uint32_t, dtype>(
          static_cast<Bits<dtype>>(j % in_word<dtype> ? word >> 16 : word));
    }
  });
}

// Rounds to nearest even, as a plan's `storing` does for a value within the dtype's range.
template <DType dtype>
QFAST_DEVICE Words words_of(const Pack<uint32_t, in_vector<dtype>>& values) {
  return each(Words{}, [&](uint32_t, int j) {
    if constexpr (dtype == DType::float32) {
      return values.at[j];
    } else {
      const float low = as_real(values.at[2 * j]), high = as_real(values.at[2 * j + 1]);
      return dtype == DType::float16 ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                                     : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
  });
}

// Of the magnitudes in each place of two words, or some NaN if either is one. bfloat16's operations
// serve float16 too: its patterns are in the same order, and a NaN of bfloat16 is one of float16.
template <DType dtype>
QFAST_DEVICE uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  return dtype == DType::float32 ? max(a, b)
                                 : bit_cast<uint32_t>(__hmax2_nan(as_pair(a), as_pair(b)));
}

// How far the values in each place reach above zero. `larger_magnitudes` puts negative ones lowest.
template <DType dtype>
QFAST_DEVICE uint32_t furthest_above(const Words& x) {
  uint32_t above = 0;
  QFAST_UNROLL
  for (const uint32_t word : x.at) above = larger_magnitudes<dtype>(above, word);
  return above;
}

template <DType dtype>
QFAST_DEVICE uint32_t furthest_below(const Words& x) {
  constexpr uint32_t signs = dtype == DType::float32 ? 0x80000000 : 0x80008000;
  return furthest_above<dtype>(each(x, [](uint32_t word, int) { return word ^ signs; }));
}

template <DType dtype>
QFAST_DEVICE uint32_t largest_magnitudes(const Words& x) {
  const Words a = each(x, [](uint32_t word, int) {
    return dtype == DType::float32 ? word & uint32_t{Binary32::sign - 1}
                                   : bit_cast<uint32_t>(__habs2(as_pair(word)));
  });
  return larger_magnitudes<dtype>(larger_magnitudes<dtype>(a.at[0], a.at[1]),
                                  larger_magnitudes<dtype>(a.at[2], a.at[3]));
}

}  // namespace qfast::gpu
