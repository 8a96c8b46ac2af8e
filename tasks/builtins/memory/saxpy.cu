#include "packs.cuh"

extern "C" __global__ void __launch_bounds__(threads)
    saxpy(Element* __restrict__ y, const Element* __restrict__ x, Element a, long long n) {
  const long long first = (long long)blockIdx.x * TILE + threadIdx.x, count = n / PER_PACK;

  // All loads come before the first store, so that they are in flight together.
  Pack xs[packs], ys[packs];
#pragma unroll
  for (int p = 0; p < packs; p++) {
    if (first + p * threads >= count) continue;
    xs[p] = ((const Pack*)x)[first + p * threads];
    ys[p] = ((const Pack*)y)[first + p * threads];
  }
#pragma unroll
  for (int p = 0; p < packs; p++) {
    if (first + p * threads >= count) continue;
#pragma unroll
    for (int e = 0; e < PER_PACK; e++) ys[p].at[e] += a * xs[p].at[e];
    ((Pack*)y)[first + p * threads] = ys[p];
  }
  if (leftover(n) < n) y[leftover(n)] += a * x[leftover(n)];
}
