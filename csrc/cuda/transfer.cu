// Kernels that only move bits: streams of codes, and a table on its way to the device.
#include "core/bits.h"
#include "cuda/job.h"
#include "cuda/packs.cuh"

namespace qfast::gpu {
namespace {

struct Regrouping {
  char* codes;
  uint8_t* data;
  int64_t count;
  int bytes, bits;
  bool packs;
};

__global__ __launch_bounds__(threads) void regroup_kernel(const Regrouping __grid_constant__ job) {
  const int64_t begin = 8 * thread_index(), end = begin + 8 < job.count ? begin + 8 : job.count;
  if (begin >= end) return;
  with_unsigned(job.bytes, [&](auto zero) {
    auto* codes = reinterpret_cast<decltype(zero)*>(job.codes);
    job.packs ? pack_range(codes, job.bits, begin, end, job.data)
              : unpack_range(job.data, job.bits, begin, end, codes);
  });
}

struct Parcel {
  static constexpr int64_t capacity = 496;
  uint64_t* destination;
  int64_t count;
  uint64_t words[capacity];
};

__global__ __launch_bounds__(threads) void parcel_kernel(const Parcel __grid_constant__ parcel) {
  const int64_t i = thread_index();
  if (i < parcel.count) parcel.destination[i] = parcel.words[i];
}

}  // namespace

void pack_bits(const char* codes, int bytes, int bits, int64_t count, uint8_t* data,
               cudaStream_t stream) {
  const Regrouping job{const_cast<char*>(codes), data, count, bytes, bits, true};
  launch(regroup_kernel, ceil_div(count, 8), job, stream);
}

void unpack_bits(const uint8_t* data, int bytes, int bits, int64_t count, char* codes,
                 cudaStream_t stream) {
  const Regrouping job{codes, const_cast<uint8_t*>(data), count, bytes, bits, false};
  launch(regroup_kernel, ceil_div(count, 8), job, stream);
}

void write_table(const Program& plan, char* table, cudaStream_t stream) {
  const int64_t words = plan.array_bytes() / 8;
  for (int64_t done = 0; done < words; done += Parcel::capacity) {
    Parcel parcel{
        reinterpret_cast<uint64_t*>(table) + done, std::min(words - done, Parcel::capacity), {}};
    std::memcpy(parcel.words, plan.arrays.data() + 8 * done, 8 * parcel.count);
    launch(parcel_kernel, parcel.count, parcel, stream);
  }
}

}  // namespace qfast::gpu
