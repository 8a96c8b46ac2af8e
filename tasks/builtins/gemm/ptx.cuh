// The instructions that plain C++ has no words for. The PTX manual describes them under the same names.
#if IS_BFLOAT16
#define PTX_TYPE "bf16"
#else
#define PTX_TYPE "f16"
#endif

// By hand, because cuda_fp16.h and cuda_bf16.h would add to every compile.
__device__ inline float half_to_float(unsigned short bits) {
  float value;
#if IS_BFLOAT16
  value = __uint_as_float((unsigned)bits << 16);
#else
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
#endif
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn." PTX_TYPE ".f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Starts a copy of 4, 8 or 16 aligned bytes from global to shared memory. It writes zeros unless `inside`.
template <int BYTES>
__device__ inline void cp_async(void* to, const void* from, bool inside) {
  const unsigned address = shared_address(to), count = inside ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(count) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(BYTES), "r"(count)
                 : "memory");
}

__device__ inline void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until all but the newest PENDING of this thread's groups have arrived.
template <int PENDING>
__device__ inline void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp loads four 8 x 8 matrices, of which lane 8q + r names row r of matrix q. Lane 4g + t receives the elements
// (g, 2t) and (g, 2t + 1) of each, or of each one's transpose.
template <bool TRANSPOSE>
__device__ inline void ldmatrix(unsigned (&pairs)[4], const void* row) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// A warp adds left[16, 16] * right[8, 16]^T to sums[16, 8]. Each is made of 8 x 8 matrices, column by column, that
// are spread over the lanes as ldmatrix leaves them.
__device__ inline void mma(float (&sums)[4], const unsigned (&left)[4], unsigned right_low, unsigned right_high) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}
