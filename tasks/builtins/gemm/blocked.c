// out[m,n] = op(a)[m,k] * op(b)[k,n], column-major, for each matrix of a batch, on one core.
//
// About block_m x block_k of `a` is packed to stay in the cache, and multiplied in register tiles of `vectors` vectors
// by `columns` columns. Transposes only change the packing, so one binary serves every geometry of a dtype.
#include "halves.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define ROWS (vectors * LANES)
#define PANELS ((block_m + ROWS - 1) / ROWS)
#define LESSER(x, y) ((x) < (y) ? (x) : (y))

typedef long long Index;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Copies `count` x `length` floats between any two layouts. Vectorising it would only cost compile time.
__attribute__((noinline)) static void gather(volatile float* to, Index to_across, Index to_along, const float* from,
                                             Index across, Index along, int count, int length) {
  for (int i = 0; i < count; i++)
    for (int j = 0; j < length; j++) to[i * to_across + j * to_along] = from[i * across + j * along];
}

// Panels of ROWS rows, each with its `depth` columns one after another. Rows past the matrix are zero.
static void pack_a(float (*panels)[block_k][ROWS], const float* a, Index pitch, int transposed, int rows, int depth) {
  const int whole = rows / ROWS, rest = rows % ROWS;
  if (rest) __builtin_memset(panels[whole], 0, sizeof(float) * ROWS * depth);
  if (transposed) {
    for (int p = 0; p * ROWS < rows; p++)
      gather(panels[p][0], 1, ROWS, a + p * ROWS * pitch, pitch, 1, LESSER(ROWS, rows - p * ROWS), depth);
    return;
  }
  for (int step = 0; step < depth; step++, a += pitch) {
#pragma GCC unroll 1
    for (int p = 0; p < whole; p++)
#pragma GCC unroll 4
      for (int v = 0; v < vectors; v++) ((Vector*)panels[p][step])[v] = ((const Vector*)(a + p * ROWS))[v];
    if (rest) __builtin_memcpy(panels[whole][step], a + whole * ROWS, sizeof(float) * rest);
  }
}

// Sets or adds to a whole tile of ROWS x `columns`.
__attribute__((noinline)) static void multiply(float* out, Index out_pitch, const float* panel, const float* b,
                                               Index b_pitch, int depth, int add) {
  Vector sums[columns][vectors] = {};
  for (int step = 0; step < depth; step++)
#pragma GCC unroll 16
    for (int j = 0; j < columns; j++)
#pragma GCC unroll 4
      for (int v = 0; v < vectors; v++) sums[j][v] += ((const Vector*)(panel + step * ROWS))[v] * b[j * b_pitch + step];
#pragma GCC unroll 16
  for (int j = 0; j < columns; j++)
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
      Vector* place = (Vector*)(out + j * out_pitch) + v;
      if (add) sums[j][v] += *place;
      *place = sums[j][v];
    }
}

// `rows` x `width` outputs, from all the packed panels and `columns` readable columns of b.
static void sweep(float* out, Index m, float (*panels)[block_k][ROWS], const float* b, Index b_pitch, int rows,
                  int width, int depth, int add) {
#pragma GCC unroll 1
  for (int p = 0; p * ROWS < rows; p++, out += ROWS) {
    const int height = LESSER(ROWS, rows - p * ROWS);
    if (height == ROWS && width == columns) {
      multiply(out, m, panels[p][0], b, b_pitch, depth, add);
      continue;
    }
    float edge[columns * ROWS] = {};
    if (add) gather(edge, ROWS, 1, out, m, 1, width, height);
    multiply(edge, ROWS, panels[p][0], b, b_pitch, depth, add);
    gather(out, m, 1, edge, ROWS, 1, width, height);
  }
}

// Sets or adds to one matrix of float32.
static void product(float* out, const float* a, const float* b, Index m, Index n, Index k, int a_t, int b_t, int add) {
  float panels[PANELS][block_k][ROWS] __attribute__((aligned(64)));
  float packed_b[columns * block_k] = {};
  const Index b_across = b_t ? 1 : k, b_along = b_t ? n : 1;

  for (Index step = 0; step < k; step += block_k, add = 1)
    for (Index row = 0; row < m; row += PANELS * ROWS) {
      const int depth = LESSER(block_k, k - step), rows = LESSER(PANELS * ROWS, m - row);
      pack_a(panels, a + (a_t ? row * k + step : step * m + row), a_t ? k : m, a_t, rows, depth);
      for (Index column = 0; column < n; column += columns) {
        const int width = LESSER(columns, n - column), pack = b_t || width < columns;
        const float* from = b + column * b_across + step * b_along;
        if (pack) gather(packed_b, block_k, 1, from, b_across, b_along, width, depth);
        sweep(out + column * m + row, m, panels, pack ? packed_b : from, pack ? block_k : k, rows, width, depth, add);
      }
    }
}

#if IS_FLOAT32
void blocked(float* out, const float* a, const float* b, Index m, Index n, Index k, Index batch, int a_t, int b_t,
             void* workspace) {
  for (; batch > 0; batch--, out += m * n, a += m * k, b += k * n) product(out, a, b, m, n, k, a_t, b_t, 0);
}
#else
// `depth` steps of an operand with `size` lines along k, from `step`, as a dense matrix of the same orientation.
static void widen_slab(float* to, const Half* from, Index size, Index k, int k_is_contiguous, Index step, Index depth) {
  if (k_is_contiguous)
    for (Index line = 0; line < size; line++) widen(to + line * depth, from + line * k + step, depth);
  else
    widen(to, from + step * size, depth * size);
}

// The workspace holds one matrix's sums, and block_k steps of both operands, as float32.
void blocked(Half* out, const Half* a, const Half* b, Index m, Index n, Index k, Index batch, int a_t, int b_t,
             void* workspace) {
  float *sums = workspace, *a_slab = sums + m * n, *b_slab = a_slab + m * LESSER(block_k, k);
  for (; batch > 0; batch--, out += m * n, a += m * k, b += k * n) {
    for (Index step = 0; step < k; step += block_k) {
      const Index depth = LESSER(block_k, k - step);
      widen_slab(a_slab, a, m, k, a_t, step, depth);
      widen_slab(b_slab, b, n, k, !b_t, step, depth);
      product(sums, a_slab, b_slab, m, n, depth, a_t, b_t, step > 0);
    }
    narrow(out, sums, m * n);
  }
}
#endif
