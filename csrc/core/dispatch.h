// From run-time values to compile-time ones. These are constexpr so that CUDA may call them too.
#pragma once

#include <cstdint>
#include <type_traits>

namespace qfast {

// Calls `use` with `value` as a compile-time constant, which is from `first` to `last`.
template <auto first, auto last, class Use>
constexpr auto with_constant(decltype(first) value, Use use) {
  if constexpr (first != last) {
    constexpr auto next = static_cast<decltype(first)>(static_cast<uint64_t>(first) + 1);
    if (value != first) return with_constant<next, last>(value, use);
  }
  return use(std::integral_constant<decltype(first), first>{});
}

// Calls `use` with a zero of the unsigned type of that size.
template <class Use>
constexpr auto with_unsigned(int64_t bytes, Use use) {
  if (bytes == 1) return use(uint8_t{});
  if (bytes == 2) return use(uint16_t{});
  return bytes == 4 ? use(uint32_t{}) : use(uint64_t{});
}

}  // namespace qfast
