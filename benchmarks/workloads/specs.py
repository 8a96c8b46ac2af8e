"""The workloads as warptune specs. WORKLOAD names the one to tune: `WORKLOAD=sgemm warptune tune specs.py`."""

import math
import os

import numpy as np
import sizes

import warptune as wt


def operation(name):
    workload = sizes.load(name)
    restrictions = compile(" and ".join(f"({rule})" for rule in workload.RESTRICTIONS), name, "eval")
    is_in_place, is_cuda = name == "stencil", hasattr(workload, "GRID_DIV")

    def arguments(g, rng):
        first, *rest = workload.arguments(g, rng)
        result = first if is_in_place else wt.Out(first.shape, first.dtype)
        return {"result": result} | {f"argument{n}": value for n, value in enumerate(rest, 1)}

    def gpu_reference(g, a):
        import cupy

        return {"result": workload.reference(g, cupy, *a.values())}

    def launch(g, c):
        tiles = (math.prod(c[name] for name in names) for names in workload.GRID_DIV)
        grid = [-(-size // tile) for size, tile in zip(workload.problem_size(g), tiles, strict=True)]
        return wt.Launch(grid=grid, block=(c.block_size_x, c.block_size_y))

    common = {"name": name, "entry": name, "params": workload.PARAMS, "valid": lambda g, c: eval(restrictions, {}, c)}
    if is_cuda:
        default = {"block_size_x": 32, "block_size_y": 8}
        solver = wt.Cuda(source=f"{name}.cu", launch=launch, defines=workload.defines, default=default, **common)
    else:
        solver = wt.C(source=f"{name}.c", default={"tile_m": 4, "tile_n": 2, "lanes": 8}, **common)
    return wt.Operation(
        name=name,
        fields=dict.fromkeys(workload.GEOMETRIES[0], int),
        arguments=arguments,
        reference=lambda g, a: {"result": workload.reference(g, np, *a.values())},
        gpu_reference=gpu_reference,
        shapes=workload.GEOMETRIES,
        solvers=[solver],
    )


if "WORKLOAD" in os.environ:
    chosen = operation(os.environ["WORKLOAD"])
