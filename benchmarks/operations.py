"""What tuning gains on the built-in operations: a Markdown table with one row for each.

    python benchmarks/operations.py [BUILT-IN]... [--device cpu|cuda] [--budget N] [--shapes FILE|k=v,...]... [--each]

Each operation is tuned from an empty db and binary cache. For each shape, the best config of our own solvers, the
default and `library` are then timed in alternation, by this file's clocks and not by the tuner's. Speed-ups are
geometric means over the shapes, and the rate is the median of the best config's.

The calls are made from Python. On a CPU, that adds some microseconds to every contestant. On a GPU it adds nothing,
since they are queued behind a kernel that waits, but there is no CUDA graph to close the gaps between launches.
"""

import argparse
import math
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import warptune as wt
from warptune.kernels import bind
from warptune.orchestrator.workload import make_workload
from warptune.storage.perfdb import PerfDb
from warptune.tasks.builtins import NAMES
from warptune.tasks.dataset import make_dataset, reference_arguments
from warptune.tasks.devices import local_devices
from warptune.tasks.loading import load_spec
from warptune.tasks.machine import pin_process
from warptune.tasks.values import as_key, as_text, from_key

ROUNDS = 21
SAMPLE_S = 2e-3
PAGE = 4096
HEADERS = ("Operation", "Device", "Shapes", "Tuning time", "Over the default", "Over the library", "Typical rate")


class Cpu:
    most_calls = 1000
    quantile = 0.25  # other work on the machine only ever adds time

    def __init__(self, slot):
        """On the cores that the rank had, so that libraries get no more threads than our own solvers were tuned for."""
        cpus = tuple(map(int, re.findall(r"\d+", slot)))
        pin_process(cpus)
        threadpool_limits(len(cpus))
        os.environ["OMP_NUM_THREADS"] = str(len(cpus))
        os.environ.setdefault("OMP_PROC_BIND", "true")

    def place(self, array):
        """At the start of a page, as on a rank."""
        memory = np.empty(array.nbytes + PAGE, np.uint8)
        order = "C" if array.flags.c_contiguous else "F"
        copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % PAGE, order=order)
        copy[...] = array
        return copy

    def seconds(self, call, count):
        call()
        started = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - started) / count


class Gpu:
    most_calls = 32  # a full queue would stall the host
    quantile = 0.5
    GATE = """extern "C" __global__ void gate(long long cycles) {
      for (const long long start = clock64(); clock64() - start < cycles;) {}
    }"""
    CYCLES_PER_S = 3e9  # more than any GPU makes

    def __init__(self):
        import cupy

        self._cupy, self._gate = cupy, cupy.RawKernel(self.GATE, "gate")
        self.place = cupy.asarray

    def seconds(self, call, count):
        cuda = self._cupy.cuda
        start, end, started = cuda.Event(), cuda.Event(), time.perf_counter()
        call()
        queueing_s = (count + 3) * (time.perf_counter() - started) + 1e-4
        self._gate((1,), (1,), (np.int64(queueing_s * self.CYCLES_PER_S),))
        call()  # the GPU has been idle
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return cuda.get_elapsed_time(start, end) / 1e3 / count


def contestants(db, entry):
    """A solver and a config for "best", "default" and "library", as far as there is one that works."""
    key = as_key(entry.geometry)
    final = [final for final in db.finals() if final.geometry == key][-1]
    working = [trial for trial in db.trials() if trial.geometry == key and trial.time_us]
    # What the final says counts for more than the search's times.
    ranked = [one for group in (final.contestants, working) for one in sorted(group, key=lambda one: one.time_us)]
    found = {
        "best": next((one for one in [final.contestants[final.winner], *ranked] if one.solver != "library"), None),
        "default": None if final.default is None else final.contestants[final.default],
        "library": next((one for one in ranked if one.solver == "library"), None),
    }
    return {role: (one.solver, from_key(one.config)) for role, one in found.items() if one}


def retime(built_in, name, rank, cases):
    """For each geometry and its contestants, the seconds of a call of each."""
    operation = next(operation for operation in load_spec(built_in) if operation.name == name)
    device = next(device for device in local_devices() if device.id == rank.device)
    clock = Gpu() if device.kind == "cuda" else Cpu(rank.slot)
    return [alternate(operation, geometry, picks, device, clock) for geometry, picks in cases]


