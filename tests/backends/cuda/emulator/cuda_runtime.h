// Stands in for CUDA's header, so that the kernels' own source builds for the host. It has only
// what they use. emulator.cpp runs the threads.
#pragma once

#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <typeinfo>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static    // thread blocks run one at a time
#define __grid_constant__ &  // every thread sees the same argument

// UBSan checks these alignments, as a GPU does.
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInvalidResourceHandle };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};

namespace emulator {
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread);
uint64_t shuffle(unsigned mask, uint64_t value, unsigned lane);
void note_launch(const std::type_info& argument);
float directed_fma(int direction, float a, float b, float c);
}  // namespace emulator

void __syncthreads();

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return static_cast<T>(emulator::shuffle(mask, value, threadIdx.x % 32 ^ lane_mask));
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width) {
  const unsigned first = threadIdx.x % 32 / width * width;
  return static_cast<T>(emulator::shuffle(mask, value, first + lane % width));
}

inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fmaf_ru(float a, float b, float c) {
  return emulator::directed_fma(FE_UPWARD, a, b, c);
}
inline float __fmaf_rd(float a, float b, float c) {
  return emulator::directed_fma(FE_DOWNWARD, a, b, c);
}

inline float __uint2float_rz(uint32_t x) {
  const auto nearest = static_cast<float>(x);
  return double{nearest} > x ? std::nextafter(nearest, 0.0f) : nearest;
}

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

template <class T>
void atomicMax(T* address, T value) {
  if (*address < value) *address = value;
}

template <class T>
void atomicAdd(T* address, T value) {
  *address += value;
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(const Argument&), dim3 grid, dim3 block,
                             void** arguments, size_t, cudaStream_t stream) {
  if (grid.x == 0 || block.x > 1024 || block.x % 32 != 0) return cudaErrorInvalidConfiguration;
  emulator::note_launch(typeid(Argument));
  const auto copy = std::make_shared<Argument>(*static_cast<Argument*>(arguments[0]));
  return emulator::enqueue(stream,
                           [=] { emulator::run_grid(grid.x, block.x, [&] { kernel(*copy); }); });
}

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return emulator::enqueue(stream, [=] { std::memset(data, value, bytes); });
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "invalid stream";
}
