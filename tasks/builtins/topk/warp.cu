// One warp a row, for k up to 32, in one pass and with no shared memory: lane i holds the i-th best pair so far.
//
// A lane reads `items` values at a time and offers its best first, so that the bar rises early and few others pass it.
#include "keys.cuh"

constexpr int FEW_OFFERS = 6;  // inserting more, one by one, takes more shuffles than merging them all

// A step of a bitonic network: of two lanes, the first keeps the lesser pair if `ascending`.
__device__ inline Pair exchange(Pair mine, int lane, int distance, bool ascending) {
  const Pair other = __shfl_xor_sync(ALL_LANES, mine, distance);
  return (other < mine) == (((lane & distance) == 0) == ascending) ? other : mine;
}

__device__ inline Pair merge_offers(Pair best, Pair offer, int lane) {
#pragma unroll
  for (int size = 2; size <= 32; size *= 2)
#pragma unroll
    for (int distance = size / 2; distance; distance /= 2) offer = exchange(offer, lane, distance, lane & size);
  best = lesser(best, offer);  // one ascends and the other descends, so these are the best 32
#pragma unroll
  for (int distance = 16; distance; distance /= 2) best = exchange(best, lane, distance, true);
  return best;
}

__device__ inline Pair insert_offers(Pair best, Pair offer, int lane, unsigned offering) {
  for (; offering; offering &= offering - 1) {
    const Pair next = __shfl_sync(ALL_LANES, offer, __ffs(offering) - 1), ahead = __shfl_up_sync(ALL_LANES, best, 1);
    if (next < best) best = lane == 0 || ahead < next ? next : ahead;
  }
  return best;
}

// Removes the lane's best key, and pairs it with its place. The keys lie 32 apart from `first` on.
__device__ inline Pair take_best(Key (&keys)[items], unsigned first) {
  Key key = keys[0];
  int taken = 0;
#pragma unroll
  for (int i = 1; i < items; i++)
    if (keys[i] < key) key = keys[i], taken = i;
#pragma unroll
  for (int i = 0; i < items; i++) keys[i] = i == taken ? NO_KEY : keys[i];
  return pair_of(key, first + 32 * taken);
}

extern "C" __global__ void __launch_bounds__(32 * warps) select_in_warp(ARGUMENTS) {
  const Index number = (Index)blockIdx.x * warps + threadIdx.x / 32;
  if (number >= rows) return;
  const Row row(number, values, indices, x, length, k, largest);
  const int lane = threadIdx.x % 32;
  Pair best = NO_PAIR;
  Key bar = NO_KEY;  // the k-th best so far

  for (unsigned start = 0; start < row.length; start += 32 * items) {
    Key keys[items];
#pragma unroll
    for (int i = 0; i < items; i++) {
      const unsigned place = start + 32 * i + lane;
      const Key key = row.key_of(row.x[lesser(place, row.length - 1)]);  // no branch, so the loads overlap
      keys[i] = place < row.length ? key : NO_KEY;
    }
    while (true) {
      const Pair offer = take_best(keys, start + lane);
      const unsigned offering = __ballot_sync(ALL_LANES, (Key)(offer >> 32) < bar);
      if (!offering) break;
      if (__popc(offering) > FEW_OFFERS) best = merge_offers(best, offer, lane);
      else best = insert_offers(best, offer, lane, offering);
      bar = __shfl_sync(ALL_LANES, (Key)(best >> 32), row.k - 1);
    }
  }
  if (lane < k) row.write(lane, best);
}
