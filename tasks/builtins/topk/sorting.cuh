// Merge sort of pairs: a tile within one block, and then runs of tiles across blocks.
//
// Each of a block's `threads` threads makes `items` neighbouring pairs of a merge. An odd number spreads them over the
// banks of shared memory.
#pragma once
#include "keys.cuh"

constexpr unsigned TILE = threads * items;

__device__ inline unsigned tiles_in(unsigned count) { return (count + TILE - 1) / TILE; }

// Of the first `count` pairs in the merge of the sorted runs [0, middle) and [middle, end), how many the first gives.
__device__ inline unsigned split(const Pair* pairs, unsigned middle, unsigned end, unsigned count) {
  unsigned low = count - lesser(count, end - middle), high = lesser(count, middle);
  while (low < high) {
    const unsigned guess = (low + high) / 2;
    if (pairs[guess] <= pairs[middle + count - 1 - guess]) low = guess + 1;
    else high = guess;
  }
  return low;
}

// The pairs of that merge from the position `first` on.
__device__ inline void merge(const Pair* pairs, unsigned middle, unsigned end, unsigned first, Pair (&mine)[items]) {
  unsigned left = split(pairs, middle, end, first), right = middle + first - left;
  Pair of_left = left < middle ? pairs[left] : NO_PAIR, of_right = right < end ? pairs[right] : NO_PAIR;
#pragma unroll
  for (int i = 0; i < items; i++) {
    const bool is_left = of_left <= of_right;
    mine[i] = is_left ? of_left : of_right;
    const unsigned next = is_left ? ++left : ++right;
    const Pair follower = next < (is_left ? middle : end) ? pairs[next] : NO_PAIR;
    of_left = is_left ? follower : of_left, of_right = is_left ? of_right : follower;
  }
}

__device__ inline void sort_registers(Pair (&mine)[items]) {
#pragma unroll
  for (int round = 0; round < items; round++)
#pragma unroll
    for (int i = round % 2; i + 1 < items; i += 2) {
      const Pair a = mine[i], b = mine[i + 1];
      mine[i] = b < a ? b : a, mine[i + 1] = b < a ? a : b;
    }
}

__device__ inline void put(Pair* tile, const Pair (&mine)[items]) {
#pragma unroll
  for (int i = 0; i < items; i++) tile[threadIdx.x * items + i] = mine[i];
  __syncthreads();
}

// Sorts the first `count` pairs of a tile in shared memory, and fills the rest with NO_PAIR. Barriers included.
__device__ inline void sort_tile(Pair* tile, unsigned count) {
  const unsigned first = threadIdx.x * items;
  Pair mine[items];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < items; i++) mine[i] = first + i < count ? tile[first + i] : NO_PAIR;
  if (first < count) sort_registers(mine);
  put(tile, mine);
  for (unsigned peers = 1; peers * items < count; peers *= 2) {
    const unsigned run = peers * items, start = (threadIdx.x & ~(2 * peers - 1)) * items;
    if (first < count) merge(tile + start, run, 2 * run, first - start, mine);
    __syncthreads();
    put(tile, mine);
  }
}

// Two buffers of whole tiles for each row, between which the runs move as they are merged.
struct Runs {
  Pair* pairs;
  unsigned tiles;

  __device__ Pair* after(int merges, Index row) const { return pairs + (2 * row + merges % 2) * tiles * TILE; }

  // Stores a sorted tile: in the outputs, if no merge is left.
  __device__ void store(const Pair* tile, unsigned number, int merges, Index row, const Row& out) const {
    const unsigned first = number * TILE;
    if (1u << merges >= tiles) {
      for (unsigned i = threadIdx.x; i < TILE && first + i < out.k; i += threads) out.write(first + i, tile[i]);
    } else {
      for (unsigned i = threadIdx.x; i < TILE; i += threads) after(merges, row)[first + i] = tile[i];
    }
  }
};

// Merges every two neighbouring runs; a block makes one tile. All launches get the same arguments, so the grid's shape
// says which merge this is: x counts the merged runs of all rows, and y times z the tiles of one.
__device__ inline void merge_runs(Runs runs, ARGUMENTS) {
  __shared__ Pair tile[TILE];
  __shared__ unsigned splits[2];
  const unsigned width = gridDim.y * gridDim.z, merges = __popc(width - 1), per_row = (runs.tiles + width - 1) / width;
  const unsigned row = blockIdx.x / per_row, start = blockIdx.x % per_row * width;
  const unsigned number = blockIdx.z * gridDim.y + blockIdx.y;
  if (start + number >= runs.tiles) return;

  const Pair* from = runs.after(merges - 1, row) + start * TILE;
  const unsigned end = lesser(width, runs.tiles - start) * TILE, middle = lesser(width / 2 * TILE, end);
  if (threadIdx.x < 2) splits[threadIdx.x] = split(from, middle, end, (number + threadIdx.x) * TILE);
  __syncthreads();
  const unsigned left = splits[0], right = middle + number * TILE - left, from_left = splits[1] - left;
#pragma unroll
  for (int n = 0; n < items; n++) {
    const unsigned i = n * threads + threadIdx.x;
    tile[i] = from[i < from_left ? left + i : right + i - from_left];
  }
  __syncthreads();
  Pair mine[items];
  merge(tile, from_left, TILE, threadIdx.x * items, mine);
  __syncthreads();
  put(tile, mine);
  runs.store(tile, start + number, merges, row, Row(row, values, indices, x, length, k, largest));
}
