"""Shapes and configs of the built-in gemm, for its tests on the CPU and on a GPU."""

import copy
import shutil
from pathlib import Path

from support import builtins
from warptune.tasks.builtins.gemm import gemm

NN, NT, TN, TT = ({"a_t": a_t, "b_t": b_t} for a_t in (False, True) for b_t in (False, True))
# Each list shares one binary: its sizes allow vectors of the same width.
ODD = [(1, 1, 1, 1), (37, 13, 67, 2), (131, 1, 5, 1), (1, 131, 3, 3), (17, 19, 331, 1)]
EVEN = [(2, 2, 2, 1), (38, 18, 134, 2)]
ALIGNED = [(8, 8, 8, 1), (136, 24, 200, 2), (1096, 8, 16, 1)]

# The solver, its parameters' values, what the shapes share, and their m, n, k and batch.
CUDA_CASES = [
    ("tiled", (64, 64, 16, 4, 4, 1), NN, ODD),
    ("tiled", (128, 128, 8, 8, 8, 3), NN, ALIGNED[1:2]),
    ("tiled", (32, 16, 8, 4, 2, 32), TT, [(38, 18, 334, 2), (582, 6, 258, 1)]),
    ("tiled", (32, 16, 32, 2, 2, 1), TN, [*ALIGNED, (1096, 40, 8, 1)]),
    ("tiled", (128, 64, 8, 16, 8, 1), NT, ALIGNED),
    ("skinny", (256, 8, 4, 1), NN, [(4, 3, 1, 1), (132, 3, 67, 2), (36, 3, 1031, 1)]),
    ("skinny", (128, 32, 8, 3), NN | {"dtype": "bfloat16"}, [(264, 4, 200, 2)]),
    ("skinny", (256, 4, 4, 2), TT | {"dtype": "float16"}, [(37, 2, 1032, 2), (3, 2, 520, 1)]),
    ("skinny", (128, 2, 4, 1), NN, [(5, 37, 67, 2), (5, 7, 1, 1)]),
    ("skinny", (128, 16, 4, 1), TT, [(1, 38, 134, 2)]),
    ("tensor_cores", (64, 64, 32, 32, 32, 3, 1), NN | {"dtype": "float16"}, ODD),
    ("tensor_cores", (64, 32, 32, 32, 16, 4, 1), TN | {"dtype": "bfloat16"}, ALIGNED),
    ("tensor_cores", (32, 16, 64, 16, 16, 3, 1), NT | {"dtype": "bfloat16"}, EVEN),
    ("tensor_cores", (64, 64, 32, 64, 32, 3, 2), TT | {"dtype": "float16"}, [(37, 68, 228, 2)]),
]


def shapes_of(sizes, shared):
    return [dict(zip(("m", "n", "k", "batch"), one, strict=True)) | shared for one in sizes]


def config_of(name, values):
    return dict(zip(builtins.solver_of(gemm, name).params, values, strict=True))


def unpruned(name):
    """The solver without its `valid`, which keeps large tiles and split-K away from shapes that are quick to test."""
    solver = copy.copy(builtins.solver_of(gemm, name))
    solver.valid = None
    return solver


def emulated(name, folder):
    """`unpruned`, from a copy of its sources in which the PTX instructions are emulated."""
    solver = unpruned(name)
    solver.folder = Path(shutil.copytree(solver.folder, folder / "gemm", ignore=shutil.ignore_patterns("*.py*")))
    shutil.copy(Path(__file__).with_name("gemm_ptx_on_cpu.cuh"), solver.folder / "ptx.cuh")
    return solver
