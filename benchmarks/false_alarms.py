"""Counts the honest kernels that the checks reject, or charge more than they take, on the CPU.

    python benchmarks/false_alarms.py [SEEDS]

For each seed, every CPU solver of every built-in and each kernel of workloads/honest.c leads a search and holds a
final, on inputs of that seed. The exit status is 1 if any was rejected.
"""

import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import warptune as wt
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.builtins import NAMES
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.runner.messages import Batch, Job, RunnerSettings
from warptune.tasks.runner.runner import Runner
from warptune.tasks.runner.watchdog import Watchdog
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.loading import load_spec

CONV = {"n": 1, "c": 8, "h": 9, "w": 9, "k": 8, "filter_h": 3, "filter_w": 3}
SHAPES = {
    "gemm": [{"m": 35, "n": 70, "k": 48}, {"m": 512, "n": 32, "k": 512}],  # the second nearly fills an L2 cache
    "conv": [CONV, CONV | {"groups": 8}],
    "topk": [{"rows": 3, "length": 1000, "k": 10}],
    "stencil": [{"nx": 16, "ny": 16, "nz": 16, "order": 4}],
}
MEMORY_SHAPES = [{"n": 1024, "dtype": dtype} for dtype in ("int32", "float32")]


def softmax(x):
    powers = np.exp(10 * (x - x.max()))
    return powers / powers.sum()


# The inputs' length, the result's (None: in place), and the result from x and y.
HONEST = {
    "in_place": (1000, None, lambda x, y: y + x),
    "atomic": (2000, 16, lambda x, y: x.reshape(-1, 16).sum(0)),
    "threaded": (20_000, 20_000, lambda x, y: 2 * x),
    "sort_in_place": (500, None, lambda x, y: np.sort(y)),
    "sort": (500, 500, lambda x, y: np.sort(x)),
    "softmax": (1000, 1000, lambda x, y: softmax(x)),
    "long_sum": (500_000, 1, lambda x, y: x.sum()),
}


def honest(name, n, length, result):
    def arguments(g, rng):
        y = wt.Out(length, "f4") if length else rng.standard_normal(n, "f4")
        return {"y": y, "x": rng.standard_normal(n, "f4"), "n": np.int32(n)}

    return wt.Operation(
        name=name,
        fields={},
        arguments=arguments,
        reference=lambda g, a: {"y": result(a["x"].astype("f8"), a["y"])},
        solvers=[wt.C(name="c", source=Path(__file__).with_name("workloads") / "honest.c", entry=name)],
    )


def cases():
    for operation in (operation for name in NAMES if name != "moe" for operation in load_spec(name)):
        for shape in SHAPES.get(operation.name, MEMORY_SHAPES):
            yield operation, wt.Values(make_geometry(operation.fields, shape, operation.name))
    for name, case in HONEST.items():
        yield honest(name, *case), wt.Values({})


def outcomes(folder, seeds):
    """Each with the name of its kernel and its seed."""
    backend, builder, watchdog = CpuBackend(folder), LocalBuilder(folder / "builder"), Watchdog(folder / "state")
    for operation, g in cases():
        runner = Runner(backend, {operation.name: operation}, RunnerSettings(timeout_s=60), watchdog)
        for solver in operation.solvers:
            if not solver.runs_on("cpu") or solver.refusal(backend.device, g):
                continue
            build = make_build(operation, solver, backend.device)
            config, binaries = build.default, {}
            if build.is_compiled:
                binaries[solver.name] = builder.compile(build.compile_job(build.defines(g), config)).binary
            workspace = build.workspace_bytes(g, config)
            job = Job(0, solver.name, build.space.config(config), solver.name, (), False, workspace)
            for seed, final in ((seed, final) for seed in range(seeds) for final in (False, True)):
                batch = Batch(problem=0, operation=operation.name, geometry=dict(g), jobs=(job,), final=final)
                reports = list(runner.run(batch, binaries, partial(dataset_of, operation, g, seed)))
                (outcome,) = (outcome for report in reports for outcome in report.outcomes)
                yield f"{operation.name} {solver.name}", seed, outcome


def dataset_of(operation, g, seed, which):
    return make_dataset(operation, g, 2 * seed + which)


def main(seeds):
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads may share a core here, unlike on a rank
    runs, rejected, charged = Counter(), Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, seed, outcome in outcomes(Path(folder), seeds):
            runs[name] += 1
            if outcome.status != "ok" or outcome.detail:
                (charged if outcome.status == "ok" else rejected)[name] += 1
                print(f"{name}, seed {seed}: {outcome.status}: {outcome.detail}")
    print(f"{runs.total():,} runs of {len(runs)} kernels: {rejected.total()} rejected, {charged.total()} charged")
    return int(bool(rejected))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100))
