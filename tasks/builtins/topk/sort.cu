// Sorts whole rows, and writes the first k of each.
#include "sorting.cuh"

extern "C" __global__ void __launch_bounds__(threads) sort_tiles(ARGUMENTS, unsigned char* workspace) {
  __shared__ Pair tile[TILE];
  const Runs runs = {(Pair*)workspace, tiles_in(length)};
  const unsigned number = blockIdx.x % runs.tiles, first = number * TILE;
  const Row row(blockIdx.x / runs.tiles, values, indices, x, length, k, largest);
#pragma unroll
  for (int n = 0; n < items; n++) {
    const unsigned i = n * threads + threadIdx.x, place = lesser(first + i, row.length - 1);
    tile[i] = pair_of(row.key_of(row.x[place]), place);
  }
  sort_tile(tile, lesser(TILE, row.length - first));
  runs.store(tile, number, 0, blockIdx.x / runs.tiles, row);
}

extern "C" __global__ void __launch_bounds__(threads) merge_tiles(ARGUMENTS, unsigned char* workspace) {
  merge_runs({(Pair*)workspace, tiles_in(length)}, values, indices, x, rows, length, k, largest);
}
