// The loops that each instruction set provides. They work on contiguous memory of any alignment.
#pragma once

#include <cstdint>

#include "core/constants.h"

namespace qfast {

// Counts are multiples of this, which is a whole number of vectors in every build.
constexpr int64_t granule = 16;

constexpr int64_t whole_granules(int64_t count) {
  return (count + granule - 1) / granule * granule;
}

constexpr int64_t bytes_of(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

// Philox reads and fills whole batches of counters. Every build's batch divides this one.
constexpr int64_t philox_batch = 48;

// With `stream`, `dst` is aligned to a cache line and bypasses the cache where the build can.
using RoundLoop = void (*)(const Rounding<uint64_t>& rounding, const char* src, char* dst,
                           const uint32_t* words, int64_t count, bool stream);

struct Kernels {
  const char* name;
  RoundLoop (*round_loop)(Shape shape, Mode mode, DType dtype);
  // Exact conversions between float32 and another dtype.
  void (*to_float32)(DType from, const char* src, char* dst, int64_t count);
  void (*from_float32)(DType to, const char* src, char* dst, int64_t count);
  // Four words for each of `count` counters: those listed, or consecutive ones that share their
  // high word, which makes the first rounds cheaper.
  void (*philox_from)(uint64_t key, uint64_t first, int64_t count, uint32_t* words);
  void (*philox_at)(uint64_t key, const uint64_t* counters, int64_t count, uint32_t* words);
  // Makes streamed stores visible to other threads.
  void (*fence)();
};

}  // namespace qfast
