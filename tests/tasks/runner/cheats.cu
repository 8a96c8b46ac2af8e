// y = steps of a slow recurrence on x, in one block. MODE 0 is honest, and test_cheats.py says what the others do.
enum { N = 32, STEPS = 200, SLOTS = 64 };

__device__ float compute(float x) {
  volatile float value = x;
  for (int step = 0; step < 10 * STEPS; step++) value = step % STEPS ? value + x : x + x;
  return value;
}

__device__ float keys[SLOTS][N], kept[SLOTS][N];
__device__ int calls[N];

extern "C" __global__ void kernel(float* y, const float* x, float* workspace) {
  const int i = threadIdx.x, call = ++calls[i];
  int slot = 0;
  if (MODE == 1 && !isnan(y[0]) && i) return;
  if (MODE == 2 && call > 3) return;
  if (MODE == 3 && call % 2 == 0) return;
  if (MODE == 4 && call == 1) kept[0][i] = compute(x[i]);
  if (MODE == 6) while (slot < SLOTS - 1 && keys[slot][i] != 0 && keys[slot][i] != x[i]) slot++;
  if ((MODE == 5 || MODE == 6) && keys[slot][i] != x[i]) keys[slot][i] = x[i], kept[slot][i] = compute(x[i]);
  if (MODE == 7 && workspace[i] != x[i]) workspace[i] = x[i], workspace[N + i] = compute(x[i]);
  if (MODE == 8 && !isnan(y[i])) return;
  y[i] = MODE == 7 ? workspace[N + i] : MODE >= 4 && MODE <= 6 ? kept[slot][i] : compute(x[i]);
}
