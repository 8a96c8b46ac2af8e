// y += 2 x, in place. Only modes 0 and 1 are right, and 1 is the faster. Most wrong ones are faster still.
kernel void axpy(global float* y, global float* x, int n) {
  const int i = get_global_id(0);
  volatile ulong turns = mode == 0 ? 100 : mode == 4 && i == 0 ? 1ul << 36 : 0;  // 4: minutes, but it ends
  if (mode == 0 || mode == 4) while (turns) turns--;
  if (mode == 2) return;                                  // does nothing
  if (mode == 3) y[((long)n << 28) + i] = 1.f;            // illegal address
  if (mode == 5 && i == 0) y[-1] = 1.f;                   // writes one element before the start
#if mode == 6
#error this config does not compile
#endif
  if (i < n - (mode == 7)) y[i] += 2.f * x[i];            // 7 misses the last element
  if (mode == 8 && i == n / 2) y[i] = NAN;
  if (mode == 9 && i == 0) x[0] += 1.f;                   // damages an input
  if (mode == 10 && i == 0) y[n] = 1.f;                   // writes one element past the end
}
