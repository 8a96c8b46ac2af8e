// out[m,n] = op(a)[m,k] * op(b)[k,n], column-major float32, for each matrix of a batch.
//
// A block owns tile_m x tile_n outputs, and a thread thread_m x thread_n of them. Where that leaves threads over, as in
// the small tiles of skinny products, they form SLICES groups that share out k, and whose sums are added at the end.
#define THREADS_M (tile_m / thread_m)
#define THREADS_N (tile_n / thread_n)
#define SLICES (threads / (THREADS_M * THREADS_N))
#define TILE_K (SLICES * depth)
#define LESSER(x, y) ((x) < (y) ? (x) : (y))

typedef long long Index;

template <int WIDTH>
struct __align__(4 * WIDTH) Vector {
  float at[WIDTH];
};

template <int WIDTH>
__device__ inline bool is_aligned(const float* start, Index pitch) {
  return (size_t)start % sizeof(Vector<WIDTH>) == 0 && pitch % WIDTH == 0;
}

// Carries SPAN x TILE_K elements of an operand to shared memory, where SPAN runs along m or n. They wait in registers,
// so that the next tile is on its way while this one is multiplied.
template <int SPAN, bool K_IS_CONTIGUOUS>
struct Operand {
  static constexpr int WIDTH = LESSER(4, K_IS_CONTIGUOUS ? TILE_K : SPAN);
  static constexpr int VECTORS = SPAN * TILE_K / WIDTH;
  static constexpr int EACH = (VECTORS + threads - 1) / threads;
  static constexpr int PITCH = SPAN + (K_IS_CONTIGUOUS && SPAN >= 8 ? 4 : 0);  // spreads the stores over the banks
  static constexpr int RUN = K_IS_CONTIGUOUS ? LESSER(4, TILE_K / WIDTH) : SPAN / WIDTH;  // neighbours in memory

  const float* next;
  Index pitch;
  int span;  // the part of SPAN that is inside the matrix
  bool aligned;
  Vector<WIDTH> held[EACH];

  __device__ Operand(const float* matrix, Index first, Index size, Index k) {
    pitch = K_IS_CONTIGUOUS ? k : size;
    next = matrix + (K_IS_CONTIGUOUS ? first * k : first);
    span = LESSER(size - first, SPAN);
    aligned = is_aligned<WIDTH>(next, pitch);
  }

  __device__ static int span_of(unsigned v) { return K_IS_CONTIGUOUS ? v / RUN % SPAN : v % RUN * WIDTH; }
  __device__ static int k_of(unsigned v) { return K_IS_CONTIGUOUS ? (v / (RUN * SPAN) * RUN + v % RUN) * WIDTH : v / RUN; }
  __device__ static bool exists(unsigned v) { return VECTORS % threads == 0 || v < VECTORS; }

  __device__ const float* address(unsigned v) const {
    return next + (K_IS_CONTIGUOUS ? span_of(v) * pitch + k_of(v) : k_of(v) * pitch + span_of(v));
  }

  __device__ void fetch(Index k_left) {
    if (aligned && k_left >= TILE_K) {
#pragma unroll
      for (int e = 0; e < EACH; e++) {
        const unsigned v = threadIdx.x + e * threads;
        held[e] = exists(v) && span_of(v) < span ? *(const Vector<WIDTH>*)address(v) : Vector<WIDTH>{};
      }
    } else {
      const int k_end = LESSER(k_left, TILE_K);
#pragma unroll
      for (int e = 0; e < EACH; e++)
#pragma unroll
        for (int w = 0; w < WIDTH; w++) {
          const unsigned v = threadIdx.x + e * threads;
          const bool inside = span_of(v) + w * !K_IS_CONTIGUOUS < span && k_of(v) + w * K_IS_CONTIGUOUS < k_end;
          held[e].at[w] = exists(v) && inside ? address(v)[w] : 0.f;
        }
    }
    next += K_IS_CONTIGUOUS ? TILE_K : TILE_K * pitch;
  }

  __device__ void store(float (*tile)[PITCH]) const {
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      const unsigned v = threadIdx.x + e * threads;
      if (!exists(v)) continue;
      if (K_IS_CONTIGUOUS) {
#pragma unroll
        for (int w = 0; w < WIDTH; w++) tile[k_of(v) + w][span_of(v)] = held[e].at[w];
      } else {
        *(Vector<WIDTH>*)&tile[k_of(v)][span_of(v)] = held[e];
      }
    }
  }
};

// The COUNT rows or columns of one of PEERS threads. They lie in runs of up to four, interleaved with the peers' runs.
template <int COUNT, int PEERS>
struct Share {
  static constexpr int WIDTH = LESSER(4, COUNT);

  __device__ static int place(int thread, int i) { return (i / WIDTH * PEERS + thread) * WIDTH + i % WIDTH; }

