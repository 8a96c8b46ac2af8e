// An ordinary store first reads its cache line. A `streaming` one does not, but leaves nothing in the cache.
#if streaming && defined(__SSE2__)
#include <emmintrin.h>
#endif

typedef ELEMENT Element;
typedef Element Pack __attribute__((vector_size(16)));  // `out` must be aligned to this
enum { PER_PACK = sizeof(Pack) / sizeof(Element) };

void fill(Element* out, Element value, long long n) {
#if streaming && defined(__SSE2__)
  Pack pack;
  for (int e = 0; e < PER_PACK; e++) pack[e] = value;
#if threaded
#pragma omp parallel
#endif
  {
#pragma omp for schedule(static) nowait
    for (long long p = 0; p < n / PER_PACK; p++) _mm_stream_si128((__m128i*)out + p, (__m128i)pack);
    _mm_sfence();
  }
  for (long long i = n - n % PER_PACK; i < n; i++) out[i] = value;
#else
#if threaded
#pragma omp parallel for simd schedule(static)
#endif
  for (long long i = 0; i < n; i++) out[i] = value;
#endif
}
