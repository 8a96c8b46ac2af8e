// One time step, block by block, on OpenMP's threads. A parameter of 0 sets no limit.
#include <omp.h>

#include "stencil.h"

static long limited(long size, long limit) { return limit && limit < size ? limit : size; }
static long ceil_div(long size, long step) { return (size + step - 1) / step; }

// ROW and PLANE are compiled in, since a CPU has too few registers for a pointer to each neighbour's row.
static inline void step_row(float* restrict previous, const float* restrict current, const float* restrict velocity,
                            long length) {
  const float weights[] = WEIGHTS;
#pragma omp simd
  for (long x = 0; x < length; x++) {
    const float* u = current + x;
    float laplacian = 3 * weights[0] * u[0];
#pragma GCC unroll 8
    for (long r = 1; r <= RADIUS; r++)
      laplacian += weights[r] * ((u[-r] + u[r]) + (u[-r * ROW] + u[r * ROW]) + (u[-r * PLANE] + u[r * PLANE]));
    previous[x] = 2 * u[0] - previous[x] + velocity[x] * laplacian;
  }
}

void stencil(float* previous, const float* current, const float* velocity, int nx, int ny, int nz, int row) {
  const int threads = limited(omp_get_max_threads(), max_threads);
  // With no limit at all, each thread gets one slab of whole planes: the plain loop nest.
  const long width = limited(nx, block_x), height = limited(ny, block_y);
  const long depth = limited(ceil_div(nz, threads), block_z);

#pragma omp parallel for collapse(3) schedule(static) num_threads(threads)
  for (long z0 = 0; z0 < nz; z0 += depth)
    for (long y0 = 0; y0 < ny; y0 += height)
      for (long x0 = 0; x0 < nx; x0 += width)
        for (long z = z0; z < limited(nz, z0 + depth); z++)
          for (long y = y0; y < limited(ny, y0 + height); y++) {
            const long at = ORIGIN(ROW, PLANE) + z * PLANE + y * ROW + x0;
            step_row(previous + at, current + at, velocity + at, limited(nx - x0, width));
          }
}
