// The loops over codes, compiled once for each instruction set.
#include "core/codes.h"
#include "cpu/build.h"

namespace qfast::QFAST_ISA {
namespace {

// Replaces each 64-bit word by `change` of it. Returns whether none of the first `count` was
// refused.
template <class Change>
QFAST_INLINE bool change_all(char* data, int64_t count, Change change) {
  for (int64_t i = 0; i < count; i += Lanes<V64>::count) {
    store(data + 8 * i, change(load<V64>(data + 8 * i)));
  }
  uint64_t any = 0;
  for (int64_t i = 0; i < count; ++i) any |= load<uint64_t>(data + 8 * i) == refused;
  return any == 0;
}

}  // namespace

bool encode_all(const Coding& coding, char* values, char* codes, int64_t code_bytes,
                int64_t count) {
  const bool all = with_constant<Family::floating, Family::posit>(coding.family, [=](auto family) {
    return change_all(values, count,
                      [k = coding](V64 x) { return encode<decltype(family)::value>(x, k); });
  });
  with_unsigned(code_bytes, [=](auto zero) {
    for (int64_t i = 0; i < count; ++i) {
      const auto code = load<uint64_t>(values + 8 * i);
      store(codes + i * sizeof zero, static_cast<decltype(zero)>(code == refused ? 0 : code));
    }
  });
  return all;
}

bool decode_all(const Coding& coding, const Table& table, const char* codes, int64_t code_bytes,
                char* values, int64_t count) {
  with_unsigned(code_bytes, [=](auto zero) {
    for (int64_t i = 0; i < count; ++i) {
      store<uint64_t>(values + 8 * i, load<decltype(zero)>(codes + i * sizeof zero));
    }
  });
  // A refusal's bits are a NaN's.
  return with_constant<Family::floating, Family::table>(coding.family, [=](auto family) {
    return change_all(values, count, [k = coding, table](V64 code) {
      return decode<decltype(family)::value>(code, k, table);
    });
  });
}

}  // namespace qfast::QFAST_ISA
