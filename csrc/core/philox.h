// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
#pragma once

#include "core/lanes.h"

namespace qfast::QFAST_ISA {

// Only the low 32 bits of each lane count, so that 64-bit lanes need no masking.
template <class V>
struct PhiloxWords {
  V w0, w1, w2, w3;
};

template <class V>
struct Product {
  V high, low;
};

constexpr int philox_rounds = 10;

// `Lanes<V>` has no multiply, because only the lane type that suits Philox needs one.
template <class V>
QFAST_INLINE Product<V> multiply(V x, uint32_t factor);

template <>
QFAST_INLINE Product<uint32_t> multiply(uint32_t x, uint32_t factor) {
  const uint64_t product = uint64_t{x} * factor;
  return {static_cast<uint32_t>(product >> 32), static_cast<uint32_t>(product)};
}

// The key of each round, in every lane.
template <class V>
struct PhiloxKeys {
  V low[philox_rounds], high[philox_rounds];

  QFAST_INLINE explicit PhiloxKeys(uint64_t key) {
    for (uint32_t round = 0; round < philox_rounds; ++round) {
      low[round] = splat<V>(static_cast<uint32_t>(key) + round * 0x9E3779B9u);
      high[round] = splat<V>(static_cast<uint32_t>(key >> 32) + round * 0xBB67AE85u);
    }
  }
};

// Turns counters into random words. A round waits on a multiply, so several run side by side.
template <class V, int ways>
QFAST_INLINE void philox(PhiloxWords<V> (&words)[ways], const PhiloxKeys<V>& keys) {
  QFAST_UNROLL
  for (int round = 0; round < philox_rounds; ++round) {
    QFAST_UNROLL
    for (PhiloxWords<V>& c : words) {
      const Product<V> p0 = multiply(c.w0, 0xD2511F53u);
      const Product<V> p2 = multiply(c.w2, 0xCD9E8D57u);
      c = {p2.high ^ c.w1 ^ keys.low[round], p2.low, p0.high ^ c.w3 ^ keys.high[round], p0.low};
    }
  }
}

}  // namespace qfast::QFAST_ISA
