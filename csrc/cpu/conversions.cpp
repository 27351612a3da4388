// Exact conversions between dtypes, compiled once for each instruction set.
#include "core/patterns.h"
#include "cpu/transfer.h"

namespace qfast::QFAST_ISA {

void to_float32(DType from, const char* src, char* dst, int64_t count) {
  with_constant<DType::float16, DType::float64>(from, [&](auto d) {
    constexpr DType dtype = decltype(d)::value;
    for (int64_t i = 0; i < count; i += Lanes<LanesOf<dtype>>::count) {
      const auto x = load_carrier<dtype>(src + i * bytes<dtype>);
      if constexpr (dtype == DType::float64) {
        store(dst + i * 4, pack_words(narrow<Binary32>(x)));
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
        store(dst + i * 8, widen<Binary32>(load_words(src + i * 4)));
      } else {
        store(dst + i * bytes<dtype>, pack_carrier<dtype>(load<V32>(src + i * 4)));
      }
    }
  });
}

}  // namespace qfast::QFAST_ISA
