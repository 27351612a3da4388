// Codes of one byte have so few values that looking them up beats decoding.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>

#include "call/plan.h"
#include "cpu/kernels.h"

namespace qfast {

class ByteValues {
 public:
  // Filling the table costs as much as decoding a few hundred elements.
  static constexpr int64_t fewest_elements = 4096;

  ByteValues(const Kernels& kernels, const Program& plan) {
    uint8_t codes[256];
    std::iota(codes, codes + 256, 0);
    kernels.decode(plan.coding, plan.table, reinterpret_cast<const char*>(codes), 1,
                   reinterpret_cast<char*>(values_), 256);
  }

  // As `Kernels::decode` does.
  bool look_up(const char* codes, char* values, int64_t count) const {
    uint64_t highest = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t value = values_[static_cast<uint8_t>(codes[i])];
      std::memcpy(values + 8 * i, &value, 8);
      highest = std::max(highest, value);
    }
    return highest != refusal;
  }

  bool accepts(const char* codes, int64_t count) const {
    uint8_t highest = 0;
    for (int64_t i = 0; i < count; ++i) highest = std::max(highest, static_cast<uint8_t>(codes[i]));
    // Most formats refuse only the codes above their last.
    return std::count(values_, values_ + highest + 1, refusal) == 0 ||
           std::none_of(codes, codes + count,
                        [&](uint8_t code) { return values_[code] == refusal; });
  }

 private:
  static constexpr uint64_t refusal = ~uint64_t{0};

  uint64_t values_[256];
};

}  // namespace qfast
