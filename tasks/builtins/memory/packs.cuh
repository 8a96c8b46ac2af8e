// A pack is 16 bytes, the most that a thread moves in one instruction. Arrays must be aligned to that.
// A tile is what a block moves at once: `packs` packs for each of its threads.
typedef ELEMENT Element;
constexpr int PER_PACK = 16 / sizeof(Element), TILE = threads * packs;

struct __align__(16) Pack {
  Element at[PER_PACK];
};

// The last n % PER_PACK elements fill no pack. This is the thread's own one of them, if it is below n.
__device__ inline long long leftover(long long n) {
  return blockIdx.x == 0 ? n - n % PER_PACK + threadIdx.x : n;
}
