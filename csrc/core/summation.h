// The order of a matrix product's steps, for up to `capacity` vectors of its elements at once.
//
// An engine gives:
//   vectors()            how many are in use
//   load(k, a, b)        each element's k-th operands
//   draw(d)              takes the random bits of rounding number d, which qref/_accumulate.py explains
//   round(x, rounding)   `round_lanes`, in place, with those bits
//   stand_in(x, tails, rounding)   likewise
#pragma once

#include "core/dispatch.h"
#include "core/quire.h"
#include "core/round.h"

namespace qfast::QFAST_ISA {

template <class V, int capacity, class Engine>
class Summation {
 public:
  QFAST_INLINE Summation(const Summing& summing, Engine& engine) : k_(summing), engine_(engine) {}

  // `total` comes in as c, which is a value of the format, and goes out as the result.
  QFAST_INLINE void stepwise(int64_t length, V* total) {
    const int64_t run = k_.run ? k_.run : length;
    for (int64_t begin = 0; begin < length; begin += run) {
      const int64_t end = length - begin < run ? length : begin + run;
      each([&](int i) QFAST_INLINE_LAMBDA { sum_[i] = k_.run ? V{} : total[i]; });
      for (int64_t k = begin; k < end; k += k_.block ? k_.block : 1) {
        if (k_.block) {
          add_block(k, end - k < k_.block ? end : k + k_.block);
        } else {
          multiply(k);
          add(k_.sum, 3 * k + 2);
        }
      }
      if (k_.run) {
        each([&](int i) QFAST_INLINE_LAMBDA { a_[i] = sum_[i], b_[i] = V{}, sum_[i] = total[i]; });
        add(k_.total, 3 * end);
      }
      each([&](int i) QFAST_INLINE_LAMBDA { total[i] = sum_[i]; });
    }
  }

  // The same, with one rounding. There is a zeroed quire for each lane.
  QFAST_INLINE void exactly(int64_t length, V* total, Quire* quires) {
    constexpr int lanes = Lanes<V>::count;
    const auto deposit = [&](const V* terms) QFAST_INLINE_LAMBDA {
      const char* bytes = reinterpret_cast<const char*>(terms);
      for (int i = 0; i < engine_.vectors() * lanes; ++i) quires[i].add(load<uint64_t>(bytes + 8 * i));
    };
    deposit(total);
    for (int64_t k = 0; k < length; ++k) {
      multiply(k);
      deposit(a_);
      if (k_.wide) deposit(b_);
    }
    for (int i = 0; i < engine_.vectors() * lanes; ++i) {
      const Extended<uint64_t> sum = quires[i].total();
      store(reinterpret_cast<char*>(sum_) + 8 * i, sum.head);
      store(reinterpret_cast<char*>(b_) + 8 * i, sum.tail);
    }
    round_extended(sum_, k_.sum, 2);
    each([&](int i) QFAST_INLINE_LAMBDA { total[i] = sum_[i]; });
  }

 private:
  template <class Step>
  QFAST_INLINE void each(Step step) {
    for (int i = 0, count = engine_.vectors(); i < count; ++i) step(i);
  }

  // Leaves each product in `a_`, with any low part in `b_` if the sum is precise.
  QFAST_INLINE void multiply(int64_t k) {
    engine_.load(k, a_, b_);
    if (k_.wide) {
      each([&](int i) QFAST_INLINE_LAMBDA {
        const Pair<V> product = two_product(a_[i], b_[i]);
        a_[i] = product.high, b_[i] = product.low;
      });
    } else {
      each([&](int i) QFAST_INLINE_LAMBDA { a_[i] = times(a_[i], b_[i]), b_[i] = V{}; });
    }
    if (!k_.rounds_products) return;
    if (k_.wide) {
      each([&](int i) QFAST_INLINE_LAMBDA {
        const Extended<V> product = extend(Pair<V>{a_[i], b_[i]});
        a_[i] = product.head, b_[i] = product.tail;
      });
      round_extended(a_, k_.product, 3 * k + 1);
      each([&](int i) QFAST_INLINE_LAMBDA { b_[i] = V{}; });
    } else {
      if (is_stochastic(k_.product.mode)) engine_.draw(3 * k + 1);
      engine_.round(a_, k_.product);
    }
  }

