// The order of an accumulator's steps, for up to `capacity` vectors of a product's elements at
// once.
//
// An engine gives:
//   vectors()            how many are in use
//   load(k, a, b)        each element's k-th operands
//   visit(k, step)       calls step(i, a, b) with those of each vector, or returns false
//   draw(d)              takes the random bits of rounding d, as qref numbers them
//   round(x, r, table)   rounds in place with those bits: in the table, if there is one
//   collapse(x, low, r)  `collapse`, likewise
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
      for (int64_t first = begin; first < end; first += attempt) {
        const int64_t last = end - first < attempt ? end : first + attempt;
        if (!add_by_shortcut(first, last)) {
          for (int64_t k = first; k < last; ++k) {
            multiply(k);
            add(k_.sum, 3 * k + 2);
          }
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
      for (int i = 0; i < engine_.vectors() * lanes; ++i)
        quires[i].add(load<uint64_t>(bytes + 8 * i));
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
    each([&](int i) QFAST_INLINE_LAMBDA { top_[i] = sum_[i]; });
    round_extended(sum_, k_.sum, k_.sum_table, 2);
    if (k_.leaves_float64) mend_overflows();
    each([&](int i) QFAST_INLINE_LAMBDA { total[i] = sum_[i]; });
  }

 private:
  template <class Step>
  QFAST_INLINE void each(Step step) {
    for (int i = 0, count = engine_.vectors(); i < count; ++i) step(i);
  }

  // Where the engine can, operands come straight from its memory, and work on a shared one is
  // hoisted.
  template <class Step>
  QFAST_INLINE void each_term(int64_t k, Step step) {
    if (engine_.visit(k, step)) return;
    engine_.load(k, a_, b_);
    each([&](int i) QFAST_INLINE_LAMBDA { step(i, a_[i], b_[i]); });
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
      round_extended(a_, k_.product, k_.product_table, 3 * k + 1);
      each([&](int i) QFAST_INLINE_LAMBDA { b_[i] = V{}; });
    } else {
      if (is_stochastic(k_.product.mode)) engine_.draw(3 * k + 1);
      engine_.round(a_, k_.product, k_.product_table);
    }
  }

  // Adds the term in `a_` and `b_` to the sum.
  QFAST_INLINE void add(const Rounding<uint64_t>& rounding, int64_t draw) {
    if (k_.leaves_float64) {
      const V half = splat<V>(Binary64::one - Binary64::smallest_normal);
      each([&](int i)
               QFAST_INLINE_LAMBDA { top_[i] = plus(times(sum_[i], half), times(a_[i], half)); });
    }
    add_in_float64(rounding, draw);
    if (k_.leaves_float64) mend_overflows();
  }

  // Where the terms were finite, `top_` is too, and has the sign of their sum.
  QFAST_INLINE void mend_overflows() {
    const V infinity = splat<V>(Binary64::infinity);
    const BySign<V> overflowed{splat<V>(k_.overflowed.positive), splat<V>(k_.overflowed.negative)};
    each([&](int i) QFAST_INLINE_LAMBDA {
      const V mended =
          less(magnitude_of(sum_[i]), infinity) ? sum_[i] : by_sign(top_[i], overflowed);
      sum_[i] = less(magnitude_of(top_[i]), infinity) ? mended : sum_[i];
    });
  }

  QFAST_INLINE void add_in_float64(const Rounding<uint64_t>& rounding, int64_t draw) {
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
      return engine_.round(sum_, rounding, k_.sum_table);
    }
    each([&](int i) QFAST_INLINE_LAMBDA {
      const Pair<V> term{a_[i], b_[i]};
      const Extended<V> sum =
          extended_sum(sum_[i], k_.period ? unwound(term, splat<V>(k_.period)) : term);
      sum_[i] = down ? signed_zero(sum.head, sum_[i], a_[i]) : sum.head, b_[i] = sum.tail;
    });
    round_extended(sum_, rounding, k_.sum_table, draw);
  }

  // Their tails are in `b_`.
  QFAST_INLINE void round_extended(V* heads, const Rounding<uint64_t>& rounding,
                                   const TableLayout& table, int64_t draw) {
    if (is_stochastic(rounding.mode)) engine_.draw(draw);
    if (table.exists()) {
      // No value or boundary of a table that is summed in has float64's last bit set.
      each([&](int i) QFAST_INLINE_LAMBDA { heads[i] |= b_[i] == 0 ? V{} : splat<V>(1); });
    } else {
      engine_.collapse(heads, b_, rounding);
    }
    engine_.round(heads, rounding, table);
  }

  // Returns false, and changes nothing, if a sum came near the end of the range or was not finite.
  // Operands that have been rounded mostly give sums that float64 holds, so that is tried first.
  QFAST_INLINE bool add_by_shortcut(int64_t begin, int64_t end) {
    if (!k_.shortcut.least) return false;
    Outcome outcome = sums_fit_ ? try_shortcut<true>(begin, end) : Outcome::inexact;
    sums_fit_ = outcome != Outcome::inexact;
    if (!sums_fit_) outcome = try_shortcut<false>(begin, end);
    if (outcome == Outcome::done) each([&](int i) QFAST_INLINE_LAMBDA { sum_[i] = top_[i]; });
    return outcome == Outcome::done;
  }

  enum class Outcome { done, inexact, out_of_range };

  template <bool sums_fit>
  QFAST_INLINE Outcome try_shortcut(int64_t begin, int64_t end) {
    const V least = splat<V>(k_.shortcut.least), factor = splat<V>(k_.shortcut.factor);
    const V sign = splat<V>(k_.shortcut.sign);
    V highest{}, errors{};
    each([&](int i) QFAST_INLINE_LAMBDA { top_[i] = sum_[i]; });
    for (int64_t k = begin; k < end; ++k) {
      each_term(k, [&](int i, V a, V b) QFAST_INLINE_LAMBDA {
        const V product = times(a, b);
        const V sum = sums_fit ? plus(top_[i], product) : to_odd(two_sum(top_[i], product));
        if constexpr (sums_fit) {  // taking the larger term away again is exact
          const auto s = as_real(top_[i]), p = as_real(product);
          errors |= bit_cast<V>((as_real(sum) - s) - p) | bit_cast<V>((as_real(sum) - p) - s);
        }
        const auto large = as_real(larger(times(power_of(sum), factor), least));
        top_[i] = bit_cast<V>((as_real(sum) + large) - large) | (sum & sign);
        highest = larger(highest, power_of(sum));
      });
    }
    if (any_less(splat<V>(k_.shortcut.highest), highest)) return Outcome::out_of_range;
    return any_less(V{}, magnitude_of(errors)) ? Outcome::inexact : Outcome::done;
  }

  static constexpr int64_t attempt = 32;  // products that the shortcut takes before it is checked

  const Summing& k_;
  Engine& engine_;
  bool sums_fit_ = true;
  // A load may fill one vector more than it was asked for.
  V a_[capacity + (capacity > 1)], b_[capacity + (capacity > 1)], sum_[capacity], top_[capacity];
};

}  // namespace qfast::QFAST_ISA
