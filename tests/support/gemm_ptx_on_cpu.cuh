// Stands in for gemm's ptx.cuh on the CPU, with the fragment layouts of the PTX manual.
#include <narrow_floats.h>

typedef emulator::Narrow<IS_BFLOAT16 ? 7 : 10> Half;
inline float half_to_float(unsigned short bits) { return emulator::reinterpret<Half>(bits); }
inline unsigned short float_to_half(float value) { return Half(value).bits; }

// A copy spoils its target as it starts, and arrives only when it is waited for: the worst that a GPU may do.
struct Copy {
  void* to;
  const void* from;  // null for zeros
  unsigned bytes, group;
};
struct Copies {
  Copy ring[512];
  unsigned started, arrived, groups;
};
static Copies copies[256];

template <int BYTES>
inline void cp_async(void* to, const void* from, bool inside) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  Copies& own = copies[threadIdx.x];
  if ((size_t)to % BYTES || (size_t)from % BYTES) emulator::fail("cp.async has a misaligned address");
  if (own.started - own.arrived == 512) emulator::fail("copies pile up and are never waited for");
  __builtin_memset(to, 0xff, BYTES);
  own.ring[own.started++ % 512] = {to, inside ? from : nullptr, BYTES, own.groups};
}

inline void cp_async_commit_group() { copies[threadIdx.x].groups++; }

template <int PENDING>
inline void cp_async_wait_group() {
  for (Copies& own = copies[threadIdx.x]; own.arrived < own.started; own.arrived++) {
    const Copy& copy = own.ring[own.arrived % 512];
    if (copy.group + PENDING >= own.groups) return;
    copy.from ? __builtin_memcpy(copy.to, copy.from, copy.bytes) : __builtin_memset(copy.to, 0, copy.bytes);
  }
}

// In both of these, one warp runs at a time, so all can pass their values through the same arrays.
template <bool TRANSPOSE>
inline void ldmatrix(unsigned (&pairs)[4], const void* row) {
  static const unsigned short* rows[4][8];
  const int lane = emulator::lane(), group = lane >> 2, first = lane % 4 * 2;
  if ((size_t)row % 16) emulator::fail("ldmatrix has a misaligned row");
  rows[lane / 8][lane % 8] = (const unsigned short*)row;
  __syncwarp();
  for (int q = 0; q < 4; q++) {
    unsigned banks = 0;
    for (int r = 0; r < 8; r++) banks |= 1 << (size_t)rows[q][r] / 16 % 8;
    if (banks != 0xff) emulator::fail("ldmatrix has a bank conflict");
    const auto element = [&](int column) -> unsigned { return TRANSPOSE ? rows[q][column][group] : rows[q][group][column]; };
    pairs[q] = element(first) | element(first + 1) << 16;
  }
  __syncwarp();
}

inline void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static float left[16][16], right[16][8];
  const int group = emulator::lane() >> 2, first = emulator::lane() % 4 * 2;
  for (int i = 0; i < 8; i++) {
    const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8, column = first + (i & 1) + (i < 4 ? 0 : 8);
    left[row][column] = half_to_float(a[i / 2] >> i % 2 * 16);
  }
  for (int i = 0; i < 4; i++) right[first + (i & 1) + (i < 2 ? 0 : 8)][group] = half_to_float((i < 2 ? b0 : b1) >> i % 2 * 16);
  __syncwarp();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++) c[i] += left[i < 2 ? group : group + 8][k] * right[k][first + (i & 1)];
  __syncwarp();
}
