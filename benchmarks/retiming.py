"""Times tuned picks and their rivals again, in alternation, with clocks that share no code with the tuner's."""

import importlib.util
import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import warptune as wt
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.host import pin_process
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.dataset.arguments import reference_arguments

SAMPLE_US = 2000
PAGE = 4096


def alternate(samplers, rounds):
    """A list of samples from each function. None always goes first."""
    samples = [[] for _ in samplers]
    for turn in range(rounds):
        for n in np.roll(range(len(samplers)), turn):
            samples[n].append(samplers[n]())
    return samples


def apart(function, *arguments):
    """In a process of its own, which can be pinned and which gives the GPU's memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def pin(cpus):
    """As on a rank, so that libraries get no more threads than our own solvers were tuned for."""
    pin_process(cpus)
    threadpool_limits(len(cpus))
    os.environ["OMP_NUM_THREADS"] = str(len(cpus))
    os.environ.setdefault("OMP_PROC_BIND", "true")


def import_torch(kind):
    """None if it is missing, or has no such device."""
    if kind == "cuda" and not cuda_devices():
        sys.exit("This needs an NVIDIA GPU. Without one, give --device cpu.")
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    return torch if torch and (kind == "cpu" or torch.version.cuda) else None


def clock_for(kind):
    return Gpu() if kind == "cuda" else Cpu()


class Clock:
    def arguments(self, operation, geometry):
        """On the device, in call order."""
        given = reference_arguments(make_dataset(operation, wt.Values(geometry), 0, with_reference=False))
        return self.place_all(given.values())

    def place_all(self, values):
        return [self.place(value) if isinstance(value, np.ndarray) else value for value in values]

    def times_us(self, calls):
        """Of one call of each function."""
        samples = alternate([self._sampler(call) for call in calls], self.rounds)
        return [float(np.quantile(some, self.quantile)) for some in samples]

    def _sampler(self, call):
        return partial(self.call_us, call, self._calls_per_sample(call))

    def _calls_per_sample(self, call):
        call()  # it may compile, or load a library
        return min(math.ceil(SAMPLE_US / self.call_us(call, 1)), self.most_calls)


class Cpu(Clock):
    """Python adds some microseconds to every call."""

    rounds, most_calls = 21, 1000
    quantile = 0.25  # other work on the machine only ever adds time

    def __init__(self):
        self.device = cpu_device()

    def place(self, array):
        """At the start of a page, as on a rank."""
        memory = np.empty(array.nbytes + PAGE, np.uint8)
        order = "C" if array.flags.c_contiguous else "F"
        copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % PAGE, order=order)
        copy[...] = array
        return copy

    def fetch(self, array):
        return array

    def call_us(self, call, count):
        call()
        started = time.perf_counter()
        for _ in range(count):
            call()
        return 1e6 * (time.perf_counter() - started) / count


class Gpu(Clock):
    """Calls are queued behind a kernel that waits, so Python adds nothing. Not all libraries could go in a graph.

    They must use the default stream, which CuPy and PyTorch share.
    """

    rounds, quantile = 7, 0.5
    most_calls = 32  # a full queue would stall the host
    GATE = """extern "C" __global__ void gate(long long cycles) {
      for (const long long start = clock64(); clock64() - start < cycles;) {}
    }"""
    CYCLES_PER_S = 3e9  # more than any GPU makes

    def __init__(self):
        import cupy

        self.device, self._cuda, self._gate = cuda_devices()[0], cupy.cuda, cupy.RawKernel(self.GATE, "gate")
        self.place, self.fetch = cupy.asarray, cupy.asnumpy

    def call_us(self, call, count):
        start, end, started = self._cuda.Event(), self._cuda.Event(), time.perf_counter()
        call()
        queueing_s = (count + 3) * (time.perf_counter() - started) + 1e-4
        self._gate((1,), (1,), (np.int64(queueing_s * self.CYCLES_PER_S),))
        call()  # the GPU has been idle
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return 1e3 * self._cuda.get_elapsed_time(start, end) / count


class GpuGraphs(Gpu):
    """Calls back to back in a CUDA graph, which can rank kernels of a microsecond. They may only launch kernels."""

    rounds, most_calls = 15, 1000

    def _sampler(self, call):
        count = self._calls_per_sample(call)
        with self._cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            for _ in range(count):
                call()
            graph = stream.end_capture()
        graph.launch()  # the first launch uploads it
        return lambda: self.call_us(graph.launch, 1) / count
