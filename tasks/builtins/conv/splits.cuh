// A long sum with few outputs would leave most of a GPU idle, so the blocks along gridDim.y share it out. Each writes
// to its own float32 copy of `out` in the workspace, and a second kernel adds the copies in order. Unlike atomics, that
// gives the same bits every time.
#pragma once
#include "common.cuh"

#define HEADER_BYTES 256  // the workspace starts with the number of copies, for the second kernel

INLINE float* copy_of_out(unsigned char* workspace, unsigned split) {
  return (float*)(workspace + HEADER_BYTES) + (size_t)split * SIZE_OF(COMPUTED);
}

// Whether this launch is split. Every thread calls it.
INLINE bool start_splits(unsigned char* workspace) {
  if (gridDim.y > 1 && blockIdx.x + blockIdx.y + threadIdx.x == 0) *(unsigned*)workspace = gridDim.y;
  return gridDim.y > 1;
}

extern "C" __global__ void add_splits(Element* out, const Element*, const Element*, unsigned char* workspace) {
  const Index at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= SIZE_OF(COMPUTED)) return;
  const unsigned splits = *(const unsigned*)workspace;
  float total = 0.f;
#pragma unroll 8
  for (unsigned split = 0; split < splits; split++) total += copy_of_out(workspace, split)[at];
  out[at] = narrow(total);
}
