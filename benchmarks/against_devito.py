"""warptune and Devito's own autotuner, on the block sizes of one operator (examples/devito).

    python benchmarks/against_devito.py [--grid NX NY NZ]... [--order 8] [--budget N]

Whether other blocks than Devito's own pay depends on the grid and the CPU's caches. Try also 96 96 2048.
Each tuner runs once on each, in new processes and with nothing compiled. Its whole time includes importing Devito
and compiling the operator, and for warptune also starting Ray, the reference, and checking every config's result.
The picks are then timed in alternation, through `Operator.apply` and by Devito's own timer.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import retiming

import warptune as wt
from warptune.tasks.core.host import physical_cores

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "devito"
sys.path.insert(0, str(EXAMPLE))
import propagator  # noqa: E402
import spec  # noqa: E402

GRIDS = [(256, 256, 256), (640, 640, 32)]


@dataclass(frozen=True)
class Pick:
    block_sizes: dict
    configs: int = 0
    whole_s: float = 0.0
    measuring_s: float = 0.0


def afresh(function, *arguments):
    """In a new process, with a new temporary folder: that is where Devito keeps what it compiles."""
    with tempfile.TemporaryDirectory() as folder:
        return retiming.apart(call_in, folder, function, *arguments)


def call_in(folder, function, *arguments):
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    os.environ["DEVITO_LOGGING"] = "ERROR"
    return function(*arguments)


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
    retiming.pin(tuple(core[0] for core in physical_cores()))
    g = wt.Values(geometry)
    model = propagator.Propagator((g.nx, g.ny, g.nz), g.order)
    assert model.operator.cfunction
    place = retiming.Cpu().place  # Devito's code counts on aligned arrays
    return model, {name: place(array) for name, array in spec.arguments(g, np.random.default_rng(0)).items()}


def retime(geometry, all_sizes):
    """For each block shape, its seconds in every round but a first, which warms up."""
    model, arrays = set_up(geometry)

    def seconds(sizes):
        summary = model.operator.apply(**arrays, **sizes, dt=propagator.DT, time_m=1, time_M=propagator.STEPS)
        return sum(summary.timings.values())

    samples = retiming.alternate([partial(seconds, sizes) for sizes in all_sizes], 1 + retiming.Cpu.rounds)
    return [times[1:] for times in samples]


def compare(geometry, budget):
    g = wt.Values(geometry)
    picks = {
        "none": Pick(spec.block_sizes(g, wt.Values(spec.acoustic.solvers[0].default))),
        **{f"Devito, {level}": afresh(with_devito, geometry, level) for level in ("basic", "aggressive")},
        "warptune": afresh(with_warptune, geometry, budget),
    }
    samples = afresh(retime, geometry, [pick.block_sizes for pick in picks.values()])

    print(f"\n{g.nx} x {g.ny} x {g.nz} points, order {g.order}\n")
    print("| Tuner | Configs | Whole time, s | Measuring, s | Block | GPts/s | Speed-up (quartiles) |")
    print("|---|---|---|---|---|---|---|")
    for (name, pick), times in zip(picks.items(), samples, strict=True):
        low, gain, high = statistics.quantiles(np.divide(samples[0], times))
        block = " x ".join(str(size) for _, size in sorted(pick.block_sizes.items()))
        rate = spec.acoustic.work(g).points / statistics.median(times) / 1e9
        cost = f"{pick.configs} | {pick.whole_s:.1f} | {pick.measuring_s:.1f}"
        print(f"| {name} | {cost} | {block} | {rate:.3g} | {gain:.2f}x ({low:.2f}-{high:.2f}) |")
    ratio = picks["warptune"].whole_s / picks["Devito, aggressive"].whole_s
    low, gain, high = statistics.quantiles(np.divide(samples[-2], samples[-1]))
    print(f"\nAgainst the aggressive tuner: {ratio:.1f} times its whole time (target: 2.5 at most),", end=" ")
    print(f"and a pick {gain:.2f} times as fast ({low:.2f}-{high:.2f}).", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--grid", type=int, nargs=3, action="append", help="points along x, y and z, each 16 or more")
    parser.add_argument("--order", type=int, default=8, choices=list(spec.WEIGHTS))
    parser.add_argument("--budget", type=int, help="most configs that warptune tries")
    options = parser.parse_args()
    grids = options.grid or GRIDS
    if min(map(min, grids)) < 16:
        parser.error("--grid takes sizes of at least 16, Devito's default block size")
    for grid in grids:
        compare(dict(zip(("nx", "ny", "nz"), grid, strict=True), order=options.order), options.budget)


if __name__ == "__main__":
    main()
