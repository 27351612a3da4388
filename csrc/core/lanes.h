// A lane type V is an unsigned integer of 32 or 64 bits, or a vector of them. The core is written
// with the operators that both have, `mask ? a : b` included, and with the functions below.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__CUDACC__)
#define QFAST_INLINE __host__ __device__ __forceinline__
#define QFAST_OUTLINE static __host__ __device__ __noinline__
#define QFAST_INLINE_LAMBDA
#define QFAST_RARELY(condition) __builtin_expect(!!(condition), 0)
#define QFAST_UNROLL _Pragma("unroll")
#define QFAST_UNROLL_SOME _Pragma("unroll 1")
#elif defined(_MSC_VER)
#define QFAST_INLINE __forceinline
#define QFAST_OUTLINE inline
#define QFAST_INLINE_LAMBDA
#define QFAST_RARELY(condition) (condition)
#define QFAST_UNROLL
#define QFAST_UNROLL_SOME
#define QFAST_NEVER_INLINE __declspec(noinline)
#else
#define QFAST_INLINE inline __attribute__((always_inline))
#define QFAST_OUTLINE inline
#define QFAST_INLINE_LAMBDA __attribute__((always_inline))
#define QFAST_RARELY(condition) __builtin_expect(!!(condition), 0)
#define QFAST_UNROLL _Pragma("GCC unroll 16")
#define QFAST_UNROLL_SOME _Pragma("GCC unroll 4")
#define QFAST_NEVER_INLINE __attribute__((noinline))
#endif

// Each build has a namespace of its own, or the linker could hand one build's code to another.
namespace qfast::QFAST_ISA {

// An instruction set specializes this for its vectors, with the members of ScalarLanes.
template <class V>
struct Lanes;

template <class W, class S, class R>
struct ScalarLanes {
  using Word = W;          // one lane
  using Signed = S;        // the same bits, signed
  using Real = R;          // the same bits, floating point
  using Doubles = double;  // as many lanes of float64
  using Singles = float;   // and of float32
  static constexpr int count = 1;

  // A shift by the lane's width or more, or by a negative count, gives zero.
  static QFAST_INLINE W shl(W x, W n) { return n < 8 * sizeof(W) ? x << n : 0; }
  static QFAST_INLINE W shr(W x, W n) { return n < 8 * sizeof(W) ? x >> n : 0; }
  static QFAST_INLINE bool any_less(S a, S b) { return a < b; }
  static QFAST_INLINE R sqrt(R x) { return std::sqrt(x); }
  // An entry of an aligned array of `size` words, which is readable for 16 words at least.
  static QFAST_INLINE W lookup(const char* array, int64_t /*size*/, W index) {
    return reinterpret_cast<const W*>(array)[index];
  }
  template <class To, class From>
  static QFAST_INLINE To convert(From x) {
    return static_cast<To>(x);
  }
};

template <>
struct Lanes<uint32_t> : ScalarLanes<uint32_t, int32_t, float> {};
template <>
struct Lanes<uint64_t> : ScalarLanes<uint64_t, int64_t, double> {
  static QFAST_INLINE double truncate(double x) { return ::trunc(x); }
  static QFAST_INLINE double floor(double x) { return ::floor(x); }
  using SingleWords = uint32_t;  // the bits of `Singles`
  static QFAST_INLINE float narrow(double x) { return static_cast<float>(x); }
  static QFAST_INLINE double widen(float x) { return x; }
};

template <class V>
using Word = typename Lanes<V>::Word;

template <class V>
constexpr int lane_bits = 8 * sizeof(Word<V>);

// Loads and stores take any alignment.
template <class T>
QFAST_INLINE T load(const void* src) {
  T value;
  std::memcpy(&value, src, sizeof value);
  return value;
}

template <class T>
QFAST_INLINE void store(void* dst, T value) {
  std::memcpy(dst, &value, sizeof value);
}

template <class To, class From>
QFAST_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&from);
}

template <class V>
QFAST_INLINE V splat(uint64_t word) {
  return V{} + static_cast<Word<V>>(word);
}

template <class V>
QFAST_INLINE auto as_signed(V x) {
  return bit_cast<typename Lanes<V>::Signed>(x);
}

template <class V>
QFAST_INLINE auto as_real(V x) {
  return bit_cast<typename Lanes<V>::Real>(x);
}

// Makes nvcc compute `x` here. It would otherwise branch around a value that only one side of a
// select needs, once for each element.
template <class V>
QFAST_INLINE V eagerly(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(V) == 4) {
    asm volatile("" : "+r"(x));
  } else {
    asm volatile("" : "+l"(x));
  }
#endif
  return x;
}

template <class V>
QFAST_INLINE V shl(V x, V n) {
  return Lanes<V>::shl(x, n);
}

template <class V>
QFAST_INLINE V shr(V x, V n) {
  return Lanes<V>::shr(x, n);
}

template <class V>
QFAST_INLINE V min_unsigned(V a, V b) {
  return a < b ? a : b;
}

// The rest take lanes as signed, which is all that AVX2 compares in one instruction.

template <class V>
QFAST_INLINE V sar(V x, int n) {
  return bit_cast<V>(as_signed(x) >> n);
}

template <class V>
QFAST_INLINE auto less(V a, V b) {
  return as_signed(a) < as_signed(b);
}

template <class V>
QFAST_INLINE bool any_less(V a, V b) {
  return Lanes<V>::any_less(as_signed(a), as_signed(b));
}

template <class V>
QFAST_INLINE V max(V a, V b) {
  const auto x = as_signed(a), y = as_signed(b);
  return bit_cast<V>(x > y ? x : y);
}

template <class V>
QFAST_INLINE V min(V a, V b) {
  const auto x = as_signed(a), y = as_signed(b);
  return bit_cast<V>(x < y ? x : y);
}

}  // namespace qfast::QFAST_ISA
