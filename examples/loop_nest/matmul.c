/* c = a b, for square matrices. TILE_0, TILE_1 and TILE_2 are the items of the parameter TILE. */

static int min(int x, int y) { return x < y ? x : y; }

void matmul(float* restrict c, const float* restrict a, const float* restrict b, int n) {
  for (int i = 0; i < n * n; i++) c[i] = 0;
  for (int i0 = 0; i0 < n; i0 += TILE_0)
    for (int k0 = 0; k0 < n; k0 += TILE_2)
      for (int j0 = 0; j0 < n; j0 += TILE_1)
        for (int i = i0; i < min(i0 + TILE_0, n); i++)
          for (int k = k0; k < min(k0 + TILE_2, n); k++)
            for (int j = j0; j < min(j0 + TILE_1, n); j++) c[i * n + j] += a[i * n + k] * b[k * n + j];
}