  // Adds the term in `a_` and `b_` to the sum.
  QFAST_INLINE void add(const Rounding<uint64_t>& rounding, int64_t draw) {
    const bool down = rounding.mode == Mode::toward_negative;
    // Terms that cancel give -0 when rounding down, which the processor is not doing.
    const auto signed_zero = [&](V sum, V x, V y) QFAST_INLINE_LAMBDA {
      return sum == 0 ? (x | y) & splat<V>(Binary64::sign) : sum;
    };
    if (!k_.precise) {
      with_constant<false, true>(down, [&](auto rounds_down) {
        each([&](int i) QFAST_INLINE_LAMBDA {
          const V sum = to_odd(two_sum(sum_[i], a_[i]));
          sum_[i] = decltype(rounds_down)::value ? signed_zero(sum, sum_[i], a_[i]) : sum;
        });
      });
      if (is_stochastic(rounding.mode)) engine_.draw(draw);
      return engine_.round(sum_, rounding);
    }
    each([&](int i) QFAST_INLINE_LAMBDA {
      const Pair<V> term{a_[i], b_[i]};
      const Extended<V> sum = extended_sum(sum_[i], k_.period ? unwound(term, splat<V>(k_.period)) : term);
      sum_[i] = down ? signed_zero(sum.head, sum_[i], a_[i]) : sum.head, b_[i] = sum.tail;
    });
    round_extended(sum_, rounding, draw);
  }

  // Their tails are in `b_`.
  QFAST_INLINE void round_extended(V* heads, const Rounding<uint64_t>& rounding, int64_t draw) {
    if (is_stochastic(rounding.mode)) engine_.draw(draw);
    engine_.stand_in(heads, b_, rounding);
    engine_.round(heads, rounding);
  }

  QFAST_INLINE void add_block(int64_t begin, int64_t end) {
    // Exponents are fields, less the bias where two are added. A zero's is below every other.
    const auto exponent = [](V x, uint64_t lowest) QFAST_INLINE_LAMBDA {
      const V floor = splat<V>(lowest << Binary64::man_bits), a = magnitude_of(x);
      return a == 0 ? V{} : bit_cast<V>(as_real(a) > as_real(floor) ? as_real(a) : as_real(floor)) >> Binary64::man_bits;
    };
    each([&](int i) QFAST_INLINE_LAMBDA { top_[i] = exponent(sum_[i], k_.lowest_sum) + Binary64::bias; });
    for (int64_t k = begin; k < end; ++k) {
      engine_.load(k, a_, b_);
      each([&, lowest_a = k_.lowest_a, lowest_b = k_.lowest_b](int i) QFAST_INLINE_LAMBDA {
        top_[i] = max(top_[i], exponent(a_[i], lowest_a) + exponent(b_[i], lowest_b));
      });
    }
    // From here `top_` is the field at which a float64's last bit is the last that alignment keeps.
    const uint64_t lift = Binary64::man_bits - k_.fraction_bits - Binary64::bias;
    const auto truncated = [](V x, V field) QFAST_INLINE_LAMBDA {
      const V dropped = field - (magnitude_of(x) >> Binary64::man_bits);
      const V kept = less(dropped, V{}) ? x : x & shl(~V{}, dropped);
      return less(splat<V>(Binary64::man_bits), dropped) ? V{} : kept;
    };
    each([&](int i) QFAST_INLINE_LAMBDA {
      top_[i] = min(top_[i] + lift, splat<V>(2 * Binary64::bias));
      sum_[i] = plus(V{}, truncated(sum_[i], top_[i]));
    });
    for (int64_t k = begin; k < end; ++k) {
      engine_.load(k, a_, b_);
      each([&](int i) QFAST_INLINE_LAMBDA { sum_[i] = plus(sum_[i], truncated(times(a_[i], b_[i]), top_[i])); });
    }
    engine_.round(sum_, k_.sum);
  }

  const Summing& k_;
  Engine& engine_;
  // A load may fill one vector more than it was asked for.
  V a_[capacity + (capacity > 1)], b_[capacity + (capacity > 1)], sum_[capacity], top_[capacity];
};

}  // namespace qfast::QFAST_ISA
