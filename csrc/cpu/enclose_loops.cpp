// The loops that enclose arithmetic's results, compiled once for each instruction set.
#include "core/arithmetic/enclose.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {
namespace {

template <Operation operation>
constexpr int arity = operation == Operation::fma  ? 3
                      : operation < Operation::fma ? 2
                                                   : 1;

// Calls `step(i, a, b, c)` with the operands that start at byte i, which it reads as a T.
template <Operation operation, class T, bool first = true, class Step>
QFAST_INLINE void each_vector(const char* const (&operands)[3], int64_t size, Step step) {
  const char* const at[] = {operands[0], operands[1], operands[2]};
  for (int64_t i = 0; i < size; i += sizeof(T)) {
    T x[3] = {};
    QFAST_UNROLL
    for (int j = 0; j < arity<operation>; ++j) {
      x[j] = load<T>(at[j] + i);
      if constexpr (first) prefetch<1>(address_ahead(at[j] + i));
    }
    step(i, x[0], x[1], x[2]);
  }
}

template <Operation operation>
bool enclose_doubles(const Arithmetic& shared, const char* const (&operands)[3], char* lo, char* hi,
                     int64_t count) {
  const Arithmetic how = shared;
  V64 open{};
  each_vector<operation, V64>(
      operands, 8 * count, [&](int64_t i, V64 a, V64 b, V64 c) QFAST_INLINE_LAMBDA {
        const Pair<V64> ends = ends_of(how, enclose<operation>(how, a, b, c));
        store(lo + i, ends.low), store(hi + i, ends.high);
        open |= ends.low ^ ends.high;
      });
  return !any_less(V64{}, min_unsigned(open, splat<V64>(1)));
}

// fma, exp, log and tanh need float64 lanes, but only for their floating-point operations. Those
// leave two float32s for each element, and `from_halves` does the rest in twice as many lanes.
template <Operation operation>
QFAST_INLINE Pair<Lanes<V64>::Singles> halves(Lanes<V64>::Singles a, Lanes<V64>::Singles b,
                                              Lanes<V64>::Singles c) {
  using L = Lanes<V64>;
  if constexpr (operation == Operation::fma) {
    // The nearest float32, and its error, scaled so that it cannot vanish.
    const Pair<V64> sum =
        two_sum(bit_cast<V64>(L::widen(a) * L::widen(b)), bit_cast<V64>(L::widen(c)));
    const L::Singles nearest = L::narrow(as_real(sum.high));
    const auto error = (as_real(sum.high) - L::widen(nearest)) + as_real(sum.low);
    return {nearest, L::narrow(error * 0x1p200)};
  } else {
    const V64 y = approximation<operation>(bit_cast<V64>(L::widen(a)));
    const auto cut_short = [](V64 end) QFAST_INLINE_LAMBDA {
      return L::narrow(as_real(end & ~uint64_t{(1 << 29) - 1}));
    };
    return {cut_short(y + elementary_slack), cut_short(y - elementary_slack)};
  }
}

template <Operation operation>
QFAST_INLINE Enclosure<V32> from_halves(const Arithmetic& how, V32 a, V32 b, V32 c, V32 high,
                                        V32 low) {
  using C = Working<V32>;
  if constexpr (operation == Operation::fma) {
    // The error is NaN where an operand is not finite.
    const V32 inexact = is_within(size_of(low), 1, C::infinity + 1) ? splat<V32>(1) : V32{};
    const V32 odd = (high - ((high ^ low) >> 31 & inexact)) | inexact;
    const V32 zero = ((a ^ b) | c) & splat<V32>(how.rounds_down ? C::sign : 0);
    const V32 result = high == 0 ? zero : as_operand(how, odd);
    const auto normal = is_within(size_of(high), C::smallest_normal + 1, C::infinity);
    return {result, result, normal ? V32{} : inexact << 31};
  } else {
    // An irrational result has more bits, so it is rounded to odd by setting the last.
    const Enclosure<V32> e = enclose_elementary<operation>(as_operand(how, a), low | 1, high | 1);
    const V32 subnormal = is_within(size_of(e.lo), 1, C::smallest_normal) ? ~V32{} : V32{};
    return {e.lo, e.lo, e.lo == e.hi ? subnormal : ~V32{}};
  }
}

template <Operation operation>
bool enclose_singles(const Arithmetic& shared, const char* const (&operands)[3], char* lo, char* hi,
                     int64_t count) {
  constexpr bool direct = arity<operation> == 2 || operation == Operation::sqrt;
  const Arithmetic how = shared;
  if constexpr (!direct) {
    each_vector<operation, Lanes<V64>::Singles>(operands, 4 * count,
                                                [&](int64_t i, auto... x) QFAST_INLINE_LAMBDA {
                                                  const auto [high, low] = halves<operation>(x...);
                                                  store(hi + i, high), store(lo + i, low);
                                                });
  }
  V32 unknown{};
  each_vector<operation, V32, direct>(
      operands, 4 * count, [&](int64_t i, V32 a, V32 b, V32 c) QFAST_INLINE_LAMBDA {
        Enclosure<V32> e;
        if constexpr (direct) {
          e = enclose<operation>(how, a, b, c);
        } else {
          e = from_halves<operation>(how, a, b, c, load<V32>(hi + i), load<V32>(lo + i));
        }
        store(lo + i, e.lo), unknown |= e.unknown;
      });
  return !any_less(unknown, V32{});
}

}  // namespace

EncloseLoop choose_enclose_loop(Operation operation, DType working) {
  return with_constant<Operation::add, Operation::tanh>(operation, [&](auto o) -> EncloseLoop {
    constexpr Operation chosen = decltype(o)::value;
    return working == DType::float64 ? enclose_doubles<chosen> : enclose_singles<chosen>;
  });
}

}  // namespace qfast::QFAST_ISA
