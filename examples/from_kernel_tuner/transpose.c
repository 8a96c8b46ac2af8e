#include <time.h>

// Kernel Tuner wants a C function to return its own time, in milliseconds. warptune ignores the value.
float transpose(float* out, const float* x, int n) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int top = 0; top < n; top += tile_y)
    for (int left = 0; left < n; left += tile_x)
      for (int row = top; row < top + tile_y && row < n; row++)
        for (int col = left; col < left + tile_x && col < n; col++) out[col * n + row] = x[row * n + col];
  clock_gettime(CLOCK_MONOTONIC, &end);
  return 1e3f * (end.tv_sec - start.tv_sec) + 1e-6f * (end.tv_nsec - start.tv_nsec);
}
