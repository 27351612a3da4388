// The loops over the rounding core, compiled once for each instruction set.
#include "core/round.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {
namespace {

// Vectors that are tested together for values that need care.
constexpr int group = Lanes<V32>::count > 1 ? 4 : 1;

template <Shape shape, Mode mode, DType dtype>
void round_loop(const Rounding<uint64_t>& scalars, const char* src, char* dst,
                const uint32_t* words, int64_t count, bool stream) {
  using V = LanesOf<dtype>;
  const Rounding<V> rounding = broadcast<V>(scalars);
  constexpr int lanes = Lanes<V>::count;
  const auto noise = [=](int64_t i) {
    return is_stochastic(mode) ? load_noise<V>(words + i) : V{};
  };
  for (int64_t i = 0; i < count;) {
    for (; i + group * lanes <= count; i += group * lanes) {
      V x[group];
      QFAST_UNROLL
      for (int j = 0; j < group; ++j)
        x[j] = load_carrier<dtype>(src + (i + j * lanes) * bytes<dtype>);
      QFAST_UNROLL
      for (int64_t line = 0; line < group * lanes * bytes<dtype>; line += 64) {
        prefetch(src + i * bytes<dtype>, prefetch_distance + line);
      }
      if (QFAST_RARELY((needs_care<shape, mode>(x, rounding.constants)))) break;
      QFAST_UNROLL
      for (int j = 0; j < group; ++j) {
        x[j] = round_lanes<shape, mode, Care::ordinary>(x[j], noise(i + j * lanes), rounding);
      }
      store_all<dtype>(dst + i * bytes<dtype>, x, stream);
    }
    for (const int64_t end = i + group * lanes; i < end && i < count; i += lanes) {
      const V x = load_carrier<dtype>(src + i * bytes<dtype>);
      const V y[] = {round_lanes<shape, mode, Care::complete>(x, noise(i), rounding)};
      store_all<dtype>(dst + i * bytes<dtype>, y, stream);
    }
  }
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
