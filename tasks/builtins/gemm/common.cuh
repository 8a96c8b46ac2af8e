// What the CUDA solvers share: the element type, a block's share of the product, and split-K.
//
// blockIdx.x counts the tiles of all the matrices, since the grid's other dimensions end at 65,535. blockIdx.y counts
// the split_k parts of k. If there are several, blocks leave float32 sums in the workspace, and `add_splits` adds them.
// A_WIDTH and B_WIDTH are the longest vectors, up to 16 bytes, at which every column of the stored operand starts.
typedef long long Index;

#if IS_FLOAT32
typedef float Element;
__device__ inline float widen(float value) { return value; }
__device__ inline float narrow(float value) { return value; }
#else
#include "ptx.cuh"
typedef unsigned short Element;
__device__ inline float widen(Element value) { return half_to_float(value); }
__device__ inline Element narrow(float value) { return float_to_half(value); }
#endif

#define LESSER(x, y) ((x) < (y) ? (x) : (y))

template <class T, int WIDTH>
struct __align__(sizeof(T) * WIDTH) Vector {
  T at[WIDTH];
};

// The tile that a block owns, and its part of k, which starts at a multiple of TILE_K.
template <int TILE_M, int TILE_N, int TILE_K>
struct Tile {
  static constexpr unsigned BAND = 16;  // rows of tiles that go together, so that their operands stay in the L2 cache

  unsigned matrix;
  int row, column, step;     // the first of each
  int rows, columns, steps;  // how many are inside the matrix

  __device__ Tile(int m, int n, int k) {
    const unsigned tiles_m = (m + TILE_M - 1) / TILE_M, tiles_n = (n + TILE_N - 1) / TILE_N;
    const unsigned index = blockIdx.x % (tiles_m * tiles_n), band_start = index / tiles_n / BAND * BAND;
    const unsigned height = LESSER(BAND, tiles_m - band_start), in_band = index - band_start * tiles_n;
    matrix = blockIdx.x / (tiles_m * tiles_n);
    row = (band_start + in_band % height) * TILE_M, rows = LESSER(TILE_M, m - row);
    column = in_band / height * TILE_N, columns = LESSER(TILE_N, n - column);

    const unsigned tiles_k = (k + TILE_K - 1) / TILE_K, each = tiles_k / split_k, longer = tiles_k % split_k;
    const unsigned part = split_k > 1 ? blockIdx.y : 0;
    step = (part * each + LESSER(part, longer)) * TILE_K;
    steps = min((int)(each + (part < longer)) * TILE_K, k - step);
  }
};

// Where a block's sums go: to `out`, or to its part's own copy of it.
#if split_k > 1
typedef float Result;
__device__ inline Result as_result(float sum) { return sum; }
__device__ inline Result* results(Element*, void* workspace, Index size) {
  return (float*)workspace + blockIdx.y * size;
}
#else
typedef Element Result;
__device__ inline Result as_result(float sum) { return narrow(sum); }
__device__ inline Result* results(Element* out, void*, Index) { return out; }
#endif

// Writes WIDTH sums down a column of length `m`, from a row that is a multiple of WIDTH and has `left` rows from it on.
template <int WIDTH>
__device__ inline void write_run(Result* to, const float* sums, int m, int left) {
  Vector<Result, WIDTH> run;
#pragma unroll
  for (int w = 0; w < WIDTH; w++) run.at[w] = as_result(sums[w]);
  if (m % WIDTH == 0) {
    if (left > 0) *(Vector<Result, WIDTH>*)to = run;
  } else {
#pragma unroll
    for (int w = 0; w < WIDTH; w++)
      if (w < left) to[w] = run.at[w];
  }
}

// The threads of one threadIdx.x share out an output's parts. They add in a fixed order, so the result is the same
// every time, as it would not be with atomics.
extern "C" __global__ void __launch_bounds__(256)
add_splits(Element* out, const Element*, const Element*, Index m, Index n, Index, Index batch, int, int,
           void* workspace) {
  __shared__ float totals[256];
  const Index size = batch * m * n, index = (Index)blockIdx.x * blockDim.x + threadIdx.x;
  float total = 0.f;
  if (index < size)
#pragma unroll 8
    for (unsigned part = threadIdx.y; part < split_k; part += blockDim.y)
      total += ((float*)workspace)[part * size + index];
  totals[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || index >= size) return;
  for (unsigned y = 1; y < blockDim.y; y++) total += totals[y * blockDim.x + threadIdx.x];
  out[index] = narrow(total);
}
