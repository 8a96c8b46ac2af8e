// Between kernels (cuda_on_cpu.h) and the scheduler of their threads (runtime.cpp).
#pragma once

struct dim3 { unsigned x = 1, y = 1, z = 1; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
typedef unsigned long long Bits;

// One lane's result, from what the lanes that are `present` brought.
typedef Bits (*Result)(const Bits* values, unsigned present, Bits argument);
Bits read_lane(const Bits* values, unsigned present, Bits lane);
Bits lanes_with(const Bits* values, unsigned present, Bits value);

Bits meet_warp(const char* name, unsigned mask, Bits value, Bits argument, Result result);
constexpr int BALLOT = -1;
Bits meet_wave(Bits value, int source);  // the value of lane `source` of 64; for BALLOT, the lanes whose value is not 0
int meet_block(int line, bool vote);  // how many voted
[[noreturn]] void fail(const char* format, ...);

extern unsigned char dynamic_shared[];
extern long long cycles;  // of all threads in this launch

// The same layout as _Launch in host_builds.py.
struct Launch {
  dim3 grid, block;
  unsigned shared, reverse, count;
  void** values;
  const unsigned* sizes;
  long long* cycles;
};

const char* run(const Launch& launch, void (*thread)(void** values));  // what went wrong, or null

template <auto kernel, class... Types>
struct Caller {
  template <unsigned... N>
  static void call(void** values) { kernel(*(Types*)values[N]...); }
};

template <auto kernel, class... Types>
const char* start(void (*)(Types...), const Launch& launch) {
  const unsigned sizes[] = {sizeof(Types)..., 0};
  // A kernel may leave out the last arguments, since a GPU reads only as many as it has parameters.
  if (launch.count < sizeof...(Types)) return "the kernel has more parameters than it is given arguments";
  for (unsigned n = 0; sizes[n]; n++)
    if (sizes[n] != launch.sizes[n]) return "an argument's size is not that of the kernel's parameter";
  return run(launch, Caller<kernel, Types...>::template call<__integer_pack(unsigned(sizeof...(Types)))...>);
}
}  // namespace emulator
