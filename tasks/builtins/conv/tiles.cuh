// Computes the products that the including file has defined (see product.h).
//
// A block owns tile_m x tile_n outputs, along i and j, and each thread a square of thread_tile. The block walks along l
// in steps of tile_k, with two buffers in shared memory: one is multiplied while the other's values are on their way.
#pragma once
#include "splits.cuh"

#define SPAN_OF(side) ((side) == WINDOWED ? tile_m : tile_n)
#define THREADS (tile_m / thread_tile * (tile_n / thread_tile))
#define RESIDENT_BLOCKS (THREADS == 256 ? 2 : 384 / THREADS)  // leaves a thread 128 or 168 registers

template <class T, int WIDTH>
struct alignas(sizeof(T) * WIDTH) Vector {
  T at[WIDTH];
};

// Carries one side's tile to shared memory. All the elements that a thread fetches in a step have the same l, so a
// step costs it one inner Part. Its outer Parts never change, and stay in registers.
template <int SIDE>
struct Operand {
  static constexpr int SPAN = SPAN_OF(SIDE), WIDTH = IN_FOURS(SIDE) ? 4 : 1;
  static constexpr bool INNER = ALONG_INNER(SIDE);
  static constexpr int INNER_WIDTH = INNER ? WIDTH : 1, OUTER_WIDTH = INNER ? 1 : WIDTH;
  static constexpr int INNER_LANES = tile_k / INNER_WIDTH;
  static constexpr int OUTER_LANES = LESSER(THREADS / INNER_LANES, SPAN / OUTER_WIDTH);
  static constexpr int FETCHERS = INNER_LANES * OUTER_LANES;
  static constexpr int OUTER_RUN = OUTER_LANES * OUTER_WIDTH, EACH = SPAN / OUTER_RUN;
  static constexpr int PITCH = SPAN + (INNER ? 4 : OUTER_RUN % 32);  // spreads a warp's stores over the banks
  typedef float Tile[tile_k][PITCH];

  const Element* tensor;
  Part outer[EACH];
  Vector<Element, WIDTH> held[EACH];

  static INLINE bool has_work() { return FETCHERS == THREADS || threadIdx.x < FETCHERS; }
  static INLINE int own_inner() { return INNER ? threadIdx.x % INNER_LANES * WIDTH : threadIdx.x / OUTER_LANES; }
  static INLINE int own_outer() { return INNER ? threadIdx.x / INNER_LANES : threadIdx.x % OUTER_LANES * WIDTH; }

  // Past the matrix, its last elements are read again. Their sums are never written.
  INLINE Operand(const Element* tensor, Product p, Index corner) : tensor(tensor) {
    const Index last = extent_of(p, SIDE) - OUTER_WIDTH;
#pragma unroll
    for (int e = 0; e < EACH; e++) outer[e] = outer_part(p, SIDE, LESSER(corner + own_outer() + e * OUTER_RUN, last));
  }

  INLINE void fetch(Product p, Index step) {
    const Index l = step * tile_k + own_inner();
    const Part inner = inner_part(p, SIDE, l);
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      bool exists = has_work() && l < depth_of(p);
      if (SIDE == WINDOWED && CLIPPED) exists &= is_inside(outer[e].row + inner.row, outer[e].column + inner.column);
      held[e] = {};
      if (exists) held[e] = *(const Vector<Element, WIDTH>*)(tensor + (outer[e].offset + inner.offset));
    }
  }

  INLINE void store(Tile& tile) const {
    if (!has_work()) return;
#pragma unroll
    for (int e = 0; e < EACH; e++)
#pragma unroll
      for (int l = 0; l < INNER_WIDTH; l++) {
        Vector<float, OUTER_WIDTH> run;
#pragma unroll
        for (int w = 0; w < OUTER_WIDTH; w++) run.at[w] = widen(held[e].at[l + w]);
        *(Vector<float, OUTER_WIDTH>*)&tile[own_inner() + l][own_outer() + e * OUTER_RUN] = run;
      }
  }
};

// A thread's outputs along one side. They lie in runs of four, interleaved with the other threads' runs.
template <int SIDE>
struct Share {
  static INLINE int place(int i) {
    constexpr int LONG_THREADS = SPAN_OF(LONG_SIDE) / thread_tile;
    const int thread = SIDE == LONG_SIDE ? threadIdx.x % LONG_THREADS : threadIdx.x / LONG_THREADS;
    return (i / 4 * (SPAN_OF(SIDE) / thread_tile) + thread) * 4 + i % 4;
  }

