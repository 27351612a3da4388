// Codes in bulk. They have no vector build: one lane serves every instruction set.
#pragma once

#include "cpu/plan.h"

namespace qfast {

// Between float64 values and the plan's codes. Each returns false if any element was refused, which
// then becomes code 0 or NaN.
bool encode_all(const Program& plan, const char* values, char* codes, int64_t count);
bool decode_all(const Program& plan, const char* codes, char* values, int64_t count);

// Between codes of `bytes` bytes each and a dense stream of `bits` bits each, lowest bit first.
void pack_bits(const char* codes, int bytes, int bits, int64_t count, uint8_t* stream);
void unpack_bits(const uint8_t* stream, int bytes, int bits, int64_t count, char* codes);

}  // namespace qfast
