// The order of a matrix unit's blocks, for up to `capacity` vectors of a product's elements at
// once.
//
// An engine gives:
//   vectors()                     how many are in use
//   add_block<Model>(block, sums) replaces each with the model's `add_block`
//   round(x, r)                   rounds in place
#pragma once

#include "core/dispatch.h"
#include "core/units/aligned.h"
#include "core/units/exact.h"
#include "core/units/floored.h"
#include "core/units/flushing.h"

namespace qfast::QFAST_ISA {

// Which products of a sum make up a block.
struct Block {
  int64_t first, end;  // from `end` on they are zeros
  bool skips;          // it takes two, and then skips two

  constexpr int64_t index(int t) const { return first + (skips ? t / 2 * 4 + t % 2 : t); }
};

template <class Use>
QFAST_INLINE void with_model(const Unit& unit, Use use) {
  switch (unit.kind) {
    case UnitKind::none:
      return;
    case UnitKind::aligned:
    case UnitKind::interleaved:
      return use(AlignedUnit{});
    case UnitKind::grouped:
      return use(GroupedUnit{});
    case UnitKind::exact:
      return unit.block == 2 ? use(ExactUnit<2>{}) : use(ExactUnit<4>{});
    case UnitKind::pairwise:
      return use(PairwiseUnit{});
    case UnitKind::floored:
      if (unit.block == 16) return use(FlooredUnit<16>{});
      return unit.block == 8 ? use(FlooredUnit<8>{}) : use(FlooredUnit<4>{});
    case UnitKind::fused:
      return use(FusedUnit{});
  }
}

template <class V, int capacity, class Engine>
class UnitSummation {
 public:
  QFAST_INLINE UnitSummation(const Summing& summing, Engine& engine)
      : k_(summing), engine_(engine) {}

  // `total` comes in as c, which is a value of the format, and goes out as the result.
  QFAST_INLINE void sum(int64_t length, V* total) {
    const int64_t run = k_.run ? k_.run : length;
    for (int64_t begin = 0; begin < length; begin += run) {
      with_model(k_.unit, [&](auto model) QFAST_INLINE_LAMBDA {
        each([&](int i) QFAST_INLINE_LAMBDA { sum_[i] = k_.run ? V{} : model.start(total[i]); });
      });
      add_blocks(begin, length - begin < run ? length : begin + run);
      if (k_.run) add(sum_, total, k_.total);
      each([&](int i) QFAST_INLINE_LAMBDA { total[i] = sum_[i]; });
    }
  }

 private:
  template <class Step>
  QFAST_INLINE void each(Step step) {
    for (int i = 0, count = engine_.vectors(); i < count; ++i) step(i);
  }

  // An interleaved unit sums two blocks from zero, and then adds the sum so far.
  QFAST_INLINE void add_blocks(int64_t begin, int64_t end) {
    const bool interleaved = k_.unit.kind == UnitKind::interleaved;
    const int blocks = interleaved ? 2 : 1;
    for (int64_t first = begin; first < end; first += blocks * k_.unit.block) {
      if (interleaved) each([&](int i) QFAST_INLINE_LAMBDA { held_[i] = sum_[i], sum_[i] = V{}; });
      for (int i = 0; i < blocks; ++i) {
        bool rounded = false;
        with_model(k_.unit, [&](auto model) QFAST_INLINE_LAMBDA {
          engine_.template add_block<decltype(model)>({first + 2 * i, end, interleaved}, sum_);
          rounded = model.rounds;
        });
        if (!rounded) engine_.round(sum_, k_.sum);
      }
      if (interleaved) add(sum_, held_, k_.product);
    }
  }

  QFAST_INLINE void add(V* x, const V* y, const Rounding<uint64_t>& rounding) {
    each([&](int i) QFAST_INLINE_LAMBDA { x[i] = to_odd(two_sum(x[i], y[i])); });
    engine_.round(x, rounding);
  }

  const Summing& k_;
  Engine& engine_;
  V sum_[capacity], held_[capacity];
};

}  // namespace qfast::QFAST_ISA
