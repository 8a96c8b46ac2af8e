#include "packs.cuh"

extern "C" __global__ void __launch_bounds__(threads) fill(Element* out, Element value, long long n) {
  Pack pack;
#pragma unroll
  for (int e = 0; e < PER_PACK; e++) pack.at[e] = value;

  const long long first = (long long)blockIdx.x * TILE + threadIdx.x, count = n / PER_PACK;
#pragma unroll
  for (int p = 0; p < packs; p++)
    if (first + p * threads < count) ((Pack*)out)[first + p * threads] = pack;
  if (leftover(n) < n) out[leftover(n)] = value;
}
