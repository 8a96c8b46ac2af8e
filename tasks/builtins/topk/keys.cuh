// What all of topk's kernels share: their parameters, and whole numbers that sort as the output must.
#pragma once

typedef long long Index;
typedef unsigned Key;             // the lower, the better
typedef unsigned long long Pair;  // a key, and below it a place in the row

constexpr Key NO_KEY = ~0u;  // worse than any value's
constexpr Pair NO_PAIR = ~0ull;
constexpr unsigned ALL_LANES = ~0u;

// Sizes are not compiled in, so one binary serves every geometry.
#define ARGUMENTS \
  float* values, Index* indices, const float* __restrict__ x, Index rows, Index length, Index k, int largest

template <class T>
__device__ inline T lesser(T a, T b) {
  return b < a ? b : a;
}

__device__ inline Pair pair_of(Key key, unsigned place) { return (Pair)key << 32 | place; }

// One row of the input, and its part of the outputs.
struct Row {
  float* values;
  Index* indices;
  const float* x;
  unsigned length, k, direction;

  __device__ Row(Index row, float* values, Index* indices, const float* x, Index length, Index k, int largest)
      : values(values + row * k), indices(indices + row * k), x(x + row * length), length(length), k(k),
        direction(largest ? ~0u : 1u) {}

  // Every NaN ranks just above infinity, and both zeros get one key.
  __device__ Key key_of(float value) const {
    const unsigned bits = __float_as_uint(value), sign = 0x80000000u;
    const unsigned rank = value != value ? 0x7f800001u : bits & sign ? sign - bits : bits;
    return sign + direction * rank;
  }

  // The value is read again, since a key forgets a zero's sign and a NaN's bits.
  __device__ void write(unsigned position, Pair pair) const {
    values[position] = x[(unsigned)pair];
    indices[position] = (unsigned)pair;
  }
};
