"""The built-in gemm's OpenCL kernel on 8 geometries: a spec for warptune, and as a script, Kernel Tuner's run.

Kernel Tuner's defaults apply: 7 timed launches, and a check of every output. It prints a JSON line for each geometry.
"""

import dataclasses
import itertools
import json
import os

import numpy as np

import warptune as wt
from warptune.tasks.builtins.gemm import portable, problem

SIZES = [(128, 128, 128), (256, 256, 256), (320, 320, 320), (384, 128, 512)]
SIZES += [(512, 128, 256), (128, 384, 256), (150, 250, 350), (512, 512, 64)]
PARAMS = {"tile_m": [32, 64, 128], "tile_n": [32, 64], "tile_k": [8, 16, 32], "thread_m": [4, 8], "thread_n": [4]}
if os.environ.get("SMALL_WORKLOADS"):
    SIZES, PARAMS = SIZES[:2], PARAMS | {"tile_m": [32], "tile_n": [32], "tile_k": [16]}
SHAPES = [dict(zip("mnk", size, strict=True)) for size in SIZES]
SOURCE = portable.solver.folder / "portable.cl"

solver = dataclasses.replace(portable.solver, source=SOURCE, params=PARAMS, valid=None)
gemm = wt.Operation(
    name="gemm",
    fields={"m": int, "n": int, "k": int, "a_t": False, "b_t": False, "batch": 1, "dtype": "float32"},
    arguments=problem.arguments,
    reference=problem.reference,
    shapes=SHAPES,
    solvers=[solver],
)


def inputs(shape):
    """The whole geometry, the kernel's arguments, and the right result."""
    g = wt.Values({**shape, "a_t": False, "b_t": False, "batch": 1, "dtype": "float32"})
    arguments = problem.arguments(g, np.random.default_rng(0))
    expected = problem.reference(g, arguments)["out"]
    return g, list((arguments | {"out": np.zeros_like(expected)}).values()), expected


def source_for(g, config=()):
    macros = solver.defines(g) | dict(config)
    return "".join(f"#define {name} {int(value)}\n" for name, value in macros.items()) + SOURCE.read_text()


def tune_with_kernel_tuner(shape):
    import kernel_tuner

    g, arguments, expected = inputs(shape)
    configs = [wt.Values(dict(zip(PARAMS, values, strict=True))) for values in itertools.product(*PARAMS.values())]
    xs, ys = (sorted(set(sizes)) for sizes in zip(*map(portable.group, configs), strict=True))
    results, _ = kernel_tuner.tune_kernel(
        "portable",
        source_for(g),
        (g.m, g.n),
        arguments,
        PARAMS | {"block_size_x": xs, "block_size_y": ys},
        grid_div_x=["tile_m"],
        grid_div_y=["tile_n"],
        restrictions=["block_size_x * thread_m == tile_m", "block_size_y * thread_n == tile_n"],
        answer=[expected] + [None] * (len(arguments) - 1),
        atol=1e-3,
        lang="OpenCL",
        quiet=True,
    )
    best = min(results, key=lambda result: result["time"])
    return {"geometry": shape, "trials": len(results), "config": {name: int(best[name]) for name in PARAMS}}


if __name__ == "__main__":
    for shape in SHAPES:
        print(json.dumps(tune_with_kernel_tuner(shape)), flush=True)
