// Exact conversions between dtypes, compiled once for each instruction set.
#include "core/patterns.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {

namespace {

// The processor's own conversions are exact, but flush-to-zero would reach a subnormal float32.
QFAST_INLINE bool any_subnormal(V64 x, uint64_t sign, uint64_t smallest_normal) {
  return any_less(((x & splat<V64>(sign - 1)) - 1) & splat<V64>(sign - 1),
                  splat<V64>(smallest_normal - 1));
}

}  // namespace

void to_float32(DType from, const char* src, char* dst, int64_t count) {
  with_constant<DType::float16, DType::float64>(from, [&](auto d) {
    constexpr DType dtype = decltype(d)::value;
    for (int64_t i = 0; i < count; i += Lanes<LanesOf<dtype>>::count) {
      const auto x = load_working<dtype>(src + i * bytes<dtype>);
      if constexpr (dtype == DType::float64) {
        constexpr uint64_t smallest_normal = uint64_t{Working<V64>::bias - 126} << 52;
        if (QFAST_RARELY(any_subnormal(x, Working<V64>::sign, smallest_normal))) {
          store(dst + i * 4, pack_words(narrow<Binary32>(x)));
        } else {
          store(dst + i * 4, Lanes<V64>::convert<Lanes<V64>::Singles>(as_real(x)));
        }
      } else {
        store(dst + i * 4, x);
      }
    }
  });
}

void from_float32(DType to, const char* src, char* dst, int64_t count) {
  with_constant<DType::float16, DType::float64>(to, [&](auto d) {
    constexpr DType dtype = decltype(d)::value;
    for (int64_t i = 0; i < count; i += Lanes<LanesOf<dtype>>::count) {
      if constexpr (dtype == DType::float64) {
        const V64 x = load_words(src + i * 4);
        if (QFAST_RARELY(any_subnormal(x, Binary32::sign, Binary32::smallest_normal))) {
          store(dst + i * 8, widen<Binary32>(x));
        } else {
          store(dst + i * 8,
                Lanes<V64>::convert<Lanes<V64>::Real>(load<Lanes<V64>::Singles>(src + i * 4)));
        }
      } else {
        store(dst + i * bytes<dtype>, pack_working<dtype>(load<V32>(src + i * 4)));
      }
    }
  });
}

}  // namespace qfast::QFAST_ISA
