// The CUDA back end's own kernels.
typedef unsigned long long Size;

// Holds up its stream, so that the host can queue what is to be timed before any of it starts.
extern "C" __global__ void gate(long long cycles) {
#ifdef __HIP__  // some of AMD's cycle counters wrap after 20 bits. This one ticks at 100 MHz at most
  const long long start = wall_clock64();
  while (wall_clock64() - start < cycles / 20) {}
#else
  const long long start = clock64();
  while (clock64() - start < cycles) {}
#endif
}

template <class T>
struct __align__(16) Pack {
  T at[16 / sizeof(T)];
};

// Fills the L2 cache with `zeros`. It reads, since written lines would be written back during the timed kernel.
extern "C" __global__ void evict(Pack<unsigned>* zeros, Size count) {
  unsigned seen = 0;
  for (Size i = (Size)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (Size)gridDim.x * blockDim.x) {
    const Pack<unsigned> pack = zeros[i];
    seen |= pack.at[0] | pack.at[1] | pack.at[2] | pack.at[3];
  }
  if (seen) zeros->at[0] = 0;  // keeps the reads from being optimised away
}

enum Type : unsigned { BYTES, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

// The same layout as ROW in backend.py.
struct Comparison {
  const void *got, *expected;
  const unsigned short* shifts;  // null, or for each item the power of two by which its atol is larger
  Size count;
  double rtol, atol;
  Type type;
  unsigned end_block;  // it has the blocks from the previous comparison's end up to this one
};

struct Half {
  unsigned short bits;
};

struct Bfloat16 {
  unsigned short bits;
};

// By hand, because cuda_fp16.h would add to every rank's start-up.
__device__ inline double widen(Half half) {
  const unsigned magnitude = half.bits & 0x7fffu;
  const bool finite = magnitude < 0x7c00u;
  const float scaled = __uint_as_float(magnitude << 13 | (finite ? 0u : 0x7f800000u)) * 0x1p112f;
  return half.bits >> 15 ? -scaled : scaled;
}
__device__ inline double widen(Bfloat16 value) { return __uint_as_float((unsigned)value.bits << 16); }
__device__ inline double widen(double value) { return value; }

template <class T>
__device__ inline bool differ(T one, T other, const Comparison& c, Size item) {
  const double got = widen(one), expected = widen(other), atol = c.shifts ? ldexp(c.atol, (int)c.shifts[item]) : c.atol;
  const bool close = fabs(expected) <= 1.7976931348623157e308 && fabs(got - expected) <= atol + c.rtol * fabs(expected);
  return !(close || got == expected || (got != got && expected != expected));
}
__device__ inline bool differ(unsigned char one, unsigned char other, const Comparison&, Size) { return one != other; }
__device__ inline bool differ(unsigned one, unsigned other, const Comparison&, Size) { return one != other; }

// Reads 16 bytes at a time, as Words, where both arrays are aligned alike; the items before and after, singly.
template <class T, class Word = T>
__device__ bool any_differ(const Comparison& c, Size thread, Size threads) {
  constexpr Size PER_PACK = 16 / sizeof(T);
  const T *got = (const T*)c.got, *expected = (const T*)c.expected;
  const Size unaligned = ((Size)got - (Size)expected) % 16 ? c.count : (16 - (Size)got % 16) % 16 / sizeof(T);
  const Size head = unaligned < c.count ? unaligned : c.count, packs = (c.count - head) / PER_PACK;
  bool found = false;
  for (Size i = thread; i < packs; i += threads) {
    const Pack<Word> one = ((const Pack<Word>*)(got + head))[i], other = ((const Pack<Word>*)(expected + head))[i];
#pragma unroll
    for (unsigned w = 0; w < 16 / sizeof(Word); w++) found |= differ(one.at[w], other.at[w], c, head + i * PER_PACK + w);
  }
  for (Size i = thread; i < c.count - packs * PER_PACK; i += threads) {
    const Size item = i < head ? i : i + packs * PER_PACK;
    found |= differ(got[item], expected[item], c, item);
  }
  return found;
}

// Writes `stamp` to the flag of each comparison that fails. A new stamp for every launch saves clearing the flags.
extern "C" __global__ void compare(const Comparison* comparisons, Size* flags, Size stamp) {
  unsigned index = 0, first_block = 0;
  while (blockIdx.x >= comparisons[index].end_block) first_block = comparisons[index++].end_block;
  const Comparison c = comparisons[index];
  const Size thread = (Size)(blockIdx.x - first_block) * blockDim.x + threadIdx.x;
  const Size threads = (Size)(c.end_block - first_block) * blockDim.x;
  const bool found = c.type == BYTES      ? any_differ<unsigned char, unsigned>(c, thread, threads)
                     : c.type == FLOAT16  ? any_differ<Half>(c, thread, threads)
                     : c.type == BFLOAT16 ? any_differ<Bfloat16>(c, thread, threads)
                     : c.type == FLOAT32  ? any_differ<float>(c, thread, threads)
                                          : any_differ<double>(c, thread, threads);
  if (found) flags[index] = stamp;
}

// The same layout as _STRIDED_COPY in backend.py. The fastest axis is first, and strides count bytes.
struct Axis {
  long long length, target_stride, source_stride;
};

struct StridedCopy {
  char* target;
  const char* source;
  Size count, word;  // how many words, and the bytes in one
  Axis axes[32];
};

extern "C" __global__ void copy_strided(const StridedCopy copy) {
  for (Size i = (Size)blockIdx.x * blockDim.x + threadIdx.x; i < copy.count; i += (Size)gridDim.x * blockDim.x) {
    char* target = copy.target;
    const char* source = copy.source;
    Size rest = i;
    for (unsigned n = 0; rest; n++) {
      const long long at = rest % copy.axes[n].length;
      rest /= copy.axes[n].length;
      target += at * copy.axes[n].target_stride;
      source += at * copy.axes[n].source_stride;
    }
    if (copy.word == 16) *(Pack<unsigned>*)target = *(const Pack<unsigned>*)source;
    else if (copy.word == 8) *(Size*)target = *(const Size*)source;
    else if (copy.word == 4) *(unsigned*)target = *(const unsigned*)source;
    else if (copy.word == 2) *(unsigned short*)target = *(const unsigned short*)source;
    else *target = *source;
  }
}
