#include "cpu/bits.h"

#include <algorithm>

#include "cpu/system.h"

#define QFAST_ISA scalar
#include "core/lanes.h"

namespace qfast {
namespace {

using scalar::load;
using scalar::store;

// Eight codes fill whole bytes, so threads share out eights.
template <class Body>
void for_eights(int64_t count, Body body) {
  parallel_for((count + 7) / 8, 1 << 13,
               [&](int64_t begin, int64_t end) { body(8 * begin, std::min(8 * end, count)); });
}

}  // namespace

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
