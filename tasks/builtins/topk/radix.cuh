// The steps of radix select. Each pass counts the next `digit_bits` bits of the keys that may still be the k-th.
//
// It stops as soon as those keys and the better ones fit the sort that follows, mostly after one pass or two.
#pragma once
#include "keys.cuh"

constexpr unsigned BINS = 1 << digit_bits;

// The keys that equal `low` but for their last `open_bits` bits. The k-th is among them.
struct Bucket {
  Key low;
  unsigned open_bits;
  unsigned better, inside;  // how many of the row's keys

  __device__ static Bucket of_all(const Row& row) { return {0, 32, 0, row.length}; }
  __device__ Key span() const { return (Key)((1ull << open_bits) - 1); }
  __device__ unsigned digit_shift() const { return open_bits - lesser<unsigned>(open_bits, digit_bits); }
  __device__ bool is_final(unsigned room) const { return better + inside <= room || open_bits == 0; }

  // If a final bucket does not fit, its keys are all equal, and any of them will do.
  __device__ unsigned kept(unsigned room, unsigned k) const { return better + inside <= room ? better + inside : k; }
};

struct Filled {
  unsigned sure, tied;
};

// Calls visit(key, place) for the share of a row that falls to one of `peers` threads, with four wide loads in flight.
template <class Visit>
__device__ inline void for_each_key(const Row& row, unsigned thread, unsigned peers, Visit visit) {
  const unsigned head = lesser((unsigned)(0 - (unsigned long long)row.x) % 16 / 4, row.length);
  const unsigned vectors = (row.length - head) / 4;
  const float4* aligned = (const float4*)(row.x + head);
  const auto visit_vector = [&](float4 four, unsigned number) {
    const unsigned place = head + 4 * number;
    visit(row.key_of(four.x), place), visit(row.key_of(four.y), place + 1);
    visit(row.key_of(four.z), place + 2), visit(row.key_of(four.w), place + 3);
  };
  unsigned next = thread;
#pragma unroll 1
  for (; next + 3 * peers < vectors; next += 4 * peers) {  // a test of bounds inside would make each load wait its turn
    float4 loaded[4];
#pragma unroll
    for (int i = 0; i < 4; i++) loaded[i] = aligned[next + i * peers];
#pragma unroll
    for (int i = 0; i < 4; i++) visit_vector(loaded[i], next + i * peers);
  }
#pragma unroll 1
  for (; next < vectors; next += peers) visit_vector(aligned[next], next);
  const unsigned stray = thread < head ? thread : 4 * vectors + thread;
  if (stray < row.length) visit(row.key_of(row.x[stray]), stray);
}

// Sets `counts`, in shared memory, to the histogram of the bucket's next digit over this block's share of the row.
__device__ inline void count_digits(const Row& row, unsigned thread, unsigned peers, Bucket bucket, unsigned* counts) {
  for (unsigned bin = threadIdx.x; bin < BINS; bin += threads) counts[bin] = 0;
  __syncthreads();
  const Key span = bucket.span();
  const unsigned shift = bucket.digit_shift();
  for_each_key(row, thread, peers, [&](Key key, unsigned) {
    if (key - bucket.low <= span) atomicAdd(&counts[(key - bucket.low) >> shift], 1u);
  });
  __syncthreads();
}

// The sum of `mine` over the block's earlier threads. A barrier must lie between two calls.
__device__ inline unsigned sum_before(unsigned mine) {
  __shared__ unsigned of_warps[threads / 32];
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  unsigned sum = mine;
#pragma unroll
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const unsigned earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  if (lane == 31) of_warps[warp] = sum;
  __syncthreads();
  unsigned of_earlier_warps = lane < warp ? of_warps[lane] : 0;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    of_earlier_warps += __shfl_xor_sync(ALL_LANES, of_earlier_warps, distance);
  return of_earlier_warps + sum - mine;
}

// The part of `bucket` that holds the k-th key, from the whole row's histogram. The whole block must call it.
__device__ inline Bucket narrowed(Bucket bucket, const unsigned* counts, unsigned k) {
  constexpr unsigned SHARE = (BINS + threads - 1) / threads;
  __shared__ Bucket found;
  const unsigned first = threadIdx.x * SHARE, shift = bucket.digit_shift();
  unsigned mine[SHARE], total = 0;
#pragma unroll
  for (unsigned i = 0; i < SHARE; i++) total += mine[i] = first < BINS ? counts[first + i] : 0;
  unsigned better = bucket.better + sum_before(total);
#pragma unroll
  for (unsigned i = 0; i < SHARE; better += mine[i++])
    if (better < k && k <= better + mine[i]) found = {bucket.low + ((first + i) << shift), shift, better, mine[i]};
  __syncthreads();
  return found;
}

// Writes the `bucket.kept` best pairs in any order. `filled` starts at zero, and all peers share it.
__device__ inline void collect(const Row& row, unsigned thread, unsigned peers, Bucket bucket, unsigned room,
                               Filled* filled, Pair* pairs) {
  const unsigned kept = bucket.kept(room, row.k);
  Key worst = bucket.low + bucket.span();
  const Key worst_sure = kept == bucket.better + bucket.inside ? worst : bucket.low - 1;
  for_each_key(row, thread, peers, [&](Key key, unsigned place) {
    if (key > worst) return;
    const unsigned position =
        key <= worst_sure ? atomicAdd(&filled->sure, 1u) : bucket.better + atomicAdd(&filled->tied, 1u);
    if (position < kept) pairs[position] = pair_of(key, place);
    else worst = worst_sure;  // or a row of ties would queue at the counter
  });
}
