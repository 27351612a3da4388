// What the builds on GCC and Clang vectors share. QFAST_VECTOR_BYTES gives the width.
#pragma once

#include "core/philox.h"

namespace qfast::QFAST_ISA {

using V32 = uint32_t __attribute__((vector_size(QFAST_VECTOR_BYTES)));
using V64 = uint64_t __attribute__((vector_size(QFAST_VECTOR_BYTES)));

// Magnitudes of 16-bit floats. They are signed, as lanes are to `max`.
using V16 = int16_t __attribute__((vector_size(QFAST_VECTOR_BYTES)));

// It compares lanes as their own type has them.
template <class V>
QFAST_INLINE V max_of(V a, V b) {
  return a > b ? a : b;
}

QFAST_INLINE V32 lane_numbers() {
  V32 numbers{};
  for (unsigned lane = 0; lane < sizeof(V32) / 4; ++lane) numbers[lane] = lane;
  return numbers;
}

struct VectorLanes {
  template <class V>
  static QFAST_INLINE V lookup_each(const char* array, V index) {
    V found{};
    for (int lane = 0; lane < Lanes<V>::count; ++lane) {
      found[lane] = load<Word<V>>(array + index[lane] * sizeof(Word<V>));
    }
    return found;
  }

  template <class To, class From>
  static QFAST_INLINE To convert(From x) {
    return __builtin_convertvector(x, To);
  }
};

struct VectorLanes32 : VectorLanes {
  using Word = uint32_t;
  using Signed = int32_t __attribute__((vector_size(QFAST_VECTOR_BYTES)));
  using Real = float __attribute__((vector_size(QFAST_VECTOR_BYTES)));
  using Doubles = double __attribute__((vector_size(2 * QFAST_VECTOR_BYTES)));
  using Singles = Real;
  static constexpr int count = QFAST_VECTOR_BYTES / 4;
};

struct VectorLanes64 : VectorLanes {
  using Word = uint64_t;
  using Signed = int64_t __attribute__((vector_size(QFAST_VECTOR_BYTES)));
  using Real = double __attribute__((vector_size(QFAST_VECTOR_BYTES)));
  using Doubles = Real;
  using Singles = float __attribute__((vector_size(QFAST_VECTOR_BYTES / 2)));
  using SingleWords = uint32_t __attribute__((vector_size(QFAST_VECTOR_BYTES / 2)));
  static constexpr int count = QFAST_VECTOR_BYTES / 8;
};

}  // namespace qfast::QFAST_ISA
