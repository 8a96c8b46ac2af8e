// Radix select by several blocks a row, and then a sort of what it keeps. Any k.
//
// Blocks never wait for one another. Those of a pass add their histograms up in the workspace, and every block of the
// next launch narrows the bucket for itself. A pass that is not needed returns without reading the row.
// In the selecting kernels, the grid's x is the row and its y the row's blocks.
#define digit_bits 11
#include "radix.cuh"
#include "sorting.cuh"

constexpr int PASSES = 3;

// The workspace holds one for each row, and then the runs.
struct __align__(16) Progress {
  unsigned counts[PASSES][BINS];
  Bucket buckets[PASSES];  // after each pass
  Filled filled;
};
static_assert(sizeof(Progress) == PROGRESS_BYTES, "the spec sizes the workspace");

__device__ inline Runs runs_in(unsigned char* workspace, Index rows, Index k) {
  return {(Pair*)(workspace + rows * sizeof(Progress)), tiles_in(k)};
}

// The bucket after the first `passes` passes, which the row's first block notes for the next launch.
__device__ inline Bucket bucket_after(int passes, Progress& progress, const Row& row, unsigned room) {
  Bucket bucket = passes < 2 ? Bucket::of_all(row) : progress.buckets[passes - 2];
  if (passes == 0) return bucket;
  if (!bucket.is_final(room)) bucket = narrowed(bucket, progress.counts[passes - 1], row.k);
  if (blockIdx.y == 0 && threadIdx.x == 0) progress.buckets[passes - 1] = bucket;
  return bucket;
}

extern "C" __global__ void __launch_bounds__(threads) clear_counts(ARGUMENTS, unsigned char* workspace) {
  Progress& progress = ((Progress*)workspace)[blockIdx.x];
  for (int pass = 0; pass < PASSES; pass++)
    for (unsigned bin = threadIdx.x; bin < BINS; bin += threads) progress.counts[pass][bin] = 0;
  if (threadIdx.x == 0) progress.filled = {0, 0};
}

__device__ inline void count_pass(int pass, ARGUMENTS, unsigned char* workspace) {
  __shared__ unsigned counts[BINS];
  Progress& progress = ((Progress*)workspace)[blockIdx.x];
  const Row row(blockIdx.x, values, indices, x, length, k, largest);
  const unsigned room = tiles_in(k) * TILE;
  const Bucket bucket = bucket_after(pass, progress, row, room);
  if (bucket.is_final(room)) return;
  count_digits(row, blockIdx.y * threads + threadIdx.x, gridDim.y * threads, bucket, counts);
  for (unsigned bin = threadIdx.x; bin < BINS; bin += threads)
    if (counts[bin]) atomicAdd(&progress.counts[pass][bin], counts[bin]);
}

extern "C" __global__ void __launch_bounds__(threads) count_high(ARGUMENTS, unsigned char* workspace) {
  count_pass(0, values, indices, x, rows, length, k, largest, workspace);
}

extern "C" __global__ void __launch_bounds__(threads) count_middle(ARGUMENTS, unsigned char* workspace) {
  count_pass(1, values, indices, x, rows, length, k, largest, workspace);
}

extern "C" __global__ void __launch_bounds__(threads) count_low(ARGUMENTS, unsigned char* workspace) {
  count_pass(2, values, indices, x, rows, length, k, largest, workspace);
}

extern "C" __global__ void __launch_bounds__(threads) collect_best(ARGUMENTS, unsigned char* workspace) {
  Progress& progress = ((Progress*)workspace)[blockIdx.x];
  const Row row(blockIdx.x, values, indices, x, length, k, largest);
  const Runs runs = runs_in(workspace, rows, k);
  const Bucket bucket = bucket_after(PASSES, progress, row, runs.tiles * TILE);
  collect(row, blockIdx.y * threads + threadIdx.x, gridDim.y * threads, bucket, runs.tiles * TILE, &progress.filled,
          runs.after(0, blockIdx.x));
}

extern "C" __global__ void __launch_bounds__(threads) sort_tiles(ARGUMENTS, unsigned char* workspace) {
  __shared__ Pair tile[TILE];
  const Runs runs = runs_in(workspace, rows, k);
  const unsigned row = blockIdx.x / runs.tiles, number = blockIdx.x % runs.tiles, first = number * TILE;
  const unsigned kept = ((Progress*)workspace)[row].buckets[PASSES - 1].kept(runs.tiles * TILE, k);
  const unsigned count = lesser(TILE, kept - first);
  for (unsigned i = threadIdx.x; i < count; i += threads) tile[i] = runs.after(0, row)[first + i];
  sort_tile(tile, count);
  runs.store(tile, number, 0, row, Row(row, values, indices, x, length, k, largest));
}

extern "C" __global__ void __launch_bounds__(threads) merge_tiles(ARGUMENTS, unsigned char* workspace) {
  merge_runs(runs_in(workspace, rows, k), values, indices, x, rows, length, k, largest);
}
