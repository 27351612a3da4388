// The loops over the rounding core, compiled once for each instruction set.
#include "cpu/round_vectors.h"

namespace qfast::QFAST_ISA {
namespace {

template <Shape shape, Mode mode, DType dtype>
void round_loop(const Rounding<uint64_t>& rounding, const Run& run) {
  const auto unchanged = [](LanesOf<dtype> x, int64_t) QFAST_INLINE_LAMBDA { return x; };
  round_vectors<shape, mode, dtype>(rounding, run, unchanged, unchanged);
}

}  // namespace

RoundLoop choose_round_loop(Shape shape, Mode mode, DType dtype) {
  return with_constant<Shape::grid, Shape::posit>(shape, [&](auto s) {
    return with_constant<Mode::nearest_even, Mode::stochastic_c>(mode, [&](auto m) {
      return with_constant<DType::float16, DType::float64>(dtype, [&](auto d) -> RoundLoop {
        return round_loop<decltype(s)::value, decltype(m)::value, decltype(d)::value>;
      });
    });
  });
}

}  // namespace qfast::QFAST_ISA
