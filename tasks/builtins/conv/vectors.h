// Vectors of the widest kind that the CPU has, and float16 by integer arithmetic, since not every compiler has a type
// for it. Tensors are read and written as bits.
#pragma once
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

#if IS_HALF

typedef uint16_t Element;

static inline Words choose(Words mask, Words chosen, Words other) { return (mask & chosen) | (~mask & other); }

static inline Floats widen(Words half) {
  const Words size = half & 0x7fff, normal = (size << 13) + (112 << 23);  // 112: the exponents' biases differ by it
  const Words subnormal = (Words)((Floats)(normal + (1 << 23)) - 0x1p-14f);
  const Words finite = choose((Words)(size < 0x400), subnormal, normal);
  return (Floats)(choose((Words)(size < 0x7c00), finite, normal + (112 << 23)) | (half & 0x8000) << 16);
}

// Rounds to the nearest, and ties to even.
static inline Words narrow(Floats sums) {
  const Words size = (Words)sums & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;  // the sum's last place is 2^-24
  const Words infinite_or_nan = 0x7c00 | ((Words)(size > 0x7f800000) & 0x200);
  const Words finite = choose((Words)(size < 113 << 23), subnormal, normal);
  return choose((Words)(size < 143 << 23), finite, infinite_or_nan) | ((Words)sums >> 16 & 0x8000);
}

#else

typedef uint32_t Element;

static inline Floats widen(Words bits) { return (Floats)bits; }
static inline Words narrow(Floats sums) { return (Words)sums; }

#endif

typedef Element Elements __attribute__((vector_size(sizeof(Element) * LANES), aligned(sizeof(Element)), may_alias));
