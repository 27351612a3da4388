// The loops over a table, compiled once for each instruction set.
#include "core/round.h"
#include "core/table.h"
#include "cpu/buckets.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {
namespace {

// A search is a chain of dependent steps, so several vectors take each step together.
template <Mode mode, DType dtype, int group, class V>
QFAST_INLINE void round_group(const Table& table, const Constants<V>& k, const Run& run,
                              int64_t i) {
  constexpr int lanes = Lanes<V>::count;
  V x[group], index[group] = {};
  QFAST_UNROLL
  for (int j = 0; j < group; ++j) x[j] = load<V>(run.src + (i + j * lanes) * bytes<dtype>);
  prefetch<group * sizeof(V)>(run.ahead + i * bytes<dtype>);
  for (int level = 0; level < table.levels; ++level) {
    QFAST_UNROLL
    for (int j = 0; j < group; ++j) index[j] = descend(index[j], ordered(x[j]), table, level);
  }
  QFAST_UNROLL
  for (int j = 0; j < group; ++j) {
    if constexpr (is_stochastic(mode)) {
      index[j] =
          draw_index<mode>(index[j], x[j], load_noise<V>(run.words + i + j * lanes), table, k);
    }
    x[j] = table_value(index[j], x[j], table);
  }
  store_all<dtype>(run.dst + i * bytes<dtype>, x, run.stream);
}

// The lookups are plain loads, which no build's gather beats. A loop of nothing else keeps many of
// them in flight.
void round_by_buckets(const Table table, const Run run) {
  using C = Working<V32>;
  constexpr int64_t batch = 128, lanes = Lanes<V32>::count;
  alignas(64) int32_t places[batch];
  alignas(64) uint32_t keys[batch], results[batch];
  const Bucket* middle = table.buckets.middle;
  for (int64_t first = 0; first < run.count; first += batch) {
    const int64_t count = run.count - first < batch ? run.count - first : batch;
    const char* src = run.src + 4 * first;
    for (int64_t i = 0; i < count; i += lanes) {
      const V32 x = load<V32>(src + 4 * i);
      store(places + i, bucket_of(x, table.buckets));
      store(keys + i, ordered(x) ^ splat<V32>(C::sign));
    }
    for (int64_t i = 0; i < count; i += granule) {
      prefetch<4 * granule>(run.ahead + 4 * (first + i));
      QFAST_UNROLL
      for (int64_t j = i; j < i + granule; ++j) {
        const int64_t place = places[j];
        results[j] = middle[place + (middle[place].threshold < keys[j])].result;
      }
    }
    for (int64_t i = 0; i < count; i += lanes) {
      const V32 x = load<V32>(src + 4 * i);
      V32 y[] = {load<V32>(results + i)};
      const V32 magnitude = y[0] == crowded ? splat<V32>(C::nan) : x & splat<V32>(C::sign - 1);
      if (QFAST_RARELY(any_less(splat<V32>(C::infinity), magnitude))) {
        y[0] = round_to_table<Mode::nearest_even>(x, V32{}, table, Constants<V32>{});
      }
      store_all<DType::float32>(run.dst + 4 * (first + i), y, run.stream);
    }
  }
}

template <Mode mode, DType dtype>
void table_loop(const Table& shared, const Rounding<uint64_t>& rounding, const Run& given) {
  using V = LanesOf<dtype>;
  constexpr int lanes = Lanes<V>::count;
  if (dtype == DType::float32 && shared.buckets.middle) return round_by_buckets(shared, given);
  const Table table = shared;
  const Run run = given;
  const Constants<V> k = broadcast<V>(rounding).constants;
  int64_t i = 0;
  for (; i + 4 * lanes <= run.count; i += 4 * lanes) round_group<mode, dtype, 4>(table, k, run, i);
  for (; i < run.count; i += lanes) round_group<mode, dtype, 1>(table, k, run, i);
}

}  // namespace

TableLoop choose_table_loop(Mode mode, DType working) {
  if (working == DType::float32) return table_loop<Mode::nearest_even, DType::float32>;
  if (!is_stochastic(mode)) return table_loop<Mode::nearest_even, DType::float64>;
  return with_constant<Mode::stochastic, Mode::stochastic_c>(
      mode, [](auto m) -> TableLoop { return table_loop<decltype(m)::value, DType::float64>; });
}

}  // namespace qfast::QFAST_ISA
