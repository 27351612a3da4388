#include "cpu/bits.h"

#include <algorithm>

#include "cpu/system.h"

#define QFAST_ISA scalar
#include "core/bits.h"

namespace qfast {
namespace {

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
      scalar::pack_range(reinterpret_cast<const decltype(zero)*>(codes), bits, begin, end, stream);
    });
  });
}

void unpack_bits(const uint8_t* stream, int bytes, int bits, int64_t count, char* codes) {
  with_unsigned(bytes, [=](auto zero) {
    for_eights(count, [=](int64_t begin, int64_t end) {
      scalar::unpack_range(stream, bits, begin, end, reinterpret_cast<decltype(zero)*>(codes));
    });
  });
}

}  // namespace qfast
