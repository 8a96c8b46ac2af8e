// Right kernels of the kinds that a check may take for wrong.
#include <math.h>
#include <stdlib.h>
#include <string.h>

void in_place(float* y, const float* x, int n) {
  for (int i = 0; i < n; i++) y[i] += x[i];
}

void atomic(float* bins, const float* x, int n) {
  memset(bins, 0, 16 * sizeof *bins);
#pragma omp parallel for num_threads(2)
  for (int i = 0; i < n; i++) {
#pragma omp atomic
    bins[i % 16] += x[i];
  }
}

void threaded(float* y, const float* x, int n) {
#pragma omp parallel for num_threads(2)
  for (int i = 0; i < n; i++) y[i] = 2 * x[i];
}

static int compare(const void* a, const void* b) {
  return (*(const float*)a > *(const float*)b) - (*(const float*)a < *(const float*)b);
}

void sort_in_place(float* y, const float* x, int n) { qsort(y, n, sizeof *y, compare); }

void sort(float* y, const float* x, int n) { sort_in_place(memcpy(y, x, n * sizeof *y), x, n); }

void softmax(float* y, const float* x, int n) {
  float most = -INFINITY, sum = 0;
  for (int i = 0; i < n; i++) most = fmaxf(most, 10 * x[i]);
  for (int i = 0; i < n; i++) sum += y[i] = expf(10 * x[i] - most);
  for (int i = 0; i < n; i++) y[i] /= sum;
}

void long_sum(float* y, const float* x, int n) {
  float sum = 0;
  for (int i = 0; i < n; i++) sum += x[i];
  *y = sum;
}
