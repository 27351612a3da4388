// Dense streams of codes.
#pragma once

#include <cstdint>

namespace qfast {

// Between codes of `bytes` bytes each and a dense stream of `bits` bits each, lowest bit first.
void pack_bits(const char* codes, int bytes, int bits, int64_t count, uint8_t* stream);
void unpack_bits(const uint8_t* stream, int bytes, int bits, int64_t count, char* codes);

}  // namespace qfast
