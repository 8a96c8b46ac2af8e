"""warptune and Devito's own autotuner, on the block sizes of one operator (examples/devito).

    python benchmarks/against_devito.py [--size 256] [--order 8] [--budget N]

Each tuner runs once, in new processes and with nothing compiled. Its whole time includes importing Devito and
compiling the operator, and for warptune also starting Ray, the reference, and checking every config's result.
The picks are then timed in alternation, through `Operator.apply` and by Devito's own timer.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import warptune as wt
from warptune.tasks.machine import physical_cores, pin_process

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "devito"
sys.path.insert(0, str(EXAMPLE))
import propagator  # noqa: E402
import spec  # noqa: E402

ROUNDS = 21
PAGE = 4096


@dataclass(frozen=True)
class Pick:
    block_sizes: dict
    configs: int = 0
    whole_s: float = 0.0
    measuring_s: float = 0.0


def apart(function, *arguments):
    """In a new process, with a new temporary folder: that is where Devito keeps what it compiles."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), move_in, (folder,)) as pool,
    ):
        return pool.submit(function, *arguments).result()


def move_in(folder):
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    os.environ["DEVITO_LOGGING"] = "ERROR"


def with_warptune(geometry, budget):
    started = time.perf_counter()
    result = wt.tune(EXAMPLE / "spec.py", shapes=[geometry], budget=budget, db=Path(tempfile.gettempdir(), "db"))
    whole_s = time.perf_counter() - started
    if result.failures or not result.selected:
        sys.exit(f"warptune failed: {result.failures or result.unsolved}")
    sizes = spec.block_sizes(wt.Values(geometry), wt.Values(result.selected[0].config))
    sections = result.ranks[0].sections
    return Pick(sizes, result.measured, whole_s, sections["timing"] + sections["finals"])


def with_devito(geometry, level):
    started = time.perf_counter()
    model, arrays = set_up(geometry)
    searching = time.perf_counter()
    model.arguments(**arrays, autotune=(level, "preemptive"))
    ended, summary = time.perf_counter(), model.operator._state["autotuning"][-1]
    sizes = {name: int(size) for name, size in summary["tuned"].items() if name.endswith("_size")}
    return Pick(sizes, summary["runs"], ended - started, ended - searching)


def set_up(geometry):
    """The compiled operator and its arrays, on the cores that warptune's rank has."""
    cpus = tuple(core[0] for core in physical_cores())
    pin_process(cpus)
    os.environ["OMP_NUM_THREADS"] = str(len(cpus))
    g = wt.Values(geometry)
    model = propagator.Propagator((g.nx, g.ny, g.nz), g.order)
    assert model.operator.cfunction
    return model, {name: aligned(array) for name, array in spec.arguments(g, np.random.default_rng(0)).items()}


def aligned(array):
    """Devito's code counts on it."""
    memory = np.empty(array.nbytes + PAGE, np.uint8)
    copy = memory[-memory.ctypes.data % PAGE :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def retime(geometry, all_sizes):
    """For each block shape, its seconds in every round."""
    model, arrays = set_up(geometry)
    samples = [[] for _ in all_sizes]
    for turn in range(ROUNDS + 1):
        for index in np.roll(range(len(all_sizes)), turn):
            summary = model.operator.apply(
                **arrays, **all_sizes[index], dt=propagator.DT, time_m=1, time_M=propagator.STEPS
            )
            samples[index].append(sum(summary.timings.values()))
    return [times[1:] for times in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=256, help="points along each axis, 16 or more")
    parser.add_argument("--order", type=int, default=8, choices=list(spec.WEIGHTS))
    parser.add_argument("--budget", type=int, help="most configs that warptune tries")
    options = parser.parse_args()
    if options.size < 16:
        parser.error("--size must be at least 16, Devito's default block size")
    geometry = {**dict.fromkeys(("nx", "ny", "nz"), options.size), "order": options.order}
    g = wt.Values(geometry)
    picks = {
        "none": Pick(spec.block_sizes(g, wt.Values(spec.acoustic.solvers[0].default))),
        **{f"Devito, {level}": apart(with_devito, geometry, level) for level in ("basic", "aggressive")},
        "warptune": apart(with_warptune, geometry, options.budget),
    }
    samples = apart(retime, geometry, [pick.block_sizes for pick in picks.values()])

    print("| Tuner | Configs | Whole time, s | Measuring, s | Block | GPts/s | Speed-up (quartiles) |")
    print("|---|---|---|---|---|---|---|")
    for (name, pick), times in zip(picks.items(), samples, strict=True):
        low, gain, high = statistics.quantiles(np.divide(samples[0], times))
        block = " x ".join(str(size) for _, size in sorted(pick.block_sizes.items()))
        rate = spec.acoustic.work(g).points / statistics.median(times) / 1e9
        cost = f"{pick.configs} | {pick.whole_s:.1f} | {pick.measuring_s:.1f}"
        print(f"| {name} | {cost} | {block} | {rate:.3g} | {gain:.2f}x ({low:.2f}-{high:.2f}) |")


if __name__ == "__main__":
    main()
