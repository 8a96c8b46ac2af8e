// The k best of each row, on one core, in one pass.
//
// Values that beat the k-th best so far go to a buffer, which is cut back to k when it holds `slack` times as many.
// Vector instructions test `chunk` values at a time, and soon nearly every chunk has none that does.
#include <stdint.h>
#include <string.h>

typedef uint32_t Key;   // the lower, the better
typedef uint64_t Pair;  // a key, and below it a place in the row, so no two are equal

enum { FEW_PAIRS = 12 };

// Every NaN ranks just above infinity, and both zeros get one key. `flip` is all ones for the largest, or zero.
static inline Key key_of(const float* value, Key flip) {
  uint32_t bits;
  memcpy(&bits, value, sizeof bits);
  const uint32_t sign = 0x80000000u, infinity = 0x7f800000u, size = bits & ~sign;
  return (size > infinity ? sign + infinity + 1 : bits & sign ? sign - size : sign + size) ^ flip;
}

static inline Key best_of_chunk(const float* x, Key flip) {
  Key best = UINT32_MAX;
#pragma GCC unroll 1  // unrolled first, the loop would not be vectorised
  for (int i = 0; i < chunk; i++) {
    const Key key = key_of(x + i, flip);
    best = key < best ? key : best;
  }
  return best;
}

// Moves the pairs that are better than a pivot in front of it, without branches, and gives its position.
// The pivot is picked by a hash, so that no ordinary order of the input is slow.
static int64_t partition(Pair* pairs, int64_t count) {
  const int64_t picked = ((pairs[0] + count) * 0x9e3779b97f4a7c15u >> 32) * count >> 32;
  const Pair pivot = pairs[picked];
  pairs[picked] = pairs[count - 1];
  int64_t better = 0;
  for (int64_t i = 0; i < count - 1; i++) {
    const Pair pair = pairs[i];
    pairs[i] = pairs[better], pairs[better] = pair;
    better += pair < pivot;
  }
  pairs[count - 1] = pairs[better], pairs[better] = pivot;
  return better;
}

// Moves the k best to the front, with the k-th last.
static void select_best(Pair* pairs, int64_t count, int64_t k) {
  for (int64_t pivot; (pivot = partition(pairs, count)) != k - 1;) {
    if (pivot >= k) count = pivot;
    else pairs += pivot + 1, count -= pivot + 1, k -= pivot + 1;
  }
}

static void sort(Pair* pairs, int64_t count) {
  while (count > FEW_PAIRS) {  // recursing into the smaller part bounds the depth
    const int64_t before = partition(pairs, count), after = count - before - 1;
    if (before < after) sort(pairs, before), pairs += before + 1, count = after;
    else sort(pairs + before + 1, after), count = before;
  }
  for (int64_t i = 1; i < count; i++) {
    const Pair pair = pairs[i];
    int64_t j = i;
    for (; j > 0 && pair < pairs[j - 1]; j--) pairs[j] = pairs[j - 1];
    pairs[j] = pair;
  }
}

// Leaves the row's k best in `pairs`, which has room for slack * k + chunk, or for the whole row.
static void filter_row(Pair* pairs, const float* x, int64_t length, int64_t k, Key flip) {
  int64_t count = 0;
  Key bar = UINT32_MAX;
  for (int64_t start = 0; start < length; start += chunk) {
    const int64_t size = length - start < chunk ? length - start : chunk;
    if (size == chunk && best_of_chunk(x + start, flip) >= bar) continue;
    Key keys[chunk];
    for (int64_t i = 0; i < size; i++) keys[i] = key_of(x + start + i, flip);
    for (int64_t i = 0; i < size; i++) {
      pairs[count] = (Pair)keys[i] << 32 | (start + i);
      count += keys[i] < bar;
    }
    if (count >= slack * k) select_best(pairs, count, k), count = k, bar = pairs[k - 1] >> 32;
  }
  if (count > k) select_best(pairs, count, k);
}

void topk(float* values, int64_t* indices, const float* x, int64_t rows, int64_t length, int64_t k, int largest,
          unsigned char* workspace) {
  Pair* pairs = (Pair*)workspace;
  for (int64_t row = 0; row < rows; row++, x += length, values += k, indices += k) {
    filter_row(pairs, x, length, k, largest ? UINT32_MAX : 0);
    sort(pairs, k);
    for (int64_t i = 0; i < k; i++) values[i] = x[indices[i] = (uint32_t)pairs[i]];
  }
}
