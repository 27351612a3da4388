// One call on a GPU, as the host sees it. Everything is queued on `stream`, and nothing waits.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "call/computation.h"
#include "call/layout.h"
#include "call/matrices.h"
#include "call/operands.h"
#include "call/plan.h"

namespace qfast::gpu {

// Device memory that Python lends to a call. Each may be absent.
struct Buffers {
  const uint64_t* key;  // takes the place of the noise's own
  const char* table;    // as `write_table` left it
  char* scratch;        // `scratch_bytes` of it
  bool* accepted;       // cleared if a value had no code, or a code no value
};

struct Job : Operands, Buffers {
  const Program& plan;
  const Layout& layout;
  cudaStream_t stream;

  bool gives_tensor_scale() const { return blocks > 0 && scales.before; }
};

int64_t scratch_bytes(const Job& job);  // which needs no buffers yet
void run(const Job& job);

// Copies the plan's tables to the device inside kernel arguments. A copy from host memory could
// wait for the stream, and a graph would go on reading that memory.
void write_table(const Program& plan, char* table, cudaStream_t stream);

// Between codes of `bytes` bytes each and dense data, as in core/bits.h.
void pack_bits(const char* codes, int bytes, int bits, int64_t count, uint8_t* data,
               cudaStream_t stream);
void unpack_bits(const uint8_t* data, int bytes, int bits, int64_t count, char* codes,
                 cudaStream_t stream);

// `key` may be absent.
void matmul(const Summing& summing, const Matrices& matrices, const uint64_t* key,
            cudaStream_t stream);

// `plan` rounds a float64 to the output. It needs no scratch memory.
void compute(const Computation& computation, const Plan& plan, const Buffers& buffers,
             cudaStream_t stream);

// Empty if the current device can run the kernels.
std::string unusable_reason();

}  // namespace qfast::gpu