  Vector<float, 4> runs[thread_tile / 4];

  INLINE Share(const float* line) {
#pragma unroll
    for (int i = 0; i < thread_tile; i += 4) runs[i / 4] = *(const Vector<float, 4>*)&line[place(i)];
  }

  INLINE float operator[](int i) const { return runs[i / 4].at[i % 4]; }
};

constexpr int LONG = LONG_SIDE, SHORT = OTHER(LONG_SIDE);
typedef float Sums[thread_tile][thread_tile];  // [along SHORT][along LONG]

INLINE void convert(float sum, float& stored) { stored = sum; }
template <class T>
INLINE void convert(float sum, T& stored) { stored = narrow(sum); }

template <class T>
INLINE void write_sums(T* out, Product p, Index long_corner, Index short_corner, const Sums& sums) {
  constexpr int WIDTH = OUT_IN_FOURS ? 4 : 1;
#pragma unroll
  for (int i = 0; i < thread_tile; i += WIDTH) {
    const Index along = long_corner + Share<LONG>::place(i);
    if (along >= extent_of(p, LONG)) continue;
    const Index offset = out_offset(p, LONG, along);
#pragma unroll
    for (int j = 0; j < thread_tile; j++) {
      const Index across = short_corner + Share<SHORT>::place(j);
      Vector<T, WIDTH> run;
#pragma unroll
      for (int w = 0; w < WIDTH; w++) convert(sums[j][i + w], run.at[w]);
      if (across < extent_of(p, SHORT)) *(Vector<T, WIDTH>*)(out + (offset + out_offset(p, SHORT, across))) = run;
    }
  }
}

// blockIdx.x counts tiles along j, then along i, then products: blocks that run together share the larger input.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
conv(Element* __restrict__ out, const Element* __restrict__ first, const Element* __restrict__ second,
     unsigned char* __restrict__ workspace) {
  __shared__ __align__(16) Operand<LONG>::Tile long_tiles[2];
  __shared__ __align__(16) Operand<SHORT>::Tile short_tiles[2];

  constexpr unsigned TILES_M = CEIL_DIV((Index)MOST_ROWS, tile_m), TILES_N = CEIL_DIV(CHANNELS, tile_n);
  const Product p = product_at(blockIdx.x / (TILES_M * TILES_N));
  const Index corner_m = blockIdx.x / TILES_N % TILES_M * tile_m, corner_n = blockIdx.x % TILES_N * tile_n;
  const Index long_corner = LONG == WINDOWED ? corner_m : corner_n;
  const Index short_corner = LONG == WINDOWED ? corner_n : corner_m;
  const bool is_split = start_splits(workspace);
  if (corner_m >= extent_of(p, WINDOWED)) return;

  const Index steps = CEIL_DIV(depth_of(p), tile_k), each = CEIL_DIV(steps, gridDim.y);
  const Index start = blockIdx.y * each, end = LESSER(start + each, steps);
  Operand<LONG> a(INPUT(LONG, first, second), p, long_corner);
  Operand<SHORT> b(INPUT(SHORT, first, second), p, short_corner);
  Sums sums = {};
  if (start < end) a.fetch(p, start), b.fetch(p, start);
#pragma unroll 1
  for (Index step = start; step < end; step++) {
    // One barrier is enough: whoever still reads the last step's tiles is in the other buffer.
    a.store(long_tiles[step % 2]), b.store(short_tiles[step % 2]);
    __syncthreads();
    if (step + 1 < end) a.fetch(p, step + 1), b.fetch(p, step + 1);
#pragma unroll
    for (int l = 0; l < tile_k; l++) {
      const Share<LONG> along(long_tiles[step % 2][l]);
      const Share<SHORT> across(short_tiles[step % 2][l]);
#pragma unroll
      for (int j = 0; j < thread_tile; j++)
#pragma unroll
        for (int i = 0; i < thread_tile; i++) sums[j][i] += along[i] * across[j];
    }
  }
  if (is_split) write_sums(copy_of_out(workspace, blockIdx.y), p, long_corner, short_corner, sums);
  else write_sums(out, p, long_corner, short_corner, sums);
}
