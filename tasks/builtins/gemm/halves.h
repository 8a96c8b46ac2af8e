// float16 or bfloat16 to float32 and back. On their bits, since many compilers have neither type, or a slow one.
typedef unsigned short Half;
typedef union {
  unsigned bits;
  float value;
} Word;

// Drops the low bits, rounding to the nearest and ties to even.
static inline unsigned rounded(unsigned bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline void widen(float* to, const Half* from, long long count) {
  for (long long i = 0; i < count; i++) {
#if IS_BFLOAT16
    to[i] = (Word){(unsigned)from[i] << 16}.value;
#else
    const unsigned magnitude = from[i] & 0x7fff, not_finite = magnitude >= 0x7c00 ? 0x7f800000 : 0;
    to[i] = (Word){(from[i] & 0x8000u) << 16 | not_finite | magnitude << 13}.value * 0x1p112f;  // the biases differ
#endif
  }
}

static inline void narrow(Half* to, const float* from, long long count) {
  for (long long i = 0; i < count; i++) {
    const unsigned bits = (Word){.value = from[i]}.bits, magnitude = bits & 0x7fffffff;
#if IS_BFLOAT16
    const unsigned number = rounded(magnitude, 16);
#else
    // Beside 0.5, a float's last bit is worth float16's smallest number.
    const unsigned subnormal = (Word){.value = (Word){magnitude}.value + 0.5f}.bits & 0x7ff;
    const unsigned normal = rounded(magnitude - (112u << 23), 13);
    const unsigned number = magnitude < 113u << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
#endif
    to[i] = (bits >> 16 & 0x8000) | (magnitude > 0x7f800000 ? 0x7fff : number);
  }
}
