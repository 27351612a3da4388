// Runs a grid on one host thread. A GPU thread keeps a fiber while it waits at a shuffle or a
// barrier.
//
// Each warp runs as far as it can before the next starts, and thread blocks run last to first, so a
// missing barrier or a reliance on their order gives wrong results.
#include <cuda_runtime.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx;

namespace emulator {
namespace {

constexpr unsigned warp = 32;

struct Fiber {
  ucontext_t context;
  const void* stack;
  size_t size;
};

enum class State { running, at_shuffle, at_barrier, finished };

struct Thread {
  State state;
  Fiber* fiber;
  uint64_t offered, published;
};

Fiber scheduler, *current = &scheduler;
std::vector<Fiber*> idle;
std::vector<Thread> block;
const std::function<void()>* body;
unsigned unstarted, end_of_warp;

uintptr_t current_stream = 0;
bool capturing = false;
std::vector<std::function<void()>> graph;
std::string launches;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "emulated thread block %u: %s\n", blockIdx.x, what);
  std::abort();
}

void arrive(void* saved) {
  const bool from_scheduler = current != &scheduler;
  __sanitizer_finish_switch_fiber(saved, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.size : nullptr);
}

void switch_to(Fiber* next) {
  Fiber* self = current;
  void* saved;
  __sanitizer_start_switch_fiber(&saved, next->stack, next->size);
  current = next;
  swapcontext(&self->context, &next->context);
  arrive(saved);
}

// Threads that never wait share one fiber.
void start_threads() {
  arrive(nullptr);
  for (;;) {
    while (unstarted < end_of_warp) {
      Thread& thread = block[threadIdx.x = unstarted++];
      thread = {State::running, current, 0, 0};
      (*body)();
      thread.state = State::finished;
    }
    idle.push_back(current);
    switch_to(&scheduler);
  }
}

Fiber* take_fiber() {
  if (!idle.empty()) {
    Fiber* fiber = idle.back();
    idle.pop_back();
    return fiber;
  }
  constexpr size_t size = 128 << 10;
  char* stack = new char[size];
  idle.push_back(new Fiber{{}, stack, size});
  getcontext(&idle.back()->context);
  ucontext_t& context = idle.back()->context;
  context.uc_stack = {stack, 0, size};
  makecontext(&context, start_threads, 0);
  context.uc_stack = {};  // or ASan would forget the stack's guards at each switch
  return take_fiber();
}

void resume(unsigned first, unsigned count) {
  for (unsigned t = first; t < first + count; ++t) block[t].published = block[t].offered;
  for (unsigned t = first; t < first + count; ++t) {
    block[threadIdx.x = t].state = State::running;
    switch_to(block[t].fiber);
  }
}

// Whether the threads wait there. It must be all of them, or none.
bool wait_at(State state, unsigned first, unsigned count) {
  const auto waiting = std::count_if(&block[first], &block[first] + count,
                                     [=](const Thread& thread) { return thread.state == state; });
  require(waiting == 0 || waiting == count, "only some threads reached a shuffle or a barrier");
  return waiting > 0;
}

void run_block() {
  bool started = false;
  do {
    for (unsigned first = 0; first < block.size(); first += warp) {
      if (started) {
        resume(first, warp);
      } else {
        unstarted = first, end_of_warp = first + warp;
        while (unstarted < end_of_warp) switch_to(take_fiber());
      }
      while (wait_at(State::at_shuffle, first, warp)) resume(first, warp);
    }
    started = true;
  } while (wait_at(State::at_barrier, 0, block.size()));
}

void wait(State state) {
  block[threadIdx.x].state = state;
  switch_to(&scheduler);
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread) {
  body = &thread;
  block.resize(threads);
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
}

uint64_t shuffle(unsigned mask, uint64_t value, unsigned lane) {
  require(mask == ~0u && lane < warp, "a shuffle that is not emulated");
  block[threadIdx.x].offered = value;
  wait(State::at_shuffle);
  return block[threadIdx.x / warp * warp + lane].published;
}

void note_launch(const std::type_info& argument) { launches.append(argument.name()).append(" "); }

float directed_fma(int direction, float a, float b, float c) {
  volatile float x = a;  // keeps the operation between the two changes of direction
  std::fesetround(direction);
  x = std::fma(x, b, c);
  std::fesetround(FE_TONEAREST);
  return x;
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  if (reinterpret_cast<uintptr_t>(stream) != current_stream) return cudaErrorInvalidResourceHandle;
  capturing ? graph.push_back(std::move(work)) : work();
  return cudaSuccess;
}

// The tests' controls, through ctypes.
extern "C" __attribute__((visibility("default"))) void accept_only_stream(uintptr_t stream) {
  current_stream = stream;
}

extern "C" __attribute__((visibility("default"))) void set_capturing(bool on) {
  if ((capturing = on)) graph.clear();
}

// The mangled type of each kernel's argument, since the last call.
extern "C" __attribute__((visibility("default"))) const char* take_launches() {
  static std::string taken;
  taken = std::exchange(launches, {});
  return taken.c_str();
}

extern "C" __attribute__((visibility("default"))) void replay() {
  for (const auto& work : graph) work();
}

}  // namespace emulator

void __syncthreads() { emulator::wait(emulator::State::at_barrier); }
