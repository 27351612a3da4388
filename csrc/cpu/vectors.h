// What the builds on GCC and Clang vectors share. QFAST_VECTOR_BYTES gives the width.
#pragma once

#include "core/philox.h"

namespace qfast::QFAST_ISA {

using V32 = uint32_t __attribute__((vector_size(QFAST_VECTOR_BYTES)));
using V64 = uint64_t __attribute__((vector_size(QFAST_VECTOR_BYTES)));

struct VectorLanes {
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
  static constexpr int count = QFAST_VECTOR_BYTES / 4;
};

struct VectorLanes64 : VectorLanes {
  using Word = uint64_t;
  using Signed = int64_t __attribute__((vector_size(QFAST_VECTOR_BYTES)));
  using Real = double __attribute__((vector_size(QFAST_VECTOR_BYTES)));
  using Doubles = Real;
  static constexpr int count = QFAST_VECTOR_BYTES / 8;
};

}  // namespace qfast::QFAST_ISA
