#ifdef __cplusplus
#define WARPTUNE_EXTERN extern "C"
#else
#define WARPTUNE_EXTERN extern
#endif

#ifndef WARPTUNE_RUNTIME_1
#define WARPTUNE_RUNTIME_1

#include <stdint.h>
#include <string.h>

typedef enum { WT_EXACT, WT_PREDICTED, WT_DEFAULT } warptune_match;
typedef enum { WT_INTERPOLATION, WT_VOTE, WT_NEAREST } warptune_method;

/* About 256 * log2(value), so that a product is a sum. No step rounds, so every compiler gives the same.
   `lowest` is -1 for a whole number and -24 for a real one. */
static inline int64_t warptune_level(double value, int lowest) {
  double size = value < 0 ? -value : value;
  int64_t exponent = 0, step, result;
  if (size > 18446744073709551616.0) size = 18446744073709551616.0;
  for (; size >= 2; size /= 2) exponent++;
  for (; size < 1 && exponent > lowest; size *= 2) exponent--;
  if (!(size >= 1)) return 256 * lowest;
  step = (int64_t)(size * 256) - 256;
  result = 256 * exponent + step + step * (256 - step) * 89 / 65536;
  return value > 0 ? result : 512 * lowest - result;
}

static inline int64_t warptune_gap(const int32_t *point, const int64_t *levels, int axes) {
  int64_t square = 0, root = 0, bit;
  int axis;
  for (axis = 0; axis < axes; axis++) square += (point[axis] - levels[axis]) * (point[axis] - levels[axis]);
  for (bit = 1 << 24; bit; bit /= 2)
    if ((root + bit) * (root + bit) <= square) root += bit;
  return root;
}

/* Turns each tuned geometry's distance into how much its costs count. */
static inline void warptune_weigh(warptune_method method, int64_t *gaps, int points) {
  int64_t least = gaps[0], share;
  int point;
  for (point = 1; point < points; point++)
    if (gaps[point] < least) least = gaps[point];
  for (point = 0; point < points; point++) {
    share = (least + 1) * 1024 / (gaps[point] + 1);
    if (method == WT_VOTE) gaps[point] = share * share * share;
    if (method == WT_NEAREST) gaps[point] = gaps[point] == least;
  }
}

/* Sorts `configs` into `ranking`, cheapest first. Each has a row of `costs`: a constant, then a number for each
   tuned geometry. `totals` is room to work in. */
static inline int warptune_rank(const int64_t *shares, int points, const int32_t *costs, const int *configs, int count,
                                int64_t *totals, int *ranking) {
  int config, point, place;
  for (config = 0; config < count; config++, costs += 1 + points) {
    int64_t total = costs[0];
    for (point = 0; point < points; point++) total += shares[point] * costs[1 + point];
    for (place = config; place > 0 && totals[place - 1] > total; place--) {
      totals[place] = totals[place - 1];
      ranking[place] = ranking[place - 1];
    }
    totals[place] = total;
    ranking[place] = configs[config];
  }
  return count;
}

static inline int warptune_copy(const int *configs, int count, int *ranking) {
  memcpy(ranking, configs, (size_t)count * sizeof *configs);
  return count;
}

static inline int warptune_is_cpu(const char *device) {
  return strlen(device) >= 7 && !strcmp(device + strlen(device) - 7, " cores)");
}

#endif
