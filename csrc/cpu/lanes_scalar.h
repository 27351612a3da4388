// One lane, in standard C++. Every build provides the names that this file defines.
#pragma once

#include "core/patterns.h"
#include "core/philox.h"

namespace qfast::QFAST_ISA {

using V32 = uint32_t;
using V64 = uint64_t;

template <class T>
QFAST_INLINE void store_streaming(void* dst, T value) {
  store(dst, value);
}

inline void fence() {}

QFAST_INLINE V32 load_float16(const void* src) { return widen<Binary16>(V32{load<uint16_t>(src)}); }
QFAST_INLINE V32 load_bfloat16(const void* src) { return V32{load<uint16_t>(src)} << 16; }
QFAST_INLINE V64 load_words(const void* src) { return load<uint32_t>(src); }

QFAST_INLINE uint16_t pack_float16(V32 x) { return static_cast<uint16_t>(narrow<Binary16>(x)); }
QFAST_INLINE uint16_t pack_bfloat16(V32 x) { return static_cast<uint16_t>(x >> 16); }
QFAST_INLINE uint32_t pack_words(V64 x) { return static_cast<uint32_t>(x); }

// Combines each two neighbouring lanes, of `a` and then of `b`.
template <int blocks, class Combine>
QFAST_INLINE V32 combine_pairs(V32 a, V32 b, Combine combine) {
  return combine(a, b);
}

using PhiloxLanes = V32;
constexpr int philox_ways = 2;

// Which of a run of counters each lane takes.
QFAST_INLINE V32 counter_order() { return 0; }

QFAST_INLINE PhiloxWords<V32> counters_at(const uint64_t* counters) {
  return {static_cast<V32>(*counters), static_cast<V32>(*counters >> 32), 0, 0};
}

// Each counter's four words, in order.
QFAST_INLINE void store_philox(uint32_t* dst, const PhiloxWords<V32>& words) { store(dst, words); }

}  // namespace qfast::QFAST_ISA
