// The random word of each element of a pack.
#pragma once

#include "call/operands.h"
#include "core/philox.h"
#include "cuda/packs.cuh"

namespace qfast::gpu {

struct Randomness {
  Noise noise;
  const uint64_t* key;  // read by the kernel, so that a graph's replay sees each new one
  int unused_bits;

  QFAST_DEVICE uint64_t current_key() const { return key ? *key : noise.key; }

  // From an integer of given noise, read as unsigned.
  template <class T>
  QFAST_DEVICE uint32_t word_of(T r) const {
    const auto extended = static_cast<uint32_t>(static_cast<std::make_signed_t<T>>(r));
    return (noise.is_signed ? extended : static_cast<uint32_t>(r)) << unused_bits;
  }
};

// Philox runs in 64-bit lanes, of which nvcc keeps the low halves, for the sake of this multiply.
// After the 32-bit lanes' own, ptxas spends an instruction on adding zero to the high word.
template <>
QFAST_INLINE Product<uint64_t> multiply(uint64_t x, uint32_t factor) {
  Product<uint32_t> product = multiply(static_cast<uint32_t>(x), factor);
#ifdef __CUDA_ARCH__
  asm("{.reg .u64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide;}"
      : "=r"(product.low), "=r"(product.high)
      : "r"(static_cast<uint32_t>(x)), "r"(factor));
#endif
  return {product.high, product.low};
}

QFAST_DEVICE PhiloxWords<uint32_t> words_around(uint64_t key, uint64_t index) {
  PhiloxWords<uint64_t> words[] = {{index >> 2, index >> 34, 0, 0}};
  philox(words, PhiloxKeys<uint64_t>(key));
  const auto low = [](uint64_t word) { return static_cast<uint32_t>(word); };
  return {low(words[0].w0), low(words[0].w1), low(words[0].w2), low(words[0].w3)};
}

QFAST_CALLED uint32_t word_at(uint64_t key, uint64_t index) {
  const auto [w0, w1, w2, w3] = words_around(key, index);
  return index & 2 ? (index & 1 ? w3 : w2) : (index & 1 ? w1 : w0);
}

// For the elements from `first` on, which share their counters.
template <int n>
QFAST_DEVICE Pack<uint32_t, n> consecutive_words(uint64_t key, uint64_t first) {
  constexpr int counters = (n + 3) / 4, size = 4 * counters + 4;
  const int phase = static_cast<int>(first % 4);
  uint32_t all[size] = {};
  QFAST_UNROLL
  for (int c = 0; c <= counters; ++c) {
    if (c < counters || phase + n > 4 * counters) {
      const auto [w0, w1, w2, w3] = words_around(key, first + 4 * c);
      all[4 * c] = w0, all[4 * c + 1] = w1, all[4 * c + 2] = w2, all[4 * c + 3] = w3;
    }
  }
  // Indexing by the phase would move the array from registers to memory.
  if (phase != 0) {
    QFAST_UNROLL
    for (int j = 0; j + 1 < size; ++j) all[j] = phase & 1 ? all[j + 1] : all[j];
    QFAST_UNROLL
    for (int j = 0; j + 2 < size; ++j) all[j] = phase & 2 ? all[j + 2] : all[j];
  }
  return each(Pack<uint32_t, n>{}, [&](uint32_t, int j) { return all[j]; });
}

// `at` and `stride` count as the noise's offsets do.
template <int n>
QFAST_DEVICE Pack<uint32_t, n> words_for(const Randomness& random, int64_t at, int64_t stride,
                                         int count) {
  const Noise& noise = random.noise;
  if (noise.data) {
    return with_unsigned(noise.bytes, [&](auto zero) {
      using T = decltype(zero);
      return each(read<T, n>({noise.data + at, stride, count}),
                  [&](T r, int) { return random.word_of(r); });
    });
  }
  const uint64_t key = random.current_key(), first = noise.offset + at;
  if (stride == 1) return consecutive_words<n>(key, first);
  return each(Pack<uint32_t, n>{},
              [&](uint32_t, int j) { return word_at(key, first + j * stride); });
}

}  // namespace qfast::gpu
