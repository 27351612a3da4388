// Starts kernels, and turns CUDA's errors into exceptions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace qfast::gpu {

constexpr int warp = 32;
constexpr int threads = 256;  // in every thread block
constexpr int vector_bytes = 16;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would be blamed too
  throw std::runtime_error(std::string("CUDA error in qfast: ") + cudaGetErrorString(status));
}

// Runs at least `count` threads. The kernel takes one argument.
template <class Kernel, class Argument>
void launch(Kernel* kernel, int64_t count, const Argument& argument, cudaStream_t stream) {
  static_assert(sizeof(Argument) <= 4096, "more than older drivers can pass");
  const int64_t blocks = ceil_div(count, threads);
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("the tensor is too large for one CUDA grid");
  void* arguments[] = {const_cast<Argument*>(&argument)};
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), arguments, 0,
                         stream));
}

}  // namespace qfast::gpu
