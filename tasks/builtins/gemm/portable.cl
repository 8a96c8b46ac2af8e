// A work-group sums a tile of `out` from tiles of the operands in local memory. It needs neither halves nor doubles.
#define GROUP_M (tile_m / thread_m)
#define GROUP_N (tile_n / thread_n)

#if IS_FLOAT32
typedef float Item;
#define LOAD(array, i) array[i]
#define STORE(array, i, x) array[i] = x
#elif IS_BFLOAT16
typedef ushort Item;
#define LOAD(array, i) as_float((uint)array[i] << 16)
#define STORE(array, i, x) array[i] = isnan(x) ? 0x7fc0 : (as_uint(x) + 0x7fff + (as_uint(x) >> 16 & 1)) >> 16
#else
typedef ushort Item;
#define LOAD(array, i) vload_half(i, (global const half*)array)
#define STORE(array, i, x) vstore_half(x, i, (global half*)array)
#endif

// Copies `width` of an operand's `size` lines from `first` on, at the steps of k from `step` on, padded with zeros.
#define FETCH(tile, array, width, first, size, k_is_fastest) \
  for (int i = y * GROUP_M + x; i < tile_k * width; i += GROUP_M * GROUP_N) { \
    const int s = (k_is_fastest) ? i % tile_k : i / width, line = (k_is_fastest) ? i / tile_k : i % width; \
    const long at = (k_is_fastest) ? (first + line) * k + step + s : (step + s) * size + first + line; \
    tile[s][line] = first + line < size && step + s < k ? LOAD(array, at) : 0.f; \
  }

kernel void portable(global Item* restrict out, global const Item* a, global const Item* b, long m, long n, long k,
                     long batch, int a_t, int b_t) {
  local float a_tile[tile_k][tile_m + 1], b_tile[tile_k][tile_n + 1];
  const int x = get_local_id(0), y = get_local_id(1);
  const long row = get_group_id(0) * tile_m, column = get_group_id(1) * tile_n, matrix = get_group_id(2);
  a += matrix * m * k;
  b += matrix * k * n;
  out += matrix * m * n;

  float sums[thread_n][thread_m] = {{0}};
  for (long step = 0; step < k; step += tile_k) {
    FETCH(a_tile, a, tile_m, row, m, A_TRANSPOSED)
    FETCH(b_tile, b, tile_n, column, n, !B_TRANSPOSED)
    barrier(CLK_LOCAL_MEM_FENCE);
    // Unrolled, the sums stay in registers. PoCL would otherwise go over all work-items in each turn of each loop.
    #pragma unroll
    for (int s = 0; s < tile_k; s++)
      #pragma unroll
      for (int j = 0; j < thread_n; j++)
        #pragma unroll
        for (int i = 0; i < thread_m; i++) sums[j][i] += a_tile[s][x + i * GROUP_M] * b_tile[s][y + j * GROUP_N];
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  #pragma unroll
  for (int j = 0; j < thread_n; j++)
    #pragma unroll
    for (int i = 0; i < thread_m; i++) {
      const long r = row + x + i * GROUP_M, c = column + y + j * GROUP_N;
      if (r < m && c < n) STORE(out, c * m + r, sums[j][i]);
    }
}
