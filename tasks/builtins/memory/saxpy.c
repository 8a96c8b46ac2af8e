typedef ELEMENT Element;

void saxpy(Element* restrict y, const Element* restrict x, Element a, long long n) {
#if threaded
#pragma omp parallel for simd schedule(static)
#endif
  for (long long i = 0; i < n; i++) y[i] += a * x[i];
}
