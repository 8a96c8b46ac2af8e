// One time step, with a thread for each point. Only the caches save it from reading every neighbour again.
#include "stencil.h"

extern "C" __global__ void __launch_bounds__(1024)
    stencil(float* __restrict__ previous, const float* __restrict__ current, const float* __restrict__ velocity, int nx,
            int ny, int nz, int row) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  const int z = blockIdx.z * blockDim.z + threadIdx.z;
  if (x >= nx || y >= ny || z >= nz) return;

  const float weights[] = WEIGHTS;
  const long long plane = row * (ny + 2 * RADIUS), at = ORIGIN(row, plane) + z * plane + y * row + x;
  const float* u = current + at;
  float laplacian = 3 * weights[0] * u[0];
#pragma unroll
  for (int r = 1; r <= RADIUS; r++)
    laplacian += weights[r] * ((u[-r] + u[r]) + (u[-r * row] + u[r * row]) + (u[-r * plane] + u[r * plane]));
  previous[at] = 2 * u[0] - previous[at] + velocity[at] * laplacian;
}
