// Scaling and rounding in one loop, for the common case: float32, a grid, and no guard. It does
// what `divide`, a `RoundLoop` and `multiply` do in turn, and keeps memory busy while it computes.
#include "core/scaling.h"
#include "cpu/round_vectors.h"

namespace qfast::QFAST_ISA {
namespace {

template <Mode mode, bool divides, bool per_element>
void fused_loop(const Rounding<uint64_t>& rounding, const Scaling& scaling, const Spread& before,
                const char* after, const Run& run) {
  const ScaleArithmetic<V32> w{false};
  const V32 largest = splat<V32>(scaling.largest);
  const auto factor = [shift = before.shift](const char* data, int64_t i) QFAST_INLINE_LAMBDA {
    if constexpr (per_element) return load<V32>(data + i * 4);
    return splat<V32>(load<uint32_t>(data + (i >> shift) * 4));
  };
  round_vectors<Shape::grid, mode, DType::float32>(
      rounding, run,
      [=, data = before.data](V32 x, int64_t i) QFAST_INLINE_LAMBDA {
        return divides ? w.div(x, factor(data, i)) : w.mul(x, factor(data, i));
      },
      [=](V32 q, int64_t i)
          QFAST_INLINE_LAMBDA { return clamp(w.mul(q, factor(after, i)), largest); });
}

template <Mode mode>
FusedLoop choose(bool divides, int shift) {
  return with_constant<false, true>(divides, [=](auto d) -> FusedLoop {
    return shift == 0 ? fused_loop<mode, decltype(d)::value, true>
                      : fused_loop<mode, decltype(d)::value, false>;
  });
}

}  // namespace

FusedLoop choose_fused_loop(Mode mode, bool divides, int shift) {
  if (mode == Mode::nearest_even) return choose<Mode::nearest_even>(divides, shift);
  if (mode == Mode::stochastic) return choose<Mode::stochastic>(divides, shift);
  return nullptr;
}

}  // namespace qfast::QFAST_ISA
