// The loops over Philox, compiled once for each instruction set.
#include "cpu/build.h"

namespace qfast::QFAST_ISA {
namespace {

template <class Counters>
QFAST_INLINE void philox_loop(uint64_t key, int64_t count, uint32_t* words, Counters counters) {
  constexpr int lanes = Lanes<PhiloxLanes>::count;
  static_assert(philox_batch % (lanes * philox_ways) == 0);
  const PhiloxKeys<PhiloxLanes> keys(key);
  for (int64_t i = 0; i < count; i += lanes * philox_ways) {
    PhiloxWords<PhiloxLanes> batch[philox_ways];
    QFAST_UNROLL
    for (int way = 0; way < philox_ways; ++way) batch[way] = counters(i + way * lanes);
    philox(batch, keys);
    QFAST_UNROLL
    for (int way = 0; way < philox_ways; ++way)
      store_philox(words + 4 * (i + way * lanes), batch[way]);
  }
}

}  // namespace

void philox_from(uint64_t key, uint64_t first, int64_t count, uint32_t* words) {
  const PhiloxLanes high = splat<PhiloxLanes>(first >> 32);
  PhiloxLanes next = splat<PhiloxLanes>(first) + counter_order();
  philox_loop(key, count, words, [&](int64_t) {
    const PhiloxLanes low = next;
    next += Lanes<PhiloxLanes>::count;
    return PhiloxWords<PhiloxLanes>{low, high, {}, {}};
  });
}

void philox_at(uint64_t key, const uint64_t* counters, int64_t count, uint32_t* words) {
  philox_loop(key, count, words, [=](int64_t i) { return counters_at(counters + i); });
}

}  // namespace qfast::QFAST_ISA
