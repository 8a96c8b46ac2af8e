// y += 2 x, in place. Only modes 0 and 1 are right, and 1 is the faster. Most wrong ones are faster still.
__device__ void spin(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}

extern "C" __global__ void axpy(float* y, float* x, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (mode == 0) spin(40000);
  if (mode == 2) return;                                      // does nothing
  if (mode == 3) *(volatile float*)(size_t)(4 * i + 4) = 1;   // illegal address
  if (mode == 4 && i == 0) spin(30000000000);                 // 10 s or more, but it ends: the GPU may be shared
  if (mode == 5) assert(n < 0);
#if mode == 6
#error this config does not compile
#endif
  if (i < n - (mode == 7)) y[i] += 2.f * x[i];                // 7 misses the last element
  if (mode == 8 && i == n / 2) y[i] = nanf("");
  if (mode == 9 && i == 0) x[0] += 1.f;                       // damages an input
  if (mode == 10 && i == 0) y[n] = 1.f;                       // writes one element past the end
  if (mode == 12 && i == 0) *(volatile float*)((char*)y + n % 2 + 1) = 1;  // misaligned address
}
