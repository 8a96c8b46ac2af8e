"""For the tests of AMD's GPUs."""

import pytest

import warptune as wt
from support import conv_cases as conv_shapes
from support.gemm_cases import CUDA_CASES as GEMM_CASES
from support.gemm_cases import config_of, shapes_of, unpruned
from support.topk_rows import HARD, both_ways
from warptune.tasks.builtins.conv import conv
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.builtins.memory import fill, reduce, saxpy
from warptune.tasks.builtins.stencil import stencil
from warptune.tasks.platforms.hip import rocm

needs_hiprtc = pytest.mark.skipif(not rocm.library_path("hiprtc"), reason="needs hiprtc")
SMALL_GPU = wt.Device("hip", "gfx942_6", "gfx942", 6)

_ROWS = both_ways([(1, 1), (37, 32), (385, 7)])
_GRIDS = [{"nx": nx, "ny": ny, "nz": nz, "order": 8} for nx, ny, nz in [(37, 11, 19), (72, 17, 2)]]
_LENGTHS = [{"n": n, "dtype": "int64"} for n in (3, 4099, 100_003)]
_GEMM = [case for case in GEMM_CASES if "dtype" not in case[2]]
# An operation, a solver, shapes and a config: every built-in wt.Cuda that applies, and each use of a warp's lanes.
CASES = [
    *(
        (gemm, unpruned(name), shapes_of(sizes, shared), config_of(name, values))
        for name, values, shared, sizes in [_GEMM[0], *_GEMM[5:7]]
    ),
    (conv, "direct", [conv_shapes.GROUPED | conv_shapes.WEIGHTS], {"chunk": 4}),
    (conv, "implicit_gemm", [conv_shapes.STRIDED | conv_shapes.HALF], {"tile_m": 32, "tile_n": 32}),
    (conv, "pointwise", [conv_shapes.POINTWISE | conv_shapes.WEIGHTS | conv_shapes.NHWC], {}),
    (conv, "depthwise", [conv_shapes.DEPTHWISE | conv_shapes.WEIGHTS], {}),
    (HARD, "sort", _ROWS, {"threads": 128, "items": 3}),
    (HARD, "single_block", _ROWS + both_ways([(2311, 50)]), {"threads": 128, "items": 3}),
    (HARD, "multi_block", both_ways([(4099, 50)]), {"threads": 256, "items": 1}),
    (HARD, "warp", _ROWS + both_ways([(331, 1), (331, 32)], 13), {"warps": 4, "items": 2}),
    (stencil, "pointwise", _GRIDS, {}),
    (stencil, "streaming", _GRIDS, {"block_x": 32, "block_y": 8, "block_z": 0}),
    *((operation, "packed", _LENGTHS, {}) for operation in (fill, reduce, saxpy)),
]
each_case = pytest.mark.parametrize(
    ("operation", "solver", "shapes", "config"),
    CASES,
    ids=[f"{operation.name}-{getattr(solver, 'name', solver)}" for operation, solver, *_ in CASES],
)
