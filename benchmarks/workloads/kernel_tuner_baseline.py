"""Tune a workload with Kernel Tuner, one geometry after another, as its users do.

    python kernel_tuner_baseline.py sgemm [--strategy genetic_algorithm --evals 200] [--geometries 2]

Prints one JSON line per geometry: wall time, where it went, and the chosen config.
Kernel Tuner's own defaults apply: 7 timed launches, a check of every output.
"""

import argparse
import json
import time
from pathlib import Path

import cupy
import kernel_tuner
import numpy as np
import sizes


def with_whole_uuid(ordinal, properties_of=cupy.cuda.runtime.getDeviceProperties):
    """CuPy ends a GPU's UUID at its first zero byte, and Kernel Tuner 1.5.0 refuses one that is not 16 bytes long."""
    properties = properties_of(ordinal)
    return properties | {"uuid": properties["uuid"].ljust(16, b"\0")[:16]}


def tune(workload, geometry, strategy, evals):
    arguments = workload.arguments(geometry, np.random.default_rng(0))
    on_gpu = [cupy.asarray(a) if a.ndim else a for a in arguments]
    expected = np.ascontiguousarray(workload.reference(geometry, cupy, *on_gpu).get(), np.float32)
    source = Path(workload.__file__).with_suffix(".cu").read_text()
    header = "".join(f"#define {k} {v}\n" for k, v in workload.defines(geometry).items())
    started = time.perf_counter()
    results, _ = kernel_tuner.tune_kernel(
        workload.__name__,
        header + source,
        workload.problem_size(geometry),
        arguments,
        workload.PARAMS,
        **{f"grid_div_{axis}": names for axis, names in zip("xyz", workload.GRID_DIV, strict=False)},
        restrictions=workload.RESTRICTIONS,
        answer=[expected] + [None] * (len(arguments) - 1),
        atol=1e-2,
        lang="cupy",
        quiet=True,
        strategy=strategy,
        strategy_options={"max_fevals": evals} if evals else None,
    )
    wall = time.perf_counter() - started
    best = min((r for r in results if isinstance(r.get("time"), float)), key=lambda r: r["time"])
    spent = {
        f"{part}_s": round(sum(r.get(f"{part}_time", 0) for r in results) / 1e3, 2)
        for part in ("compile", "verification", "benchmark")
    }
    return {
        "geometry": geometry,
        "trials": len(results),
        "wall_s": round(wall, 2),
        **spent,
        "reported_us": round(best["time"] * 1e3, 2),
        "config": {k: int(best[k]) for k in workload.PARAMS},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    parser.add_argument("--strategy", default="brute_force")
    parser.add_argument("--evals", type=int)
    parser.add_argument("--geometries", type=int)
    options = parser.parse_args()
    cupy.cuda.runtime.getDeviceProperties = with_whole_uuid
    module = sizes.load(options.workload)
    for g in module.GEOMETRIES[: options.geometries]:
        print(json.dumps(tune(module, g, options.strategy, options.evals)), flush=True)
