// Between codes and a dense stream of `bits` bits each, lowest bit first. Eight codes fill whole
// bytes, so `begin` is a multiple of eight.
#pragma once

#include "core/lanes.h"

namespace qfast::QFAST_ISA {

template <class Code>
QFAST_INLINE void pack_range(const Code* codes, int bits, int64_t begin, int64_t end,
                             uint8_t* stream) {
  uint8_t* next = stream + begin / 8 * bits;
  uint64_t pending = 0;
  int filled = 0;
  for (int64_t i = begin; i < end; ++i) {
    pending |= uint64_t{codes[i]} << filled;
    for (filled += bits; filled >= 8; filled -= 8, pending >>= 8) *next++ = pending & 0xFF;
  }
  if (filled > 0) *next = pending & 0xFF;
}

template <class Code>
QFAST_INLINE void unpack_range(const uint8_t* stream, int bits, int64_t begin, int64_t end,
                               Code* codes) {
  const uint8_t* next = stream + begin / 8 * bits;
  uint64_t pending = 0;
  int filled = 0;
  for (int64_t i = begin; i < end; ++i, pending >>= bits, filled -= bits) {
    for (; filled < bits; filled += 8) pending |= uint64_t{*next++} << filled;
    codes[i] = static_cast<Code>(pending & ((uint64_t{1} << bits) - 1));
  }
}

}  // namespace qfast::QFAST_ISA
