"""The tuned `topk` against torch.topk, and its learned rule against a rule of thumb.

    python benchmarks/topk.py [--device cpu]

Two sets of geometries are tuned apart. The rule is published from the first and judged on the second, against "sort if
one row of 10,000 or more, otherwise radix select", which is given the best config of whichever it names. All times
are taken again here, in alternation, on plain normal values: on a GPU as calls back to back in CUDA graphs.

On a CPU, which has no target, `library` stands for the sort and `filter` for radix select. torch gets one thread, as
`filter` has, and NumPy stands in if it is missing. Status 1 if a GPU misses a target.
"""

import argparse
import importlib.util
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import warptune as wt
from warptune.kernels import bind
from warptune.storage.perfdb import PerfDb
from warptune.storage.publishing import prepare
from warptune.tasks.builtins.topk import topk
from warptune.tasks.devices import cpu_device, cuda_devices
from warptune.tasks.values import as_key, from_key

TARGET = 2.0
SAMPLES, SAMPLE_US, MOST_CALLS = 9, 1000, 100
FITTED = [
    *((1, length, k) for length in (3000, 30_000, 300_000, 10_000_000) for k in (10, 1000)),
    *((16, length, k) for length in (2048, 32_768, 524_288) for k in (8, 256)),
    *((256, length, k) for length in (512, 16_384) for k in (4, 128)),
    *((4096, length, k) for length in (256, 2048) for k in (8, 64)),
]
HELD_OUT = [
    *((1, 10_000, 10), (1, 100_000, 500), (1, 1_000_000, 100), (4, 5000, 20), (8, 1_000_000, 10), (32, 50_257, 200)),
    *((64, 128_256, 50), (128, 1000, 5), (512, 8192, 32), (1024, 1024, 100), (2048, 384, 6)),
]


class OnCpu:
    solvers, sorts, selects = ("filter", "library"), ("library",), ("filter",)

    def __init__(self):
        self.device = cpu_device()
        self.torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
        self.peer = "torch" if self.torch else "NumPy"

    def upload(self, array):
        return array

    def download(self, array):
        return array

    def peer_call(self, x, k):
        """A function that gives the sorted values first."""
        if self.torch:
            self.torch.set_num_threads(1)
            return partial(self.torch.topk, self.torch.from_numpy(x), k, sorted=True)
        return partial(numpy_topk, x, k)

    def repeated(self, call, count, is_peer):
        return lambda: [call() for _ in range(count)]

    def elapsed_us(self, run):
        started = time.perf_counter()
        run()
        return 1e6 * (time.perf_counter() - started)


class OnGpu:
    solvers, sorts = ("sort", "single_block", "multi_block", "warp"), ("sort",)
    selects, peer = ("single_block", "multi_block"), "torch"

    def __init__(self):
        import cupy
        import torch

        self.cupy, self.torch, self.device = cupy, torch, cuda_devices()[0]
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        torch.cuda.set_stream(torch.cuda.ExternalStream(self.stream.ptr))

    def upload(self, array):
        return self.cupy.asarray(array)

    def download(self, array):
        return self.cupy.asnumpy(array)

    def peer_call(self, x, k):
        return partial(self.torch.topk, self.torch.from_numpy(x).cuda(), k, sorted=True)

    def repeated(self, call, count, is_peer):
        """Each library captures its own calls, so that its allocator keeps their memory for the graph."""
        if is_peer:
            graph = self.torch.cuda.CUDAGraph()
            graph.capture_begin()
        else:
            self.stream.begin_capture()
        for _ in range(count):
            call()
        if is_peer:
            graph.capture_end()
            return graph.replay
        return partial(self.stream.end_capture().launch, self.stream)

    def elapsed_us(self, run):
        start, end = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        run()  # warms the caches, and keeps the GPU busy while the rest is queued
        start.record(self.stream)
        run()
        end.record(self.stream)
        end.synchronize()
        return 1000 * self.cupy.cuda.get_elapsed_time(start, end)


def numpy_topk(x, k):
    places = np.argpartition(x, -k, axis=1)[:, -k:]
    places = np.take_along_axis(places, np.argsort(np.take_along_axis(x, places, axis=1))[:, ::-1], axis=1)
    return np.take_along_axis(x, places, axis=1), places


def tune(host, kind, sizes, db):
    shapes = [{"rows": rows, "length": length, "k": k} for rows, length, k in sizes]
    result = wt.tune("topk", shapes=shapes, solvers=host.solvers, db=db, device=kind, strategy="exhaustive")
    for group in result.failures:
        print(f"{group.count} trials of {group.solver} failed ({group.status}): {group.cause}, as in {group.example}")
    if result.unsolved:
        sys.exit(f"No working config: {result.unsolved}")
    return sorted(result.selected, key=lambda entry: [entry.geometry[name] for name in ("rows", "length", "k")])