  __device__ static void read(float (&values)[COUNT], const float* line, int thread) {
#pragma unroll
    for (int i = 0; i < COUNT; i += WIDTH) {
      const Vector<WIDTH> run = *(const Vector<WIDTH>*)&line[place(thread, i)];
#pragma unroll
      for (int w = 0; w < WIDTH; w++) values[i + w] = run.at[w];
    }
  }
};

typedef Operand<tile_m, A_TRANSPOSED> OperandA;
typedef Operand<tile_n, !B_TRANSPOSED> OperandB;
typedef Share<thread_m, THREADS_M> Rows;
typedef Share<thread_n, THREADS_N> Columns;

// `corner` is the tile's first output, and `rows` x `columns` of the tile are inside the matrix.
__device__ inline void write_tile(float* corner, Index m, int rows, int columns, const float (&sums)[thread_n][thread_m]) {
  const int along_m = threadIdx.x % THREADS_M;
#if SLICES == 1
  const bool aligned = is_aligned<Rows::WIDTH>(corner, m);
#pragma unroll
  for (int j = 0; j < thread_n; j++)
#pragma unroll
    for (int i = 0; i < thread_m; i += Rows::WIDTH) {
      const int row = Rows::place(along_m, i), column = Columns::place(threadIdx.x / THREADS_M, j);
      if (row >= rows || column >= columns) continue;
      Vector<Rows::WIDTH> run;
#pragma unroll
      for (int w = 0; w < Rows::WIDTH; w++) {
        run.at[w] = sums[j][i + w];
        if (!aligned && row + w < rows) corner[column * m + row + w] = run.at[w];
      }
      if (aligned) *(Vector<Rows::WIDTH>*)&corner[column * m + row] = run;
    }
#else
  __shared__ float parts[SLICES * THREADS_N][tile_m];
#pragma unroll
  for (int j = 0; j < thread_n; j++) {
#pragma unroll
    for (int i = 0; i < thread_m; i++) parts[threadIdx.x / THREADS_M][Rows::place(along_m, i)] = sums[j][i];
    __syncthreads();
    for (int e = threadIdx.x; e < THREADS_N * tile_m; e += threads) {
      const int row = e % tile_m, along_n = e / tile_m, column = Columns::place(along_n, j);
      float total = 0.f;
#pragma unroll 8
      for (int slice = 0; slice < SLICES; slice++) total += parts[slice * THREADS_N + along_n][row];
      if (row < rows && column < columns) corner[column * m + row] = total;
    }
    __syncthreads();
  }
#endif
}

// The grid has one dimension, since the other two end at 65,535. The last three arguments are for the C solver.
extern "C" __global__ void __launch_bounds__(threads)
gemm(float* __restrict__ out, const float* __restrict__ a, const float* __restrict__ b, Index m, Index n, Index k,
     Index, int, int) {
  __shared__ __align__(16) float a_tile[TILE_K][OperandA::PITCH];
  __shared__ __align__(16) float b_tile[TILE_K][OperandB::PITCH];

  const unsigned tiles_m = (m + tile_m - 1) / tile_m, tiles_n = (n + tile_n - 1) / tile_n;
  const Index first_row = (Index)(blockIdx.x % tiles_m) * tile_m;
  const Index first_column = (Index)(blockIdx.x / tiles_m % tiles_n) * tile_n;
  const Index matrix = blockIdx.x / tiles_m / tiles_n;
  const int along_m = threadIdx.x % THREADS_M, along_n = threadIdx.x / THREADS_M % THREADS_N;
  const int slice = SLICES == 1 ? 0 : threadIdx.x / (THREADS_M * THREADS_N);

  OperandA from_a(a + matrix * m * k, first_row, m, k);
  OperandB from_b(b + matrix * n * k, first_column, n, k);
  float sums[thread_n][thread_m] = {};

  from_a.fetch(k), from_b.fetch(k);
  for (Index k_left = k - TILE_K; k_left > -TILE_K; k_left -= TILE_K) {
    from_a.store(a_tile), from_b.store(b_tile);
    __syncthreads();
    if (k_left > 0) from_a.fetch(k_left), from_b.fetch(k_left);
#pragma unroll
    for (int step = 0; step < depth; step++) {
      float of_a[thread_m], of_b[thread_n];
      Rows::read(of_a, a_tile[step * SLICES + slice], along_m);
      Columns::read(of_b, b_tile[step * SLICES + slice], along_n);
#pragma unroll
      for (int j = 0; j < thread_n; j++)
#pragma unroll
        for (int i = 0; i < thread_m; i++) sums[j][i] += of_a[i] * of_b[j];
    }
    __syncthreads();
  }
  write_tile(out + (matrix * n + first_column) * m + first_row, m, from_a.span, from_b.span, sums);
}
