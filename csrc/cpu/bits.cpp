#include "cpu/bits.h"

#include <algorithm>
#include <cstring>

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

// The commonest widths have loops that the compiler can vectorize. Each takes an even count.
void pack_nibbles(const uint8_t* __restrict codes, int64_t count, uint8_t* __restrict stream) {
  for (int64_t i = 0; i < count / 2; ++i) {
    const uint16_t pair = scalar::load<uint16_t>(codes + 2 * i);  // little-endian
    stream[i] = static_cast<uint8_t>(pair | pair >> 4);
  }
}

void unpack_nibbles(const uint8_t* __restrict stream, int64_t count, char* __restrict codes) {
  for (int64_t i = 0; i < count / 2; ++i)
    codes[2 * i] = stream[i] & 15, codes[2 * i + 1] = stream[i] >> 4;
}

void copy_bytes(const void* from, int64_t count, void* to) {
  if (count > 0) std::memcpy(to, from, count);
}

}  // namespace

void pack_bits(const char* codes, int bytes, int bits, int64_t count, uint8_t* stream) {
  if (bits == 8 * bytes) return copy_bytes(codes, count * bytes, stream);
  if (bits == 4 && bytes == 1 && count % 2 == 0)
    return pack_nibbles(reinterpret_cast<const uint8_t*>(codes), count, stream);
  with_unsigned(bytes, [=](auto zero) {
    for_eights(count, [=](int64_t begin, int64_t end) {
      scalar::pack_range(reinterpret_cast<const decltype(zero)*>(codes), bits, begin, end, stream);
    });
  });
}

void unpack_bits(const uint8_t* stream, int bytes, int bits, int64_t count, char* codes) {
  if (bits == 8 * bytes) return copy_bytes(stream, count * bytes, codes);
  if (bits == 4 && bytes == 1 && count % 2 == 0) return unpack_nibbles(stream, count, codes);
  with_unsigned(bytes, [=](auto zero) {
    for_eights(count, [=](int64_t begin, int64_t end) {
      scalar::unpack_range(stream, bits, begin, end, reinterpret_cast<decltype(zero)*>(codes));
    });
  });
}

}  // namespace qfast
