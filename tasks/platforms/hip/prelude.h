// What CUDA has and HIP lacks. It comes before every source.
//
// With a 32-bit mask, a warp operation keeps CUDA's meaning: each half of a 64-lane wave is a warp of its own.
// With a 64-bit mask, HIP's own function is called, which spans the wave.
#define WARPTUNE_WARP_OPERATIONS(Mask)                                                                      \
  template <class T>                                                                                        \
  __device__ inline T __shfl_sync(Mask, T value, int source, int width = 32) {                              \
    return __shfl(value, source, width);                                                                    \
  }                                                                                                         \
  template <class T>                                                                                        \
  __device__ inline T __shfl_up_sync(Mask, T value, unsigned delta, int width = 32) {                       \
    return __shfl_up(value, delta, width);                                                                  \
  }                                                                                                         \
  template <class T>                                                                                        \
  __device__ inline T __shfl_down_sync(Mask, T value, unsigned delta, int width = 32) {                     \
    return __shfl_down(value, delta, width);                                                                \
  }                                                                                                         \
  template <class T>                                                                                        \
  __device__ inline T __shfl_xor_sync(Mask, T value, int flip, int width = 32) {                            \
    return __shfl_xor(value, flip & 31, width);                                                             \
  }                                                                                                         \
  __device__ inline unsigned __ballot_sync(Mask mask, int vote) {                                           \
    return unsigned(__ballot(vote) >> (__lane_id() & 32)) & mask;                                           \
  }                                                                                                         \
  __device__ inline int __any_sync(Mask mask, int vote) { return __ballot_sync(mask, vote) != 0; }          \
  __device__ inline int __all_sync(Mask mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
WARPTUNE_WARP_OPERATIONS(unsigned)
WARPTUNE_WARP_OPERATIONS(int)
#undef WARPTUNE_WARP_OPERATIONS

#ifdef __HIP__
// A wave's lanes run in step, so only their memory accesses need an order.
#define __syncwarp(...)                                                                       \
  (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront"), __builtin_amdgcn_wave_barrier(),    \
   __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront"))

#define __trap() __builtin_trap()
#if !defined(assert) && defined(NDEBUG)
#define assert(condition) void()
#elif !defined(assert)
#define assert(condition) ((condition) ? void() : __builtin_trap())
#endif

// Hints for NVIDIA's caches, which change no result.
template <class T> __device__ inline T __ldcs(const T* address) { return *address; }
template <class T, class Value> __device__ inline void __stcs(T* address, Value value) { *address = value; }
#endif
