// A pack is the few neighbouring elements that a thread holds in registers. This moves packs
// between memory and the working dtype's lanes.
#pragma once

#include <cuda_fp16.h>

#include "core/constants.h"
#include "core/dispatch.h"
#include "core/patterns.h"
#include "cuda/launch.h"

#define QFAST_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define QFAST_CALLED static __device__ __noinline__
#define QFAST_ROLLED _Pragma("unroll 1")
#else
#define QFAST_CALLED inline
#define QFAST_ROLLED
#endif

namespace qfast::gpu {

QFAST_DEVICE int64_t thread_index() { return int64_t{blockIdx.x} * threads + threadIdx.x; }

template <class T, int n>
struct Pack {
  T at[n];
};

// What one instruction loads or stores.
template <int bytes>
using Vector = std::conditional_t<(bytes >= vector_bytes), uint4, uint2>;

// Where a pack lies. A short one, at the end of a run, is padded with zeros.
template <class Byte>
struct Span {
  Byte* first;
  int64_t stride;
  int count;

  template <class T, int n>
  QFAST_DEVICE bool is_vectors() const {
    return count == n && stride == sizeof(T) &&
           reinterpret_cast<uintptr_t>(first) % sizeof(Vector<n * sizeof(T)>) == 0;
  }
};

template <class T, int n>
QFAST_DEVICE Pack<T, n> read_vectors(const char* first) {
  using W = Vector<n * sizeof(T)>;
  constexpr int count = n * sizeof(T) / sizeof(W);
  Pack<W, count> vectors;
  QFAST_UNROLL
  for (int i = 0; i < count; ++i) vectors.at[i] = reinterpret_cast<const W*>(first)[i];
  return bit_cast<Pack<T, n>>(vectors);
}

template <class T, int n>
QFAST_DEVICE void write_vectors(char* first, const Pack<T, n>& pack) {
  using W = Vector<n * sizeof(T)>;
  constexpr int count = n * sizeof(T) / sizeof(W);
  const auto vectors = bit_cast<Pack<W, count>>(pack);
  // An assignment could be split up, and then merged with the stores of a short pack.
  QFAST_UNROLL
  for (int i = 0; i < count; ++i) __stwb(reinterpret_cast<W*>(first) + i, vectors.at[i]);
}

template <class T, int n>
QFAST_DEVICE Pack<T, n> read_each(const Span<const char>& span) {
  Pack<T, n> pack;
  QFAST_UNROLL
  for (int j = 0; j < n; ++j) {
    pack.at[j] = j < span.count ? *reinterpret_cast<const T*>(span.first + j * span.stride) : T{};
  }
  return pack;
}

template <class T, int n>
QFAST_DEVICE Pack<T, n> read(const Span<const char>& span) {
  return span.is_vectors<T, n>() ? read_vectors<T, n>(span.first) : read_each<T, n>(span);
}

template <class T, int n>
QFAST_DEVICE void write(const Span<char>& span, const Pack<T, n>& pack) {
  if (span.is_vectors<T, n>()) return write_vectors(span.first, pack);
  QFAST_UNROLL
  for (int j = 0; j < n; ++j) {
    if (j < span.count) *reinterpret_cast<T*>(span.first + j * span.stride) = pack.at[j];
  }
}

template <class T, int n, class Change>
QFAST_DEVICE auto each(const Pack<T, n>& pack, Change change) {
  Pack<decltype(change(pack.at[0], 0)), n> changed;
  QFAST_UNROLL
  for (int j = 0; j < n; ++j) changed.at[j] = change(pack.at[j], j);
  return changed;
}

template <DType dtype>
using Bits = std::conditional_t<dtype == DType::float64, uint64_t,
                                std::conditional_t<dtype == DType::float32, uint32_t, uint16_t>>;

// The widest dtype that lanes of V carry.
template <class V>
constexpr DType working_dtype = sizeof(V) == 8 ? DType::float64 : DType::float32;

template <class V, DType dtype>
QFAST_DEVICE V to_working(Bits<dtype> bits) {
  if constexpr (dtype == working_dtype<V>) {
    return bits;
  } else if constexpr (sizeof(V) == 8) {
    return widen<Binary32>(V{to_working<uint32_t, dtype>(bits)});
  } else if constexpr (dtype == DType::float16) {
    return bit_cast<V>(__half2float(__ushort_as_half(bits)));
  } else {
    return V{bits} << 16;
  }
}

// The dtype holds the value, so this never rounds.
template <DType dtype, class V>
QFAST_DEVICE Bits<dtype> from_working(V x) {
  if constexpr (dtype == working_dtype<V>) {
    return x;
  } else if constexpr (sizeof(V) == 8) {
    return from_working<dtype>(static_cast<uint32_t>(narrow<Binary32>(x)));
  } else if constexpr (dtype == DType::float16) {
    // A GPU's NaN is all ones, where every other backend's has only the top mantissa bit.
    const uint16_t bits = __half_as_ushort(__float2half_rn(as_real(x)));
    return bits == Binary16::sign - 1 ? Binary16::nan : bits;
  } else {
    return static_cast<uint16_t>(x >> 16);
  }
}

}  // namespace qfast::gpu
