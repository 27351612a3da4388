#include "cpu/codes.h"

#include <algorithm>

#include "cpu/system.h"

#define QFAST_ISA scalar
#include "core/codes.h"

namespace qfast {
namespace {

using scalar::load;
using scalar::store;

// Calls `use` with a zero of the unsigned type of that size.
template <class Use>
auto with_unsigned(int64_t bytes, Use use) {
  if (bytes == 1) return use(uint8_t{});
  if (bytes == 2) return use(uint16_t{});
  return bytes == 4 ? use(uint32_t{}) : use(uint64_t{});
}

// Eight codes fill whole bytes, so threads share out eights.
template <class Body>
void for_eights(int64_t count, Body body) {
  parallel_for((count + 7) / 8, 1 << 13,
               [&](int64_t begin, int64_t end) { body(8 * begin, std::min(8 * end, count)); });
}

}  // namespace

bool encode_all(const Program& plan, const char* values, char* codes, int64_t count) {
  return with_unsigned(plan.output_code_bytes, [=, coding = plan.coding](auto zero) {
    using T = decltype(zero);
    bool all = true;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t code = scalar::encode(load<uint64_t>(values + 8 * i), coding);
      all &= code != scalar::refused;
      store(codes + i * sizeof(T), code == scalar::refused ? zero : static_cast<T>(code));
    }
    return all;
  });
}

bool decode_all(const Program& plan, const char* codes, char* values, int64_t count) {
  return with_unsigned(
      plan.input_code_bytes, [=, coding = plan.coding, table = plan.table](auto zero) {
        using T = decltype(zero);
        bool all = true;
        for (int64_t i = 0; i < count; ++i) {
          const uint64_t value = scalar::decode(load<T>(codes + i * sizeof(T)), coding, table);
          all &= value != scalar::refused;
          store(values + 8 * i, value);  // a refusal's bits are a NaN's
        }
        return all;
      });
}

void pack_bits(const char* codes, int bytes, int bits, int64_t count, uint8_t* stream) {
  with_unsigned(bytes, [=](auto zero) {
    for_eights(count, [=](int64_t begin, int64_t end) {
      uint8_t* next = stream + begin / 8 * bits;
      uint64_t pending = 0;
      int filled = 0;
      for (int64_t i = begin; i < end; ++i) {
        pending |= uint64_t{load<decltype(zero)>(codes + i * bytes)} << filled;
        for (filled += bits; filled >= 8; filled -= 8, pending >>= 8) *next++ = pending & 0xFF;
      }
      if (filled > 0) *next = pending & 0xFF;
    });
  });
}

void unpack_bits(const uint8_t* stream, int bytes, int bits, int64_t count, char* codes) {
  with_unsigned(bytes, [=](auto zero) {
    for_eights(count, [=](int64_t begin, int64_t end) {
      const uint8_t* next = stream + begin / 8 * bits;
      uint64_t pending = 0;
      int filled = 0;
      for (int64_t i = begin; i < end; ++i, pending >>= bits, filled -= bits) {
        for (; filled < bits; filled += 8) pending |= uint64_t{*next++} << filled;
        store(codes + i * bytes,
              static_cast<decltype(zero)>(pending & ((uint64_t{1} << bits) - 1)));
      }
    });
  });
}

}  // namespace qfast
