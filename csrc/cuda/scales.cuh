// From a block's amax to its factors, and what they do to a pack.
#pragma once

#include "core/round.h"
#include "core/scaling.h"
#include "core/table.h"
#include "cuda/job.h"
#include "cuda/packs.cuh"

namespace qfast::gpu {

template <class V>
struct Chooser {
  Chooser(const Job& job, const char* tensor_amax)
      : scaling(job.plan.scaling),
        to_scale(broadcast<V>(job.plan.to_scale)),
        table(job.plan.scale_table.in(job.table)),
        is_given(job.gives_tensor_scale()),
        of_tensor(reinterpret_cast<const V*>(is_given ? job.scales.before : tensor_amax)),
        kept(reinterpret_cast<V*>(job.block_scales)),
        blocks(job.blocks) {}

  QFAST_DEVICE ScaleRule<V> rule() const {
    const V word = of_tensor ? *of_tensor : 0;
    return {scaling, word, is_given ? word : 0};
  }

  // The same in fewer instructions, for a kernel that knows its rule and is given no tensor scale.
  QFAST_DEVICE ScaleRule<V> known(Rule rule, V tensor_amax = 0) const {
    Scaling k = scaling;
    k.rule = rule;
    return {k, tensor_amax};
  }

  // A bad tensor scale on the device arrives as NaN, and then every block counts as holding one.
  static QFAST_DEVICE V seen(const ScaleRule<V>& rule, V amax) {
    return rule.is_finite(rule.tensor_scale()) ? amax : splat<V>(Working<V>::nan);
  }

  // Takes what `ScaleRule::candidate` does.
  template <class... Multiplier>
  QFAST_DEVICE V scale_for(const ScaleRule<V>& rule, V amax, Multiplier... multiplier) const {
    V scale = rule.candidate(amax, multiplier...);
    if (table.levels >= 0) {
      scale = round_to_table<Mode::nearest_even>(scale, V{}, table, to_scale.constants);
    } else if (scaling.rule != Rule::power_of_two) {
      scale = round_lanes<Shape::grid, Mode::nearest_even, Path::slow>(scale, V{}, to_scale);
    }
    return rule.settled(scale);
  }

  // One thread of each block keeps its scale, for a caller who asked.
  QFAST_DEVICE void keep(const ScaleRule<V>& rule, int64_t block, V amax, V scale) const {
    if (!kept) return;
    kept[block] = amax;
    kept[blocks + block] = rule.is_finite(amax) ? scale : splat<V>(Working<V>::nan);
    if (block == 0) kept[2 * blocks] = rule.tensor_scale();
  }

  QFAST_DEVICE void keep_zero_point(int64_t block, V zero_point) const {
    if (kept) kept[2 * blocks + 1 + block] = zero_point;
  }

  QFAST_DEVICE Factors<V> choose(const ScaleRule<V>& rule, V amax, int64_t block,
                                 bool keeps) const {
    amax = seen(rule, amax);
    const V scale = scale_for(rule, amax);
    if (keeps) keep(rule, block, amax, scale);
    return rule.factors(amax, scale);
  }

  Scaling scaling;
  Rounding<V> to_scale;
  Table table;
  bool is_given;
  const V* of_tensor;  // its scale if that is given, and otherwise any amax
  V* kept;
  int64_t blocks;
};

// Before the rounding. There is one factor, or one for each element.
template <class V, int n, int blocks>
QFAST_DEVICE void scale_down(Pack<V, n>& x, const Pack<V, blocks>& before, const Scaling& scaling) {
  const ScaleArithmetic<V> w{scaling.single != 0};
  Pack<V, n> q;
  if (scaling.divides()) {
    q = each(x, [&](V v, int j) { return w.div(v, before.at[j % blocks]); });
  } else {
    q = each(x, [&](V v, int j) { return w.mul(v, before.at[j % blocks]); });
  }
  const V least = scaling.rule == Rule::power_of_two;
  if (scaling.guarded) q = each(q, [&](V v, int j) { return guard_quotient(v, x.at[j], least); });
  x = q;
}

// After it.
template <class V, int n, int blocks>
QFAST_DEVICE void scale_up(Pack<V, n>& x, const Pack<V, blocks>& after, const Scaling& scaling) {
  const ScaleArithmetic<V> w{scaling.single != 0};
  x = each(x, [&](V q, int j) {
    const V y = clamp(w.mul(w.settle(as_real(q)), after.at[j % blocks]), V(scaling.largest));
    return as_real(y) == as_real(y) ? y : splat<V>(Working<V>::nan);
  });
}

// Calls `use` with a zero of the plan's lane type.
template <class Use>
void with_lanes(const Plan& plan, Use use) {
  plan.staged == DType::float64 ? use(uint64_t{}) : use(uint32_t{});
}

}  // namespace qfast::gpu
