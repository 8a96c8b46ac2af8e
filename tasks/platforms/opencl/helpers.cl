// The OpenCL back end's own kernels. They need OpenCL C 1.1, and neither halves nor doubles.
#pragma OPENCL FP_CONTRACT OFF

enum { BYTES, WORDS, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };  // as _TYPES in backend.py

// A work-item takes `run` items in a row: one on a GPU, and many on a CPU.
#define FOR_EACH(i) \
  for (ulong first = get_global_id(0) * run; first < count; first += get_global_size(0) * run) \
    for (ulong i = first, end = min(first + run, count); i < end; i++)

// Whether two numbers surely match. Rounding, and denormals that are flushed, can only make the answer no.
#define IS_CLOSE(got, expected, bound) \
  ((fabs(got - expected) <= 0.999999f * (bound)) & ((bound) >= 1e-30f) & (fabs(got - expected) < INFINITY))

#define COMPARE(Bits, Real, widen) { \
    global const Bits *got = (global const Bits*)(one + one_at), *expected = (global const Bits*)(other + other_at); \
    if (shifts) FOR_EACH(i) { \
      const Real x = widen(got, i), y = widen(expected, i), bound = ldexp((Real)atol, (int)shifts[i]) + rtol * fabs(y); \
      found |= (got[i] != expected[i]) & !IS_CLOSE(x, y, bound); \
    } else FOR_EACH(i) { \
      const Real x = widen(got, i), y = widen(expected, i), bound = atol + rtol * fabs(y); \
      found |= (got[i] != expected[i]) & !IS_CLOSE(x, y, bound); \
    } \
  }
#define COMPARE_BITS(Bits) \
  FOR_EACH(i) found |= ((global const Bits*)(one + one_at))[i] != ((global const Bits*)(other + other_at))[i];

#define FROM_FLOAT16(bits, i) vload_half(i, (global const half*)bits)
#define FROM_BFLOAT16(bits, i) as_float((uint)bits[i] << 16)
#define FROM_FLOAT32(bits, i) as_float(bits[i])
#define FROM_FLOAT64(bits, i) as_double(bits[i])
#if HAS_DOUBLES
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// Sets `flags[index]` if bytes differ, or if floats may: the host then decides.
kernel void compare(global const uchar* one, ulong one_at, global const uchar* other, ulong other_at,
                    global const ushort* shifts, ulong count, ulong run, float rtol, float atol, uint type,
                    global uint* flags, uint index) {
  int found = 0;
  if (type == BYTES) { COMPARE_BITS(uchar) }
  else if (type == WORDS) { COMPARE_BITS(uint) }
  else if (type == FLOAT16) COMPARE(ushort, float, FROM_FLOAT16)
  else if (type == BFLOAT16) COMPARE(ushort, float, FROM_BFLOAT16)
  else if (type == FLOAT32) COMPARE(uint, float, FROM_FLOAT32)
#if HAS_DOUBLES
  else COMPARE(ulong, double, FROM_FLOAT64)
#else
  else { COMPARE_BITS(ulong) }
#endif
  if (found) flags[index] = 1;
}

// `axes` holds a length and the two strides for each axis, the fastest first. An element has `size` bytes.
kernel void copy_strided(global uchar* target, ulong target_at, global const uchar* source, ulong source_at,
                         global const long* axes, ulong count, ulong run, uint size) {
  FOR_EACH(i) {
    long to = target_at, from = source_at;
    for (long rest = i, n = 0; rest; rest /= axes[n], n += 3) {
      to += rest % axes[n] * axes[n + 1];
      from += rest % axes[n] * axes[n + 2];
    }
    for (uint byte = 0; byte < size; byte++) target[to + byte] = source[from + byte];
  }
}
