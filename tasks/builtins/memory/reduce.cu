// A few blocks for each SM go through all the tiles, so the second kernel has only some hundreds of sums to add.
// There are no atomics, so the order of additions is the same in every call.
// `partial` is the workspace: the number of blocks, and then each one's sum.
#include "packs.cuh"

__device__ inline Element warp_sum(Element value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Only the first warp gets the result.
__device__ inline Element block_sum(Element value) {
  __shared__ Element of_warp[threads / 32];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x < threads / 32 ? of_warp[threadIdx.x] : 0);
}

extern "C" __global__ void __launch_bounds__(threads)
    sum_tiles(Element* out, const Element* __restrict__ x, long long n, Element* partial) {
  const long long count = n / PER_PACK;
  Element sum = leftover(n) < n ? x[leftover(n)] : 0;
#pragma unroll 1
  for (long long first = (long long)blockIdx.x * TILE + threadIdx.x; first < count; first += gridDim.x * TILE) {
    Pack loaded[packs] = {};  // before any is used, so that they are in flight together
#pragma unroll
    for (int p = 0; p < packs; p++)
      if (first + p * threads < count) loaded[p] = ((const Pack*)x)[first + p * threads];
#pragma unroll
    for (int p = 0; p < packs; p++)
#pragma unroll
      for (int e = 0; e < PER_PACK; e++) sum += loaded[p].at[e];
  }

  sum = block_sum(sum);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) *out = sum;  // and there is no second kernel
  if (blockIdx.x == 0) partial[0] = gridDim.x;
  partial[1 + blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(threads)
    sum_blocks(Element* out, const Element* x, long long n, const Element* __restrict__ partial) {
  const int blocks = partial[0];
  Element sum = 0;
#pragma unroll 4
  for (int block = threadIdx.x; block < blocks; block += threads) sum += partial[1 + block];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *out = sum;
}
