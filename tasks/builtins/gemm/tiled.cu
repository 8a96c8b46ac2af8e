// The general float32 product. A block owns tile_m x tile_n outputs, and a thread thread_m x thread_n of them.
#include "common.cuh"

#define THREADS_M (tile_m / thread_m)
#define THREADS_N (tile_n / thread_n)
#define THREADS (THREADS_M * THREADS_N)
// Left alone, the compiler takes a few registers more than would let another block share the SM.
#define REGISTERS (thread_m * thread_n <= 64 ? 128 : 256)

// Carries SPAN x tile_k elements of an operand to shared memory, where SPAN runs along m or n. They wait in registers,
// so that the next tile is on its way while this one is multiplied.
template <int SPAN, bool K_IS_CONTIGUOUS, int WIDTH>
struct Operand {
  static constexpr int VECTORS = SPAN * tile_k / WIDTH, EACH = (VECTORS + THREADS - 1) / THREADS;
  // Neighbours in memory. Along k that is one 32-byte sector, which with the padding spreads stores over all banks.
  static constexpr int RUN = (K_IS_CONTIGUOUS ? 8 : SPAN) / WIDTH;
  static constexpr int PITCH = SPAN + (K_IS_CONTIGUOUS ? 4 : 0);

  const float* next[EACH];
  Index along_k;
  Vector<float, WIDTH> held[EACH];

  __device__ static unsigned vector(int e) { return threadIdx.x + e * THREADS; }
  __device__ static bool exists(int e) { return VECTORS % THREADS == 0 || vector(e) < VECTORS; }
  __device__ static int span_of(int e) { return K_IS_CONTIGUOUS ? vector(e) / RUN % SPAN : vector(e) % RUN * WIDTH; }
  __device__ static int k_of(int e) {
    return K_IS_CONTIGUOUS ? vector(e) / (RUN * SPAN) * 8 + vector(e) % RUN * WIDTH : vector(e) / RUN;
  }

  // Past the matrix's edge it reads the last lines again, which only feed sums that are never written.
  __device__ Operand(const float* matrix, int size, int k, int first, int step) : along_k(K_IS_CONTIGUOUS ? 1 : size) {
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      const Index line = min(first + span_of(e), size - (K_IS_CONTIGUOUS ? 1 : WIDTH));
      next[e] = matrix + line * (K_IS_CONTIGUOUS ? k : 1) + (step + k_of(e)) * along_k;
    }
  }

  // The tile that lies `ahead` steps on, of which only `steps` may be read.
  __device__ void fetch_last(int ahead, int steps) {
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      held[e] = {};
      if (exists(e) && k_of(e) < steps) held[e] = *(const Vector<float, WIDTH>*)(next[e] + ahead * along_k);
    }
  }

  __device__ void fetch_next() {
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      if (exists(e)) held[e] = *(const Vector<float, WIDTH>*)next[e];
      next[e] += tile_k * along_k;
    }
  }

  __device__ void store(float (*tile)[PITCH]) const {
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      if (!exists(e)) continue;
      if (K_IS_CONTIGUOUS) {
#pragma unroll
        for (int w = 0; w < WIDTH; w++) tile[k_of(e) + w][span_of(e)] = held[e].at[w];
      } else {
        *(Vector<float, WIDTH>*)&tile[k_of(e)][span_of(e)] = held[e];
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
      const Vector<float, WIDTH> run = *(const Vector<float, WIDTH>*)&line[place(thread, i)];
#pragma unroll
      for (int w = 0; w < WIDTH; w++) values[i + w] = run.at[w];
    }
  }
};

typedef Operand<tile_m, A_TRANSPOSED, A_WIDTH> OperandA;
typedef Operand<tile_n, !B_TRANSPOSED, B_WIDTH> OperandB;
typedef Share<thread_m, THREADS_M> Rows;
typedef Share<thread_n, THREADS_N> Columns;

extern "C" __global__ void __launch_bounds__(THREADS, 65536 / REGISTERS / THREADS)
tiled(float* __restrict__ out, const float* __restrict__ a, const float* __restrict__ b, Index m, Index n, Index k,
      Index batch, int, int, void* workspace) {
  __shared__ __align__(16) float a_tiles[2][tile_k][OperandA::PITCH];
  __shared__ __align__(16) float b_tiles[2][tile_k][OperandB::PITCH];

  const Tile<tile_m, tile_n, tile_k> tile(m, n, k);
  // Each four lanes form a 2 x 2 square, which lets shared memory serve 16-byte reads half a warp at a time.
  const int along_m = threadIdx.x / 2 % THREADS_M, along_n = threadIdx.x / (2 * THREADS_M) * 2 + threadIdx.x % 2;
  OperandA from_a(a + tile.matrix * m * k, m, k, tile.row, tile.step);
  OperandB from_b(b + tile.matrix * n * k, n, k, tile.column, tile.step);
  float sums[thread_n][thread_m] = {}, of_a[2][thread_m], of_b[2][thread_n];

  // The last tile along k goes first, so that the loop meets only whole ones.
  const int others = (tile.steps - 1) / tile_k, ahead = others * tile_k;
  from_a.fetch_last(ahead, tile.steps - ahead), from_b.fetch_last(ahead, tile.steps - ahead);
  from_a.store(a_tiles[0]), from_b.store(b_tiles[0]);
  __syncthreads();
  if (others) from_a.fetch_next(), from_b.fetch_next();
  Rows::read(of_a[0], a_tiles[0][0], along_m), Columns::read(of_b[0], b_tiles[0][0], along_n);

  // Each step reads what the next one multiplies, so the last one hides the barrier and the turn to the other buffer.
#pragma unroll 1
  for (int left = others, buffer = 0; left >= 0; left--) {
#pragma unroll
    for (int step = 0; step < tile_k; step++) {
      if (step == tile_k - 1) {
        buffer ^= 1;
        from_a.store(a_tiles[buffer]), from_b.store(b_tiles[buffer]);
        __syncthreads();
        // Here and not at the loop's top, from where the compiler would move the loads down to their stores.
        if (left > 1) from_a.fetch_next(), from_b.fetch_next();
      }
      Rows::read(of_a[(step + 1) % 2], a_tiles[buffer][(step + 1) % tile_k], along_m);
      Columns::read(of_b[(step + 1) % 2], b_tiles[buffer][(step + 1) % tile_k], along_n);
#pragma unroll
      for (int j = 0; j < thread_n; j++)
#pragma unroll
        for (int i = 0; i < thread_m; i++) sums[j][i] += of_a[step % 2][i] * of_b[step % 2][j];
    }
  }

  Result* corner = results(out, workspace, batch * m * n) + (tile.matrix * n + tile.column) * m + tile.row;
#pragma unroll
  for (int j = 0; j < thread_n; j++)
#pragma unroll
    for (int i = 0; i < thread_m; i += Rows::WIDTH) {
      const int row = Rows::place(along_m, i), column = Columns::place(along_n, j);
      if (column < tile.columns) write_run<Rows::WIDTH>(corner + column * m + row, &sums[j][i], m, tile.rows - row);
    }
}