def alternate(operation, geometry, picks, device, clock):
    given = reference_arguments(make_dataset(operation, wt.Values(geometry), 0, with_reference=False))
    values = [clock.place(value) if isinstance(value, np.ndarray) else value for value in given.values()]
    # A config with two roles runs once: it is exactly as fast as itself.
    distinct = [pick for n, pick in enumerate(picks.values()) if pick not in list(picks.values())[:n]]
    calls = [partial(bind(operation, *pick, geometry, device), *values) for pick in distinct]
    counts = [min(math.ceil(SAMPLE_S / clock.seconds(call, 1)), clock.most_calls) for call in calls]
    samples = [[] for _ in calls]
    for turn in range(ROUNDS):
        for n in np.roll(range(len(calls)), turn):
            samples[n].append(clock.seconds(calls[n], counts[n]))
    return {role: float(np.quantile(samples[distinct.index(pick)], clock.quantile)) for role, pick in picks.items()}


def measure(built_in, operation, geometries, options):
    """Gives the device, the seconds of tuning, and for each geometry that our own solvers cover its picks and times."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WARPTUNE_CACHE_DIR"], db, started = f"{folder}/cache", Path(folder, "db"), time.perf_counter()
        result = wt.tune(operation, shapes=geometries, db=db, device=options.device, budget=options.budget, ranks=1)
        tuning_s = time.perf_counter() - started
        for group in result.failures:
            warn(f"{operation.name}, {group.solver}: {group.count} {group.status}: {group.cause} ({group.example})")
        cases = [(entry.geometry, contestants(PerfDb.open(db), entry)) for entry in result.selected]
        cases = [(geometry, picks) for geometry, picks in cases if "best" in picks]
        if len(cases) < len(geometries):
            warn(f"{operation.name}: our own solvers have no working config for {len(geometries) - len(cases)} shapes")
        if not cases:
            return "", tuning_s, []
        # In a process of its own, which can be pinned and which gives the GPU's memory back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            times = pool.submit(retime, built_in, operation.name, result.ranks[0], cases).result()
    return result.ranks[0].device, tuning_s, [(*case, seconds) for case, seconds in zip(cases, times, strict=True)]


def speed_up(results, rival):
    gains = [seconds[rival] / seconds["best"] for _, _, seconds in results if rival in seconds]
    if not gains:
        return "-"
    return f"{statistics.geometric_mean(gains):.2f}x" + (f" (of {len(gains)})" if len(gains) < len(results) else "")


def typical_rate(operation, results):
    """In points if it has them, else in flops if it does at least one for each byte, else in bytes."""
    works = [(operation.work_of(wt.Values(geometry)), seconds["best"]) for geometry, _, seconds in results]
    if any(work.points for work, _ in works):
        amount, unit = "points", "GPts/s"
    elif any(work.flops >= work.bytes for work, _ in works):
        amount, unit = "flops", "GFLOP/s"
    else:
        amount, unit = "bytes", "GB/s"
    rate = statistics.median(getattr(work, amount) / seconds / 1e9 for work, seconds in works)
    return f"{rate:,.0f} {unit}" if rate >= 100 else f"{rate:.3g} {unit}"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def warn(text):
    print(text, file=sys.stderr)


def report(built_in, options):
    for operation, shapes in make_workload(load_spec(built_in), options.shapes)[0].items():
        device, tuning_s, results = measure(built_in, operation, [shape.geometry for shape in shapes], options)
        rows = [((operation.name, device, len(results), f"{tuning_s:.0f} s"), results)] if results else []
        for geometry, picks, seconds in results if options.each else ():
            solver, config = picks["best"]
            rows.append(((as_text(geometry), f"{solver} {as_text(config)}", 1, ""), [(geometry, picks, seconds)]))
        for cells, some in rows:
            print_row(*cells, speed_up(some, "default"), speed_up(some, "library"), typical_rate(operation, some))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("built_ins", nargs="*", metavar="BUILT-IN", help=f"default: {', '.join(NAMES)}")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--budget", type=int, help="trials for each shape")
    parser.add_argument("--shapes", action="append", default=[], help="a file, or k=v,...; default: the built-in's")
    parser.add_argument("--each", action="store_true", help="also a row for each shape, with its best config")
    options = parser.parse_args()
    print_row(*HEADERS)
    print("|---" * len(HEADERS) + "|")
    try:
        for built_in in options.built_ins or NAMES:
            report(built_in, options)
    except wt.WarptuneError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
