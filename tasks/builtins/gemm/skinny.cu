// A product in which m or n is only THIN, so that its time is that of reading the other, wide operand once.
//
// "Lines" run along the wide side. line_threads threads share out a block's lines, and the block's other threads form
// slices that share out k. A thread reads `loads` vectors at a time straight into registers.
#include "common.cuh"

#define WIDTH (M_IS_THIN ? B_WIDTH : A_WIDTH)
#define K_IS_CONTIGUOUS (M_IS_THIN ? !B_TRANSPOSED : A_TRANSPOSED)
#define THIN_K_IS_CONTIGUOUS (M_IS_THIN ? A_TRANSPOSED : !B_TRANSPOSED)
#define THIN_WIDTH (THIN_K_IS_CONTIGUOUS ? M_IS_THIN ? A_WIDTH : B_WIDTH : 1)

#define THREAD_LINES (K_IS_CONTIGUOUS ? loads : WIDTH)
#define THREAD_STEPS (K_IS_CONTIGUOUS ? WIDTH : loads)
#define LINES (line_threads * THREAD_LINES)
#define SLICES (threads / line_threads)
// A warp's lanes lie along whichever way the wide operand is contiguous.
#define WARP_SLICES (K_IS_CONTIGUOUS ? 32 : 32 / line_threads)

// Adds STEPS steps along k, from `step`, for the lines from `line`. Past the edge it reads the last lines again.
template <int STEPS>
__device__ inline void accumulate(float (&sums)[THIN][THREAD_LINES], const Element* wide, const Element* thin, int size,
                                  int k, int line, int step) {
  constexpr int VECTORS = THREAD_LINES * STEPS / WIDTH, RUN = LESSER(THIN_WIDTH, STEPS);
  Vector<Element, WIDTH> of_wide[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; v++) {
    const Index at = K_IS_CONTIGUOUS ? (Index)min(line + v, size - 1) * k + step
                                     : (Index)(step + v) * size + min(line, size - WIDTH);
    of_wide[v] = *(const Vector<Element, WIDTH>*)(wide + at);
  }
#pragma unroll
  for (int j = 0; j < THIN; j++)
#pragma unroll
    for (int first = 0; first < STEPS; first += RUN) {
      const Index at = THIN_K_IS_CONTIGUOUS ? (Index)j * k + step + first : (Index)(step + first) * THIN + j;
      const Vector<Element, RUN> of_thin = *(const Vector<Element, RUN>*)(thin + at);
#pragma unroll
      for (int s = first; s < first + RUN; s++)
#pragma unroll
        for (int i = 0; i < THREAD_LINES; i++)
          sums[j][i] += widen(K_IS_CONTIGUOUS ? of_wide[i].at[s] : of_wide[s].at[i]) * widen(of_thin.at[s - first]);
    }
}

// 128 registers, or the compiler would save some by keeping fewer loads under way.
extern "C" __global__ void __launch_bounds__(threads, 512 / threads)
skinny(Element* __restrict__ out, const Element* __restrict__ a, const Element* __restrict__ b, Index m, Index n,
       Index k, Index batch, int, int, void* workspace) {
  __shared__ float warp_sums[SLICES / WARP_SLICES][THIN][LINES];

  const int size = M_IS_THIN ? n : m;
  const Tile<LINES, THIN, SLICES * THREAD_STEPS> tile(size, THIN, k);
  const Element* wide = (M_IS_THIN ? b : a) + tile.matrix * k * size;
  const Element* thin = (M_IS_THIN ? a : b) + tile.matrix * k * THIN;
  const int slice = K_IS_CONTIGUOUS ? threadIdx.x % SLICES : threadIdx.x / line_threads;
  const int line = (K_IS_CONTIGUOUS ? threadIdx.x / SLICES : threadIdx.x % line_threads) * THREAD_LINES;

  float sums[THIN][THREAD_LINES] = {};
  int step = slice * THREAD_STEPS;
#pragma unroll 1
  for (; step + THREAD_STEPS <= tile.steps; step += SLICES * THREAD_STEPS)
    accumulate<THREAD_STEPS>(sums, wide, thin, size, k, tile.row + line, tile.step + step);
#if !K_IS_CONTIGUOUS  // otherwise k is a whole number of vectors
  step = tile.steps / THREAD_STEPS * THREAD_STEPS + slice;
#pragma unroll 1
  for (; step < tile.steps; step += SLICES) accumulate<1>(sums, wide, thin, size, k, tile.row + line, tile.step + step);
#endif

#pragma unroll
  for (int j = 0; j < THIN; j++)
#pragma unroll
    for (int i = 0; i < THREAD_LINES; i++) {
#pragma unroll
      for (int apart = 32 / WARP_SLICES; apart < 32; apart *= 2) sums[j][i] += __shfl_xor_sync(~0u, sums[j][i], apart);
      if (slice % WARP_SLICES == 0) warp_sums[slice / WARP_SLICES][j][line + i] = sums[j][i];
    }
  __syncthreads();

  Result* matrix = results(out, workspace, batch * m * n) + tile.matrix * m * n;
  for (int e = threadIdx.x; e < THIN * LINES; e += threads) {
    const int j = e / LINES, i = e % LINES;
    float total = 0.f;
#pragma unroll
    for (int warp = 0; warp < SLICES / WARP_SLICES; warp++) total += warp_sums[warp][j][i];
    if (i < tile.rows) matrix[M_IS_THIN ? (tile.row + i) * m + j : j * m + tile.row + i] = as_result(total);
  }
}
