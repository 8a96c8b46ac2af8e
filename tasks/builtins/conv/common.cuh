// What the CUDA solvers share. Whatever the dtype, they sum in float32.
#pragma once
#if IS_HALF
#include <cuda_fp16.h>
#endif
#include "tensors.h"

#if IS_HALF
typedef __half Element;
INLINE float widen(Element value) { return __half2float(value); }
INLINE Element narrow(float sum) { return __float2half(sum); }
#else
typedef float Element;
INLINE float widen(Element value) { return value; }
INLINE Element narrow(float sum) { return sum; }
#endif

// Where the output `at` meets the place `tap` of the filter, along one axis of the windowed image. It may be outside.
INLINE int source_of(int at, int tap, int pad, int stride, int dilation) {
  if (!BACKWARD_DATA) return at * stride - pad + tap * dilation;
  const int spread = at + pad - tap * dilation;
  return spread % stride == 0 ? spread / stride : -1;
}

INLINE int source_row(int row, int tap) { return source_of(row, tap, PAD_H, STRIDE_H, DILATION_H); }
INLINE int source_column(int column, int tap) { return source_of(column, tap, PAD_W, STRIDE_W, DILATION_W); }

INLINE bool is_inside(unsigned row, unsigned column) {
  return (row < HEIGHT_OF(WINDOWED)) & (column < WIDTH_OF(WINDOWED));
}

// Adds up each of COUNT values over the threads that have the same threadIdx.x % LANES, in a fixed order, and has one
// thread call `finish(lane, i, total)` for each total. All THREADS threads must call it, and only once.
template <int THREADS, int LANES, int COUNT, class Finish>
INLINE void sum_over_block(const float (&values)[COUNT], Finish finish) {
  __shared__ float of_warps[THREADS / 32][COUNT * LANES];
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    float sum = values[i];
#pragma unroll
    for (int distance = 16; distance >= LANES; distance /= 2) sum += __shfl_down_sync(0xffffffffu, sum, distance);
    if (threadIdx.x % 32 < LANES) of_warps[threadIdx.x / 32][i * LANES + threadIdx.x % 32] = sum;
  }
  __syncthreads();
  for (int at = threadIdx.x; at < COUNT * LANES; at += THREADS) {
    float total = 0.f;
    for (int warp = 0; warp < THREADS / 32; warp++) total += of_warps[warp][at];
    finish(at % LANES, at / LANES, total);
  }
}
