// Radix select and sort of a row by one block, in one launch. k is at most a tile.
#include "radix.cuh"
#include "sorting.cuh"

extern "C" __global__ void __launch_bounds__(threads, 1) select_and_sort(ARGUMENTS) {
  __shared__ __align__(16) union {
    unsigned counts[BINS];
    Pair tile[TILE];
  } scratch;
  __shared__ Filled filled;
  const Row row(blockIdx.x, values, indices, x, length, k, largest);
  if (threadIdx.x == 0) filled = {0, 0};
  __syncthreads();

  Bucket bucket = Bucket::of_all(row);
  while (!bucket.is_final(TILE)) {
    count_digits(row, threadIdx.x, threads, bucket, scratch.counts);
    bucket = narrowed(bucket, scratch.counts, row.k);
  }
  collect(row, threadIdx.x, threads, bucket, TILE, &filled, scratch.tile);
  sort_tile(scratch.tile, bucket.kept(TILE, row.k));
  for (unsigned i = threadIdx.x; i < row.k; i += threads) row.write(i, scratch.tile[i]);
}
