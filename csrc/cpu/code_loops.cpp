// The loops over codes, compiled once for each instruction set.
#include "core/codes.h"
#include "cpu/build.h"

namespace qfast::QFAST_ISA {
namespace {

// Replaces each word by `change` of it. Returns whether none of the first `count` was refused.
template <class V, class Change>
QFAST_INLINE bool change_all(char* data, int64_t count, Change change) {
  using W = Word<V>;
  for (int64_t i = 0; i < count; i += Lanes<V>::count) {
    store(data + sizeof(W) * i, change(load<V>(data + sizeof(W) * i)));
  }
  W any = 0;
  for (int64_t i = 0; i < count; ++i) any |= load<W>(data + sizeof(W) * i) == W(refused);
  return any == 0;
}

template <class V>
bool encode_in(const Coding& coding, char* values, char* codes, int64_t code_bytes, int64_t count) {
  using W = Word<V>;
  const bool all = with_constant<Family::floating, Family::posit>(coding.family, [=](auto family) {
    return change_all<V>(values, count,
                         [k = coding](V x) { return encode<decltype(family)::value>(x, k); });
  });
  with_unsigned(code_bytes, [=](auto zero) {
    for (int64_t i = 0; i < count; ++i) {
      const W code = load<W>(values + sizeof(W) * i);
      store(codes + i * sizeof zero, static_cast<decltype(zero)>(code == W(refused) ? 0 : code));
    }
  });
  return all;
}

}  // namespace

bool encode_all(const Coding& coding, DType working, char* values, char* codes, int64_t code_bytes,
                int64_t count) {
  const auto loop = working == DType::float64 ? encode_in<V64> : encode_in<V32>;
  return loop(coding, values, codes, code_bytes, count);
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
    return change_all<V64>(values, count, [k = coding, table](V64 code) {
      return decode<decltype(family)::value>(code, k, table);
    });
  });
}

}  // namespace qfast::QFAST_ISA
