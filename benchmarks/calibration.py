"""Measures what the CUDA timing constants assume, and prints each beside its constant.

    python benchmarks/calibration.py [--small]     # on a GPU

The host's figures are taken twice: idle, and with all cores but one busy, as compilers keep them during a run.
The worse of the two is judged. The constants are in tasks/platforms/cuda/timer.py, backend.py and energy.py.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
import targets

import warptune as wt
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.platforms.cuda import backend, energy
from warptune.tasks.platforms.cuda import timer as assumed
from warptune.tasks.platforms.cuda.backend import THREADS
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.dataset.arguments import reference_arguments

LONG_GATE_US = 2000.0  # so that no figure depends on GATE_US being right
LAUNCHES = 8


class Gpu:
    """The back end's own timer, on its own kernels: `gate` spins, and `evict` reads."""

    def __init__(self, is_small):
        self.backend = backend.CudaBackend()
        self.context, self.timer, self.monitor = self.backend._context, self.backend._timer, self.backend._monitor
        self.is_small, self.count = is_small, 3 if is_small else 200
        self.l2_bytes = self.context.cupy.cuda.Device(0).attributes["L2CacheSize"]

    def spin(self, duration_us, launches=1):
        gate, cycles = self.context.helpers.function("gate"), np.int64(duration_us * assumed.CYCLES_PER_US)
        return lambda: [gate((1,), (1,), (cycles,), 0, self.context.stream) for _ in range(launches)]

    def spinning_kernel(self, duration_us, launches=1):
        """As a candidate is bound."""
        arguments = {"cycles": np.int64(duration_us * assumed.CYCLES_PER_US)}
        return self.backend.bind(self.context.helpers, "gate", [wt.Launch(1, 1)] * launches, arguments)

    def read(self, size):
        size = 4096 if self.is_small else size
        zeros, evict = self.backend.allocate(size), self.context.helpers.function("evict")
        self.backend.fill(zeros, 0)
        blocks = 1 if self.is_small else 8 * self.backend.device.units
        return partial(evict, (blocks,), (THREADS,), (zeros, np.uint64(size // 16)), 0, self.context.stream)

    def library_call(self):
        g = wt.Values(make_geometry(gemm.fields, {"m": 32, "n": 32, "k": 32}, "gemm"))
        given = reference_arguments(make_dataset(gemm, g, 0, with_reference=False))
        arguments = {name: self.context.cupy.asarray(value) if value.ndim else value for name, value in given.items()}
        library = next(solver for solver in gemm.solvers if solver.name == "library")
        return partial(library.call, g, wt.Values({}), **arguments)

    def readings(self, work, before=None, count=None):
        work()
        return [self.timer.read(work, 1, before, LONG_GATE_US, False)[0] for _ in range(count or self.count)]

    def device_us(self, work, before=None):
        return statistics.median(one.device_us for one in self.readings(work, before, min(self.count, 9)))

    def queueing_us(self, kernel, repeats, quantile):
        with kernel.queueing(repeats) as work:
            return float(np.quantile([one.host_us for one in self.readings(work)], quantile))

    def probed_us(self, work, field, count=None):
        """As for a Python solver, the least of three probes; of that, the 90th percentile."""
        work()
        least = (min(getattr(self.timer.probe(work), field) for _ in range(3)) for _ in range(count or self.count))
        return float(np.quantile(list(least), 0.9))


def at_most(constant, what, limit, *measured):
    figures = " idle, ".join(f"{value:.4g}" for value in measured) + " busy" * (len(measured) > 1)
    targets.report(max(measured) <= limit, f"{constant}: {what}: {figures}", f"at most {limit:g}")


def host_figures(gpu):
    """For each: the constant, what is measured, the most that the constant allows, and the figure."""
    one, several = gpu.spinning_kernel(0), gpu.spinning_kernel(0, LAUNCHES)
    for what, repeats in (("a launch", 1), ("a graph", assumed.MAX_REPEATS)):
        queueing_us = gpu.queueing_us(one, repeats, 0.9)
        yield "GATE_US", f"us to queue {what} and its events, 90th percentile", assumed.GATE_US, queueing_us
    further_us = (gpu.queueing_us(several, 1, 0.5) - gpu.queueing_us(one, 1, 0.5)) / (LAUNCHES - 1)
    yield "HOST_US_PER_LAUNCH", "us to queue a further launch", assumed.HOST_US_PER_LAUNCH, further_us
    call_us = gpu.probed_us(gpu.library_call(), "host_us")
    yield "LAUNCH_ALLOWANCE_US", "us of host time in gemm's library", assumed.LAUNCH_ALLOWANCE_US, call_us

    short, long = gpu.spin(50), gpu.spin(assumed.HOST_CLOCK_ABOVE_US)
    wait_us = gpu.probed_us(short, "total_us") - gpu.probed_us(short, "host_us") - gpu.device_us(short)
    yield "WAIT_ALLOWANCE_US", "us to start on an idle GPU and see it finish", assumed.WAIT_ALLOWANCE_US, wait_us
    yield "STRAY_US", "us by which idle streams seem late", assumed.STRAY_US, gpu.probed_us(short, "stray_us")
    excess = gpu.probed_us(long, "total_us", 3) / gpu.device_us(long) - 1
    yield "HOST_CLOCK_ABOVE_US", "% that the host's clock adds to so long a kernel", 1, 100 * excess

    kernel = gpu.spinning_kernel(2)
    kernel.run()
    samples = [kernel.sample(assumed.MAX_REPEATS, 1, None)[0] for _ in range(gpu.count)]
    spread = max(samples) / statistics.median(samples)
    yield "RACE_MARGIN", "the slowest single sample over the median", assumed.RACE_MARGIN, spread


@contextlib.contextmanager
def busy_cores():
    # Each ends with its parent, however that ends.
    command = [sys.executable, "-c", f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: pass"]
    spinners = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(len(os.sched_getaffinity(0)) - 1)]
    try:
        for spinner in spinners:
            spinner.stdout.readline()
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.communicate()


def check_host(gpu):
    idle = list(host_figures(gpu))
    with busy_cores():
        for figure, (*_, busy) in zip(idle, host_figures(gpu), strict=True):
            at_most(*figure, busy)


def check_clock(gpu):
    cycles_per_us = 1000 * assumed.CYCLES_PER_US / (gpu.device_us(gpu.spin(2000)) - gpu.device_us(gpu.spin(1000)))
    at_most("CYCLES_PER_US", "the gate's cycles in a microsecond", assumed.CYCLES_PER_US, cycles_per_us)

    kernel = gpu.spinning_kernel(1)
    kernel.run()
    true_us, read_us = (statistics.median(kernel.sample(repeats, 7, None)) for repeats in (256, assumed.MAX_REPEATS))
    at_most("MAX_REPEATS", f"% added to a kernel of {true_us:.2f} us", 10, 100 * (read_us / true_us - 1))
    events_us = statistics.median(kernel.sample(1, 7, None)) - true_us
    at_most("SAMPLE_US", f"% that the events' {events_us:.2f} us add", 3, 100 * events_us / assumed.SAMPLE_US)

    shortest_us = min((gpu.device_us(gpu.spin(0, n)) - gpu.timer.idle_us) / n for n in (1, LAUNCHES))
    figure = f"SHORTEST_KERNEL_US: us that an empty kernel adds to {gpu.timer.idle_us:.2f}: {shortest_us:.3g}"
    targets.report(shortest_us > assumed.SHORTEST_KERNEL_US, figure, f"above {assumed.SHORTEST_KERNEL_US:g}")


def check_cache(gpu):
    flush, fitting = gpu.backend.flush_caches, gpu.read(gpu.l2_bytes // 4)
    once_us, thrice_us = (gpu.device_us(fitting, lambda n=n: [fitting(), *(flush() for _ in range(n))]) for n in (1, 3))
    what = f"% that two more flushes add to a read of {once_us:.1f} us ({gpu.device_us(fitting):.1f} when warm)"
    at_most("_FLUSH_TIMES_L2", what, 3, 100 * (thrice_us / once_us - 1))

    # Reading more than the cache holds gives the rate of the memory.
    bytes_per_us = 4 * gpu.l2_bytes / gpu.device_us(gpu.read(4 * gpu.l2_bytes))
    long = gpu.read(int(bytes_per_us * assumed.WARM_UP_BELOW_US))
    gain = gpu.device_us(long, flush) / gpu.device_us(long) - 1
    at_most("WARM_UP_BELOW_US", "% that a cold cache adds to a read of that length", 5, 100 * gain)


def check_energy(gpu):
    if gpu.monitor.energy_j() is None:
        return targets.report(False, "_SETTLE_S: NVML gives no energy counter for this GPU", "one to measure")
    polls, end = [], time.perf_counter() + 1.5
    while (asked := time.perf_counter()) < end:
        polls.append((gpu.monitor.energy_j(), asked, time.perf_counter() - asked))
    steps = [next(same)[1] for _, same in itertools.groupby(polls, lambda poll: poll[0])]
    at_most("_SETTLE_S", "s for which the energy counter stands still", energy._SETTLE_S, max(np.diff([*steps, end])))
    at_most("_QUEUED_US", "us of NVML's slowest answer", energy._QUEUED_US, 1e6 * max(poll[2] for poll in polls))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try this script")
    try:
        gpu = Gpu(parser.parse_args().small)
    except wt.WarptuneError as error:
        sys.exit(str(error))
    print(gpu.backend.device.id, *gpu.backend.warnings(), sep="; ")
    gpu.device_us(gpu.spin(1000 if gpu.is_small else 30_000))  # an idle GPU's clock is low
    for check in (check_clock, check_host, check_cache, check_energy):
        check(gpu)


if __name__ == "__main__":
    main()
