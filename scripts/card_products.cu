// a @ b + c by one mma.sync instruction after another, with c in the accumulator from the start.
// card_products.py compiles it once for each instruction, with INSTRUCTION and HALF_SUMS defined.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

// Every shape used here takes 16 rows and 8 columns of eight 32-bit words each, laid out alike.
// One warp owns a 16 x 8 tile. Lane 4g + t holds words t and t + 4 of rows g and g + 8 and of
// column g, and the results in columns 2t and 2t + 1 of those rows.
__global__ void multiply(const uint32_t* a, const uint32_t* b, float* c, int columns, int words) {
  const int g = threadIdx.x / 4, t = threadIdx.x % 4, row = 16 * blockIdx.y + g;
  const uint32_t* upper = a + row * words + t;
  const uint32_t* lower = upper + 8 * words;
  const uint32_t* column = b + (8 * blockIdx.x + g) * words + t;
  float* x = c + row * columns + 8 * blockIdx.x + 2 * t;
  float* y = x + 8 * columns;
#if HALF_SUMS
  union {
    __half2 halves;
    uint32_t word;
  } d0{__floats2half2_rn(x[0], x[1])}, d1{__floats2half2_rn(y[0], y[1])};
  for (int k = 0; k < words; k += 8)
    asm volatile(INSTRUCTION " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
                 : "+r"(d0.word), "+r"(d1.word)
                 : "r"(upper[k]), "r"(lower[k]), "r"(upper[k + 4]), "r"(lower[k + 4]),
                   "r"(column[k]), "r"(column[k + 4]));
  x[0] = __low2float(d0.halves), x[1] = __high2float(d0.halves);
  y[0] = __low2float(d1.halves), y[1] = __high2float(d1.halves);
#else
  for (int k = 0; k < words; k += 8)
    asm volatile(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x[0]), "+f"(x[1]), "+f"(y[0]), "+f"(y[1])
                 : "r"(upper[k]), "r"(lower[k]), "r"(upper[k + 4]), "r"(lower[k + 4]),
                   "r"(column[k]), "r"(column[k + 4]));
#endif
}

// b is transposed, c is overwritten, and every size is a whole number of tiles.
extern "C" int product(const uint32_t* a, const uint32_t* b, float* c, int rows, int columns,
                       int words) {
  multiply<<<dim3(columns / 8, rows / 16), 32>>>(a, b, c, columns, words);
  const cudaError_t launched = cudaGetLastError();
  return launched != cudaSuccess ? launched : cudaDeviceSynchronize();
}
