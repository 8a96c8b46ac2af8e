// 16-bit floats for the stand-ins cuda_fp16.h and cuda_bf16.h: computed as floats, and rounded to nearest even.
#pragma once

namespace emulator {
struct Raw { unsigned short x; };

template <int FRACTION>
struct Narrow {
  static constexpr int BIAS = (1 << (14 - FRACTION)) - 1, INFINITE = 0x7fff >> FRACTION << FRACTION;
  unsigned short bits;

  Narrow() = default;
  Narrow(Raw raw) : bits(raw.x) {}
  operator Raw() const { return {bits}; }
  Narrow(double value) {
    const double magnitude = __builtin_fabs(value);
    const int exponent = max(int(reinterpret<Bits>(magnitude) >> 52) - 1023, 1 - BIAS);
    // Rounding up to the next power of two carries into the exponent, as it should.
    const double code = __builtin_rint(__builtin_ldexp(magnitude, FRACTION - exponent)) + ((exponent + BIAS - 1) << FRACTION);
    bits = value != value ? 0x7fff : (code < INFINITE ? int(code) : INFINITE) | (signbit(value) ? 0x8000 : 0);
  }
  operator float() const {
    const int code = bits & 0x7fff, exponent = max(code >> FRACTION, 1);
    const float magnitude = code > INFINITE    ? __builtin_nanf("")
                            : code == INFINITE ? __builtin_inff()
                                               : __builtin_ldexpf(code - ((exponent - 1) << FRACTION), exponent - BIAS - FRACTION);
    return bits >> 15 ? -magnitude : magnitude;
  }
  Narrow& operator+=(Narrow other) { return *this = *this + other; }
  Narrow& operator-=(Narrow other) { return *this = *this - other; }
  Narrow& operator*=(Narrow other) { return *this = *this * other; }
  Narrow& operator/=(Narrow other) { return *this = *this / other; }
  friend Narrow operator+(Narrow a, Narrow b) { return double(a) + double(b); }
  friend Narrow operator-(Narrow a, Narrow b) { return double(a) - double(b); }
  friend Narrow operator*(Narrow a, Narrow b) { return double(a) * double(b); }
  friend Narrow operator/(Narrow a, Narrow b) { return double(a) / double(b); }
};

template <class T>
struct __align__(4) Pair { T x, y; };
}  // namespace emulator

#define NARROW_FUNCTIONS(T, T2, name, name2)                                                  \
  inline T __float2##name(float x) { return x; }                                              \
  inline T __float2##name##_rn(float x) { return x; }                                         \
  inline T __double2##name(double x) { return x; }                                            \
  inline float __##name##2float(T x) { return x; }                                            \
  inline unsigned short __##name##_as_ushort(T x) { return x.bits; }                          \
  inline T __ushort_as_##name(unsigned short bits) { return emulator::reinterpret<T>(bits); } \
  inline T2 make_##name2(T x, T y) { return {x, y}; }                                         \
  inline T2 __halves2##name2(T x, T y) { return {x, y}; }                                     \
  inline T2 __floats2##name2##_rn(float x, float y) { return {x, y}; }                        \
  inline T2 __float2##name2##_rn(float x) { return {x, x}; }                                  \
  inline T2 __float22##name2##_rn(float2 v) { return {v.x, v.y}; }                            \
  inline float2 __##name2##2float2(T2 v) { return {v.x, v.y}; }                               \
  inline float __low2float(T2 v) { return v.x; }                                              \
  inline float __high2float(T2 v) { return v.y; }                                             \
  inline bool __hisnan(T x) { return isnan(x); }                                              \
  inline bool __hisinf(T x) { return isinf(x); }                                              \
  inline T __hadd(T a, T b) { return a + b; }                                                 \
  inline T __hsub(T a, T b) { return a - b; }                                                 \
  inline T __hmul(T a, T b) { return a * b; }                                                 \
  inline T __hfma(T a, T b, T c) { return double(a) * double(b) + double(c); }                \
  inline T2 __hadd2(T2 a, T2 b) { return {a.x + b.x, a.y + b.y}; }                            \
  inline T2 __hmul2(T2 a, T2 b) { return {a.x * b.x, a.y * b.y}; }                            \
  inline T2 __hfma2(T2 a, T2 b, T2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