def retime(host, geometry, picks):
    """Microseconds of the peer, and of each pick: a solver and a config's key. Each must agree with the peer."""
    g = wt.Values(geometry)
    x = np.random.default_rng(0).standard_normal((g.rows, g.length), np.float32)
    calls, on_device = {"peer": host.peer_call(x, g.k)}, host.upload(x)
    expected = {"values": np.array(calls["peer"]()[0].tolist(), np.float32)}
    for solver, config in set(picks):
        values, indices = (host.upload(np.zeros((g.rows, g.k), dtype)) for dtype in (np.float32, np.int64))
        kernel = bind(topk, solver, from_key(config), geometry, host.device)
        calls[solver, config] = partial(kernel, values, indices, on_device, g.rows, g.length, g.k, 1)
        calls[solver, config]()
        if fault := topk.check(
            g, {"x": x, "values": host.download(values), "indices": host.download(indices)}, expected
        ):
            sys.exit(f"{solver} {config} disagrees with {host.peer} on {geometry}: {fault}")
    runs = {name: sized_run(host, call, name == "peer") for name, call in calls.items()}
    samples = [[host.elapsed_us(run) / count for run, count in runs.values()] for _ in range(SAMPLES)]
    return dict(zip(runs, map(statistics.median, zip(*samples, strict=True)), strict=True))


def sized_run(host, call, is_peer):
    count = max(1, min(MOST_CALLS, int(SAMPLE_US / host.elapsed_us(host.repeated(call, 1, is_peer)))))
    return host.repeated(call, count, is_peer), count


def best_of_each_solver(trials, geometry):
    timed = (trial for trial in trials if trial.time_us and trial.geometry == as_key(geometry))
    return {one.solver: (one.solver, one.config) for one in sorted(timed, key=lambda one: -one.time_us)}


def speed_up(host, entry, times, rest=""):
    ours, size = times[entry.solver, as_key(entry.config)], "{rows} x {length}, k={k}".format_map(entry.geometry)
    print(f"{size:26}{entry.solver:14}{ours:10.1f}{times['peer']:10.1f}{times['peer'] / ours:8.2f}{rest}", flush=True)
    return times["peer"] / ours


def judge(host, entry, trials, table):
    """The speed-up over the peer, and the shares of time that the learned rule and the rule of thumb lose."""
    geometry, best = entry.geometry, best_of_each_solver(trials, entry.geometry)
    answer = table.select("topk", **geometry)
    if answer.match != "predicted":
        sys.exit(f"The rule predicts nothing for {geometry}: {answer.why}")
    learned = (answer.solver, as_key(answer.config))
    picks = [(entry.solver, as_key(entry.config)), learned, *best.values()]
    times = retime(host, geometry, picks)
    named = host.sorts if geometry["rows"] == 1 and geometry["length"] >= 10_000 else host.selects
    by_thumb = min((best[solver] for solver in named if solver in best), key=times.get)
    losses = [1 - min(map(times.get, picks)) / times[pick] for pick in (learned, by_thumb)]
    rest = f"   {learned[0]:13}{losses[0]:4.0%}   {by_thumb[0]:13}{losses[1]:4.0%}"
    return speed_up(host, entry, times, rest), *losses


def measure(kind, folder):
    host_type = OnGpu if kind == "cuda" else OnCpu
    fitted = tune(host_type, kind, FITTED, folder / "fitted")
    held_out = tune(host_type, kind, HELD_OUT, folder / "held-out")
    prepare(PerfDb.open(folder / "fitted"), folder / "tuned.json").write()
    table, trials = wt.load(folder / "tuned.json", topk, device=kind), list(PerfDb.open(folder / "held-out").trials())

    host = host_type()  # only now, so that the ranks had the GPU to themselves
    print(f"{host.device.id}\n{'':26}{'winner':14}{'us':>10}{host.peer:>10}{'ratio':>8}   {'learned':20}rule of thumb")
    ratios = [speed_up(host, one, retime(host, one.geometry, [(one.solver, as_key(one.config))])) for one in fitted]
    more_ratios, *losses = zip(*(judge(host, entry, trials, table) for entry in held_out), strict=True)
    ratio, (learned, by_thumb) = statistics.geometric_mean([*ratios, *more_ratios]), map(statistics.fmean, losses)
    print(f"{ratio:.2f} times as fast as {host.peer}, as a geometric mean of {len(fitted) + len(held_out)} geometries")
    print(f"On {len(held_out)} held out, the learned rule loses {learned:.1%}, and the rule of thumb {by_thumb:.1%}")
    return ratio >= TARGET and learned < by_thumb


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    kind = parser.parse_args().device
    if kind == "cuda" and not (cuda_devices() and importlib.util.find_spec("torch")):
        sys.exit("This needs an NVIDIA GPU and PyTorch. Without them, give --device cpu.")
    with tempfile.TemporaryDirectory() as folder:
        is_missed = not measure(kind, Path(folder)) and kind == "cuda"
    if is_missed:
        print(f"missed: {TARGET:g} times as fast, and less lost than by the rule of thumb")
    return is_missed


if __name__ == "__main__":
    sys.exit(main())
