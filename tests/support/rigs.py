"""A back end with a kernel that spins and counts its calls, for the tests of what back ends promise."""

import functools
import statistics
import sys
import time

import numpy as np

from support.gpus import compile_cuda
from support.opencl import opened
from warptune.tasks.doctor import compile_probe
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.spec.solvers import Launch

OPENCL_SOURCE = """
kernel void spin(global int* calls, long turns) {
  for (volatile long left = turns; left;) left--;
  *calls += 1;
}
kernel void twice(global int* calls, long unused) { *calls *= 2; }
"""
CUDA_SOURCE = """
__global__ void spin(int* calls, long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
  *calls += 1;
}
extern "C" __global__ void twice(int* calls, long long last) {
  extern __shared__ volatile int room[];
  room[last] = 2;
  *calls *= room[last];
}
__global__ void __launch_bounds__(96) bounded(int* calls, long long last) {
  __shared__ volatile int fixed[250];
  fixed[last] = 1;
  *calls = fixed[0];
}
__global__ void many_registers(volatile int* calls, long long) {
  int held[80];
  #pragma unroll
  for (int i = 0; i < 80; i++) held[i] = *calls;
  #pragma unroll
  for (int i = 0; i < 80; i++) *calls = held[79 - i];
}
"""
ENTRIES = ("spin", "twice", "bounded", "many_registers")
ONE = Launch(1, 1, entry="spin")
SHORT, LONG = 20_000, 2_000_000  # cycles: about 10 us and 1 ms


@functools.cache
def binary_for(arch):
    return compile_cuda(CUDA_SOURCE, ENTRIES, arch)


@functools.cache
def opencl_binary(target):
    return compile_probe("opencl", target, "spin.cl", OPENCL_SOURCE, "")


class Rig:
    def __init__(self, backend, binary):
        self.backend, self.module = backend, backend.load(binary)
        self.counter = self.upload(np.zeros(1, np.int32))

    def upload(self, array):
        return self.backend.upload(array.view(np.uint8), writable=True).view(array.dtype)

    def calls(self):
        return self.backend.download(self.counter)[0]

    def compiled(self, number, launches=(ONE,)):
        return self.backend.bind(self.module, "spin", launches, {"calls": self.counter, "number": np.int64(number)})


class OpenClRig(Rig):
    twice = Launch(1, 1, entry="twice")

    def __init__(self):
        super().__init__(backend := opened(), opencl_binary(backend.device.compile_target))


class CudaRig(Rig):
    twice = Launch(1, 1, 4, "twice")

    def __init__(self):
        super().__init__(backend := CudaBackend(), binary_for(backend.device.arch))
        self.cuda = sys.modules["cupy"].cuda

    def spinner(self, cycles, stream=None):
        """What a Python solver would call."""
        function = self.module.function("spin")
        return lambda: function((1,), (1,), (self.counter, np.int64(cycles)), 0, stream)

    def sleep(self, duration_us):
        time.sleep(duration_us / 1e6)


def time_of(kernel, repeats=1, before=None):
    kernel.run()
    samples = kernel.sample(repeats, 5, before)
    assert len(samples) == 5
    return statistics.median(samples)
