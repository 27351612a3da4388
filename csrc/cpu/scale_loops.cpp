// The loops over scales, compiled once for each instruction set.
#include "core/squared_error.h"
#include "cpu/maxima.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {
namespace {

// Calls `step(i, factor)` for each vector.
template <class V, class Step>
QFAST_INLINE void for_each_vector(const Spread& spread, int64_t count, Step step) {
  constexpr int lanes = Lanes<V>::count;
  const char* data = spread.data;
  const int shift = spread.shift;
  if (shift == 0) {
    for (int64_t i = 0; i < count; i += lanes) step(i, load<V>(data + i * sizeof(Word<V>)));
    return;
  }
  for (int64_t i = 0; i < count; i += granule) {
    const V factor = splat<V>(load<Word<V>>(data + (i >> shift) * sizeof(Word<V>)));
    QFAST_UNROLL
    for (int j = 0; j < granule; j += lanes) step(i + j, factor);
  }
}

template <class V>
void divide(const Scaling& scaling, const Spread& before, const char* src, char* dst,
            int64_t count) {
  const ScaleArithmetic<V> w{scaling.single != 0};
  const V least = splat<V>(scaling.rule == Rule::power_of_two);
  with_constant<false, true>(scaling.guarded != 0, [=](auto guarded) {
    with_constant<false, true>(scaling.divides(), [=](auto divides) {
      for_each_vector<V>(before, count, [=](int64_t i, V factor) {
        const V x = load<V>(src + i * sizeof(Word<V>));
        const V y = decltype(divides)::value ? w.div(x, factor) : w.mul(x, factor);
        store(dst + i * sizeof(Word<V>),
              decltype(guarded)::value ? guard_quotient(y, x, least) : y);
      });
    });
  });
}

template <class V>
void multiply(const Scaling& scaling, const Spread& after, const char* src, char* dst,
              int64_t count, bool stream) {
  const ScaleArithmetic<V> w{scaling.single != 0};
  const V largest = splat<V>(scaling.largest);
  with_constant<false, true>(stream, [=](auto stream) {
    for_each_vector<V>(after, count, [=](int64_t i, V factor) {
      const V q = w.settle(as_real(load<V>(src + i * sizeof(Word<V>))));
      const V y[] = {clamp(w.mul(q, factor), largest)};
      store_all<working_dtype<V>>(dst + i * sizeof(Word<V>), y, decltype(stream)::value);
    });
  });
}

template <class V>
void shift(const Scaling& scaling, const Spread& zero_point, bool subtracts, char* data,
           int64_t count) {
  // With a given zero point the sum must be exact.
  const ScaleArithmetic<V> w{scaling.single && scaling.rule == Rule::minmax};
  const V flip = splat<V>(subtracts ? Working<V>::sign : 0);
  for_each_vector<V>(zero_point, count, [=](int64_t i, V offset) {
    store(data + i * sizeof(Word<V>), w.add(load<V>(data + i * sizeof(Word<V>)), offset ^ flip));
  });
}

template <class V>
void count_errors(const Trials& trials, int64_t size, const Spread& amax, const char* x,
                  const char* y, uint64_t* counts, int64_t count) {
  using L = Lanes<V>;
  const SquaredError<V> error(trials, size);
  for_each_vector<V>(amax, count, [=](int64_t i, V largest) {
    const int64_t at = i * sizeof(Word<V>);
    const V relative = error.relative(load<V>(x + at), load<V>(y + at), error.factor(largest));
    store(counts + i, error.counted(L::template convert<typename L::Doubles>(as_real(relative))));
  });
}

template <class V>
QFAST_INLINE uint64_t choose_by_rule(const Scaling& scaling, const Plan& plan, const char* arrays,
                                     TensorScale tensor, const BlockScales blocks, int64_t count) {
  const ScaleRule<V> rule(scaling, tensor.amax, tensor.given);
  const bool minmax = scaling.rule == Rule::minmax;
  const int64_t end = count * sizeof(Word<V>);
  const auto round = [&](const Rounding<uint64_t>& rounding, char* data) {
    choose_round_loop(rounding.shape, rounding.mode, working_dtype<V>)(
        rounding, {data, data, nullptr, count, false, 0});
  };
  with_constant<false, true>(blocks.multiplier != nullptr, [&](auto searches) {
    for (int64_t at = 0; at < end; at += sizeof(V)) {
      V extent = load<V>(blocks.amax + at);
      if (minmax) {
        const V above = load<V>(blocks.above + at), below = load<V>(blocks.below + at);
        store(blocks.amax + at, max(above, below));
        extent = rule.span(above, below);
      }
      store(blocks.scale + at, decltype(searches)::value
                                   ? rule.candidate(extent, load<V>(blocks.multiplier + at))
                                   : rule.candidate(extent));
    }
  });
  if (plan.scale_table.exists()) {
    choose_table_loop(plan.to_scale.mode, working_dtype<V>)(
        plan.scale_table.in(arrays), plan.to_scale,
        {blocks.scale, blocks.scale, nullptr, count, false, 0});
  } else if (scaling.rule != Rule::power_of_two) {
    round(plan.to_scale, blocks.scale);
  }
  for (int64_t at = 0; at < end; at += sizeof(V)) {
    const V amax = load<V>(blocks.amax + at), scale = rule.settled(load<V>(blocks.scale + at));
    const Factors<V> factors = rule.factors(amax, scale);
    store(blocks.scale + at, rule.is_finite(amax) ? scale : splat<V>(Working<V>::nan));
    store(blocks.before + at, factors.before);
    store(blocks.after + at, factors.after);
    if (minmax) {
      store(blocks.zero_point + at,
            rule.unrounded_zero_point(amax, load<V>(blocks.below + at), scale));
    }
  }
  if (minmax) round(plan.nearest, blocks.zero_point);
  const V tensor_scale = rule.tensor_scale();
  return load<Word<V>>(&tensor_scale);
}

// Each rule gets loops of its own.
template <class V>
uint64_t choose(const Plan& plan, const char* arrays, TensorScale tensor, const BlockScales& blocks,
                int64_t count) {
  return with_constant<Rule::power_of_two, Rule::two_level_torchao>(
      plan.scaling.rule, [&](auto rule) {
        Scaling known = plan.scaling;
        known.rule = decltype(rule)::value;
        return choose_by_rule<V>(known, plan, arrays, tensor, blocks, count);
      });
}

template <class V>
constexpr ScaleLoops loops{raise_maxima<V>, choose<V>, divide<V>,
                           multiply<V>,     shift<V>,  count_errors<V>};

}  // namespace

const ScaleLoops& choose_scale_loops(DType working) {
  return working == DType::float64 ? loops<V64> : loops<V32>;
}

}  // namespace qfast::QFAST_ISA
