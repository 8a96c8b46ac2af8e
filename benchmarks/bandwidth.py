"""The tuned `memory` and `stencil` against the bandwidth of PyTorch's saxpy.

    python benchmarks/bandwidth.py [--device cpu] [--small]

Our own solvers are tuned, and each winner is timed again here, in alternation with the saxpy on 1 GiB of float32, by
the clocks of retiming.py. `stencil` counts 16 bytes a point.

On a CPU, which has no target, the arrays are smaller. Without torch, saxpy's `library` stands in, and meets no target.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from typing import NamedTuple

import numpy as np
import retiming
import targets

import warptune as wt
from warptune.kernels import bind
from warptune.tasks.builtins import memory
from warptune.tasks.builtins.stencil import stencil
from warptune.tasks.core.values import as_text

TARGETS = {"memory": 0.95, "stencil": 0.70}
OPERATIONS = {operation.name: operation for operation in (memory.fill, memory.saxpy, memory.reduce, stencil)}


class Plan(NamedTuple):
    small_bytes: int
    large_bytes: int
    grid: int
    solvers: tuple[str, ...]
    budget: int | None
    dtypes: tuple[str, ...] = ("int32", "int64", "float32", "float64")


PLANS = {
    "cuda": Plan(256 << 20, 1 << 30, 512, ("packed", "pointwise", "streaming"), None),
    "cpu": Plan(8 << 20, 32 << 20, 96, ("loop", "blocked"), 4),
}
SMALL = {"small_bytes": 4096, "large_bytes": 8192, "grid": 12, "budget": 1, "dtypes": ("float32",)}


def tune(plan, kind):
    """The large size only with one dtype of each width, since setting those up is most of the time."""
    sizes = [(plan.small_bytes, dtype) for dtype in plan.dtypes]
    sizes += [(plan.large_bytes, dtype) for dtype in ("float32", "int64") if dtype in plan.dtypes]
    shapes = [{"n": size // np.dtype(dtype).itemsize, "dtype": dtype} for size, dtype in sizes]
    shapes.append({"nx": plan.grid, "ny": plan.grid, "nz": plan.grid, "order": 8})
    with tempfile.TemporaryDirectory() as folder:
        options = {"solvers": plan.solvers, "budget": plan.budget, "db": f"{folder}/db", "device": kind}
        result = wt.tune(list(OPERATIONS.values()), shapes=shapes, **options)
    if result.unsolved or result.failures:
        sys.exit(f"Tuning failed: {[*result.unsolved, *result.failures]}")
    return result.selected


def peer_saxpy(torch, clock, size):
    """On arrays of `size` bytes."""
    if torch is None:
        geometry = {"n": size // 4, "dtype": "float32"}
        return partial(
            bind(memory.saxpy, "library", {}, geometry, clock.device), *clock.arguments(memory.saxpy, geometry)
        )
    x, y = (torch.rand(size // 4, device=clock.device.kind) for _ in range(2))
    return partial(y.add_, x, alpha=2)


def measure(plan, kind):
    torch, entries = retiming.import_torch(kind), tune(plan, kind)
    clock, peer = retiming.clock_for(kind), "torch" if torch else "library"  # only now: the ranks need the GPU alone
    saxpy, shares = peer_saxpy(torch, clock, plan.large_bytes), {name: [] for name in TARGETS}
    print(f"{clock.device.id}\n{'GB/s':>48}{peer:>8}{'share':>7}")
    for entry in entries:
        operation = OPERATIONS[entry.operation]
        kernel = bind(operation, entry.solver, entry.config, entry.geometry, clock.device)
        our_us, their_us = clock.times_us([partial(kernel, *clock.arguments(operation, entry.geometry)), saxpy])
        ours = operation.work_of(wt.Values(entry.geometry)).bytes / our_us / 1e3
        theirs = 3 * plan.large_bytes / their_us / 1e3
        shares["stencil" if entry.operation == "stencil" else "memory"].append(ours / theirs)
        case, config = f"{entry.operation} {as_text(entry.geometry)}", f"{entry.solver} {as_text(entry.config)}"
        print(f"{case:40}{ours:8,.1f}{theirs:8,.1f}{ours / theirs:7.0%}  {config}", flush=True)
    for name, found in shares.items():
        share = statistics.geometric_mean(found)
        figure = f"{name}: {share:.1%} of the bandwidth of {peer}'s saxpy, and {min(found):.1%} at worst"
        if kind == "cuda":
            targets.report(torch and share >= TARGETS[name], figure, f"{TARGETS[name]:.0%} of torch's")
        else:
            print(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(PLANS), default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try this script")
    options = parser.parse_args()
    measure(PLANS[options.device]._replace(**(SMALL if options.small else {})), options.device)


if __name__ == "__main__":
    main()
