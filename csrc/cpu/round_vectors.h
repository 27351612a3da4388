// The loop that takes a run through the rounding core.
#pragma once

#include "core/by_addition.h"
#include "core/round.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {

// Vectors that are tested together for values that need the slow path.
constexpr int group = Lanes<V32>::count > 1 ? 4 : 1;

template <Shape shape, Mode mode, DType dtype, bool adds, class Enter, class Leave>
QFAST_INLINE void round_groups(const Rounding<uint64_t>& scalars, const Run run, Enter enter,
                               Leave leave) {
  using V = LanesOf<dtype>;
  constexpr int lanes = Lanes<V>::count;
  const Rounding<V> rounding = broadcast<V>(scalars);
  const ByAddition<V> by_addition(scalars.constants);
  const auto read = [&](int64_t i) QFAST_INLINE_LAMBDA {
    return enter(load_working<dtype>(run.src + i * bytes<dtype>), i);
  };
  const auto noise = [&](int64_t i) QFAST_INLINE_LAMBDA {
    return is_stochastic(mode) ? load_noise<V>(run.words + i) : V{};
  };
  for (int64_t i = 0; i < run.count;) {
    for (; i + group * lanes <= run.count; i += group * lanes) {
      V x[group];
      QFAST_UNROLL
      for (int j = 0; j < group; ++j) x[j] = read(i + j * lanes);
      prefetch<group * lanes * bytes<dtype>>(run.ahead + i * bytes<dtype>);
      if (!run.stream)
        prefetch<group * lanes * bytes<dtype>>(address_ahead(run.dst + i * bytes<dtype>));
      if (QFAST_RARELY((needs_slow_path<shape, mode>(x, rounding.constants)))) break;
      QFAST_UNROLL
      for (int j = 0; j < group; ++j) {
        const int64_t at = i + j * lanes;
        x[j] = leave(adds ? by_addition(x[j])
                          : round_lanes<shape, mode, Path::fast>(x[j], noise(at), rounding),
                     at);
      }
      store_all<dtype>(run.dst + i * bytes<dtype>, x, run.stream);
    }
    for (const int64_t end = i + group * lanes; i < end && i < run.count; i += lanes) {
      const V y[] = {leave(round_lanes<shape, mode, Path::slow>(read(i), noise(i), rounding), i)};
      store_all<dtype>(run.dst + i * bytes<dtype>, y, run.stream);
    }
  }
}

// `enter(x, i)` and `leave(q, i)` change the vector at element i before and after it is rounded.
template <Shape shape, Mode mode, DType dtype, class Enter, class Leave>
QFAST_INLINE void round_vectors(const Rounding<uint64_t>& scalars, const Run& run, Enter enter,
                                Leave leave) {
  // The scalar build keeps to the core, and is the one that may meet x87's wider additions.
  if constexpr (shape == Shape::grid && mode == Mode::nearest_even && group > 1) {
    if (ByAddition<LanesOf<dtype>>::serves(scalars)) {
      return round_groups<shape, mode, dtype, true>(scalars, run, enter, leave);
    }
  }
  round_groups<shape, mode, dtype, false>(scalars, run, enter, leave);
}

}  // namespace qfast::QFAST_ISA
