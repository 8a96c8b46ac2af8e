// Each of `lanes` sums is independent of the others, so no addition waits for the one before it.
typedef ELEMENT Element;

void reduce(Element* out, const Element* x, long long n) {
  Element total = 0;
#if threaded
#pragma omp parallel reduction(+ : total)
#endif
  {
    Element sums[lanes] = {0};
#pragma omp for schedule(static) nowait
    for (long long step = 0; step < n / lanes; step++)
#pragma omp simd
      for (int lane = 0; lane < lanes; lane++) sums[lane] += x[step * lanes + lane];
#pragma omp simd reduction(+ : total)
    for (int lane = 0; lane < lanes; lane++) total += sums[lane];
  }
  for (long long i = n - n % lanes; i < n; i++) total += x[i];
  *out = total;
}
