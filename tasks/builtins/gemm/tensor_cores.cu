// float16 and bfloat16 on tensor cores, with float32 sums. A block owns tile_m x tile_n outputs, and a warp
// warp_m x warp_n of them. Shared memory holds `stages` tiles along k: one is multiplied while the others arrive.
#include "common.cuh"

#define WARPS_M (tile_m / warp_m)
#define THREADS (32 * WARPS_M * (tile_n / warp_n))

// SPAN x tile_k elements of an operand, where SPAN runs along m or n. They keep their orientation in shared memory, as
// LINES lines of LENGTH, and ldmatrix transposes them if need be.
template <int SPAN, bool K_IS_CONTIGUOUS, int WIDTH>
struct Operand {
  static constexpr int LINES = K_IS_CONTIGUOUS ? SPAN : tile_k, LENGTH = K_IS_CONTIGUOUS ? tile_k : SPAN;
  static constexpr int PITCH = LENGTH + 8;  // an odd number of 16-byte pieces, so that eight lines meet all banks
  static constexpr int SIZE = LINES * PITCH;
  static constexpr int RUN = LENGTH / WIDTH, VECTORS = LINES * RUN, EACH = (VECTORS + THREADS - 1) / THREADS;

  const Element* next;
  int pitch, span;  // span: the part of SPAN that is inside the matrix

  __device__ Operand(const Element* matrix, int size, int k, int first, int step)
      : next(matrix + (K_IS_CONTIGUOUS ? (Index)first * k + step : (Index)step * size + first)),
        pitch(K_IS_CONTIGUOUS ? k : size),
        span(size - first) {}

  // What lies outside the matrix, or past the `steps` that remain of k, becomes zero.
  __device__ void copy_next(Element* tile, int steps) {
    const int lines = K_IS_CONTIGUOUS ? span : steps, length = K_IS_CONTIGUOUS ? steps : span;
    if constexpr (WIDTH > 1) {
#pragma unroll
      for (int e = 0; e < EACH; e++) {
        const unsigned v = threadIdx.x + e * THREADS;
        if (VECTORS % THREADS && v >= VECTORS) break;
        const int line = v / RUN, at = v % RUN * WIDTH;
        const bool inside = line < lines && at < length;
        cp_async<2 * WIDTH>(tile + line * PITCH + at, inside ? next + (Index)line * pitch + at : next, inside);
      }
    } else {  // an odd size leaves no alignment that cp.async can use
#pragma unroll 8
      for (unsigned v = threadIdx.x; v < VECTORS; v += THREADS) {
        const int line = v / RUN, at = v % RUN;
        tile[line * PITCH + at] = line < lines && at < length ? __ldg(next + (Index)line * pitch + at) : 0;
      }
    }
    next += K_IS_CONTIGUOUS ? tile_k : (Index)tile_k * pitch;
  }

  // The 16 x 16 elements from (first, step), as four 8 x 8 matrices. mma's left operand has them down the span first,
  // and its right one along k first.
  template <bool K_FIRST>
  __device__ static void load(unsigned (&pairs)[4], const Element* tile, int first, int step) {
    const int lane = threadIdx.x % 32, row = lane % 8;
    const int sooner = lane / 8 % 2 * 8, later = lane / 16 * 8;
    first += K_FIRST ? later : sooner, step += K_FIRST ? sooner : later;
    const int at = K_IS_CONTIGUOUS ? (first + row) * PITCH + step : (step + row) * PITCH + first;
    ldmatrix<!K_IS_CONTIGUOUS>(pairs, tile + at);
  }
};

typedef Operand<tile_m, A_TRANSPOSED, A_WIDTH> OperandA;
typedef Operand<tile_n, !B_TRANSPOSED, B_WIDTH> OperandB;
constexpr int STAGE = OperandA::SIZE + OperandB::SIZE;

// `b` is mma's left operand, so that each pair of a thread's sums are neighbours in a column of `out`.
__device__ inline void multiply(float (&sums)[warp_n / 16][warp_m / 8][4], const Element* stage, int row, int column) {
#pragma unroll
  for (int step = 0; step < tile_k; step += 16) {
    unsigned of_a[warp_m / 16][4], of_b[warp_n / 16][4];
#pragma unroll
    for (int i = 0; i < warp_m / 16; i++) OperandA::load<true>(of_a[i], stage, row + 16 * i, step);
#pragma unroll
    for (int j = 0; j < warp_n / 16; j++) OperandB::load<false>(of_b[j], stage + OperandA::SIZE, column + 16 * j, step);
#pragma unroll
    for (int j = 0; j < warp_n / 16; j++)
#pragma unroll
      for (int i = 0; i < warp_m / 8; i++) mma(sums[j][i], of_b[j], of_a[i / 2][i % 2 * 2], of_a[i / 2][i % 2 * 2 + 1]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
tensor_cores(Element* __restrict__ out, const Element* __restrict__ a, const Element* __restrict__ b, Index m, Index n,
             Index k, Index batch, int, int, void* workspace) {
  extern __shared__ __align__(16) Element ring[];

  const Tile<tile_m, tile_n, tile_k> tile(m, n, k);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_row = warp % WARPS_M * warp_m, warp_column = warp / WARPS_M * warp_n;
  OperandA from_a(a + tile.matrix * m * k, m, k, tile.row, tile.step);
  OperandB from_b(b + tile.matrix * n * k, n, k, tile.column, tile.step);
  float sums[warp_n / 16][warp_m / 8][4] = {};

  // Every tile makes one group of copies, even past the end, so that the number of groups to wait for is constant.
  const auto start_copy = [&](int index) {
    Element* stage = ring + index % stages * STAGE;
    const int steps = tile.steps - index * tile_k;
    if (steps > 0) from_a.copy_next(stage, steps), from_b.copy_next(stage + OperandA::SIZE, steps);
    cp_async_commit_group();
  };
#pragma unroll 1
  for (int index = 0; index < stages - 1; index++) start_copy(index);
#pragma unroll 1
  for (int index = 0; index * tile_k < tile.steps; index++) {
    cp_async_wait_group<stages - 2>();
    __syncthreads();  // all of this tile has arrived, and all warps are done with the one before, whose stage is next
    start_copy(index + stages - 1);
    multiply(sums, ring + index % stages * STAGE, warp_row, warp_column);
  }

  Result* corner = results(out, workspace, batch * m * n) + (tile.matrix * n + tile.column) * m + tile.row;
#pragma unroll
  for (int j = 0; j < warp_n / 8; j++)
#pragma unroll
    for (int i = 0; i < warp_m / 8; i++) {
      const int row = warp_row + 8 * i + lane % 4 * 2, column = warp_column + 8 * j + lane / 4;
      if (column < tile.columns)
        write_run<2>(corner + column * m + row, &sums[j / 2][i][j % 2 * 2], m, tile.rows - row);
    }
}
