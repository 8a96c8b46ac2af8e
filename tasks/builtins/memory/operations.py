"""fill: out = value.  saxpy: y += a x.  reduce: out = the sum of x.  Each array has n elements.

Integers wrap around. The floats are whole numbers, small enough that no product or sum is ever rounded. So results
are compared exactly, and one element that is left out of a sum of 2^28 shows, in whatever order the rest are added.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

import warptune as wt

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# Overflow is undefined for C's signed integers. Unsigned ones give the same bits as NumPy's signed ones.
C_TYPES = {"int32": "unsigned", "int64": "unsigned long long", "float32": "float", "float64": "double"}
FIELDS = {"n": wt.Field(int, minimum=1), "dtype": wt.Field(str, default="float32", choices=list(C_TYPES))}
SHAPES = [
    {"n": size // np.dtype(dtype).itemsize, "dtype": dtype}
    for dtype in C_TYPES
    for size in (4 * KIB, 256 * KIB, 16 * MIB, 256 * MIB, GIB)
]
PACK_BYTES = 16  # as in packs.cuh
NUMPY_BLOCK = 1 << 15  # elements: NumPy has no axpy, and this keeps its temporary in the cache
PERIOD = 1_000_003  # a prime, so that no wrong stride lands on equal values


def array_bytes(g: wt.Values) -> int:
    return int(g.n * np.dtype(g.dtype).itemsize)


def noise(dtype: str, n: int, rng: np.random.Generator, spare_bits: int) -> Any:
    """Random whole numbers, none of them 0. As floats they can grow by `spare_bits` and stay exact.

    It repeats, since drawing a gigabyte would take longer than tuning. A period sums to 1, so long sums stay small.
    """
    limit = 2 ** (np.finfo(dtype).nmant + 1 - spare_bits) if "float" in dtype else np.iinfo(dtype).max
    half = rng.integers(1, limit, min(n, PERIOD // 2))
    period = rng.permutation(np.concatenate([half, -half, [1]])).astype(dtype)
    return np.resize(period, n)


def defines(g: wt.Values) -> dict[str, str]:
    return {"ELEMENT": C_TYPES[g.dtype]}


def tiles(g: wt.Values, c: wt.Values) -> int:
    return int(-(-array_bytes(g) // (c.threads * c.packs * PACK_BYTES)))


def elementwise(name: str) -> wt.Cuda:
    return wt.Cuda(
        name="packed",
        source=f"{name}.cu",
        entry=name,
        params={"threads": [128, 256, 512, 1024], "packs": [1, 2, 4]},
        default={"threads": 256, "packs": 2},
        defines=defines,
        launch=lambda g, c: wt.Launch(grid=tiles(g, c), block=c.threads),
    )


def loop(name: str, **params: list[Any]) -> wt.C:
    return wt.C(
        name="loop",
        source=f"{name}.c",
        entry=name,
        params={"threaded": [True, False], **params},
        defines=defines,
        valid=loop_valid,
    )


def loop_valid(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    return c.threaded or array_bytes(g) <= 64 * MIB or wt.Skip("at this size, starting threads costs nothing")


def fill_library(g: wt.Values, c: wt.Values, out: Any, value: Any, n: Any) -> None:
    out.fill(value)


fill = wt.Operation(
    name="fill",
    fields=FIELDS,
    shapes=SHAPES,
    arguments=lambda g, rng: {"out": wt.Out(g.n, g.dtype), "value": noise(g.dtype, 99, rng, 0)[0], "n": np.int64(g.n)},
    reference=lambda g, a: {"out": np.broadcast_to(a["value"], g.n)},
    rtol=0,
    atol=0,
    work=lambda g: wt.Work(bytes=array_bytes(g)),
    solvers=[elementwise("fill"), loop("fill", streaming=[False, True]), wt.Python(name="library", call=fill_library)],
)


def saxpy_arguments(g: wt.Values, rng: np.random.Generator) -> dict[str, Any]:
    y, x = noise(g.dtype, g.n, rng, 3), noise(g.dtype, g.n, rng, 3)
    return {"y": y, "x": x, "a": x.dtype.type(rng.integers(2, 8)), "n": np.int64(g.n)}


def saxpy_reference(g: wt.Values, a: Mapping[str, Any]) -> dict[str, Any]:
    x, y = a["x"], a["y"]  # copies, so no third array is needed
    x *= a["a"]
    y += x
    return {"y": y}


def saxpy_library(g: wt.Values, c: wt.Values, y: Any, x: Any, a: Any, n: Any) -> None:
    if isinstance(y, np.ndarray):
        for start in range(0, n, NUMPY_BLOCK):
            y[start : start + NUMPY_BLOCK] += a * x[start : start + NUMPY_BLOCK]
    elif "int" in g.dtype or n >= 2**31:
        cupy_axpy()(a, x, y)
    else:
        from cupy import cublas

        cublas.axpy(a, x, y)


@functools.cache
def cupy_axpy() -> Any:
    """One kernel for dtypes that cuBLAS lacks. `y += a * x` would be two, which move five arrays and not three."""
    import cupy

    return cupy.ElementwiseKernel("T a, T x", "T y", "y += a * x", "axpy")


saxpy = wt.Operation(
    name="saxpy",
    fields=FIELDS,
    shapes=SHAPES,
    arguments=saxpy_arguments,
    reference=saxpy_reference,
    rtol=0,
    atol=0,
    work=lambda g: wt.Work(bytes=3 * array_bytes(g), flops=2 * g.n if "float" in g.dtype else 0),
    solvers=[elementwise("saxpy"), loop("saxpy"), wt.Python(name="library", call=saxpy_library)],
)


def reduce_reference(g: wt.Values, a: Mapping[str, Any]) -> dict[str, Any]:
    return {"out": a["x"].sum(dtype=np.float64 if "float" in g.dtype else g.dtype)}


def reduce_blocks(g: wt.Values, c: wt.Values, device: wt.Device) -> int:
    return int(min(tiles(g, c), c.blocks_per_sm * device.units))


def reduce_launch(g: wt.Values, c: wt.Values, device: wt.Device) -> list[wt.Launch]:
    blocks = reduce_blocks(g, c, device)
    first = wt.Launch(grid=blocks, block=c.threads, entry="sum_tiles")
    return [first] if blocks == 1 else [first, wt.Launch(grid=1, block=c.threads, entry="sum_blocks")]


def reduce_library(g: wt.Values, c: wt.Values, out: Any, x: Any, n: Any) -> None:
    x.sum(dtype=x.dtype, out=out, keepdims=True)


reduce = wt.Operation(
    name="reduce",
    fields=FIELDS,
    shapes=SHAPES,
    arguments=lambda g, rng: {"out": wt.Out(1, g.dtype), "x": noise(g.dtype, g.n, rng, 16), "n": np.int64(g.n)},
    reference=reduce_reference,
    rtol=0,
    atol=0,
    work=lambda g: wt.Work(bytes=array_bytes(g), flops=g.n if "float" in g.dtype else 0),
    solvers=[
        wt.Cuda(
            name="packed",
            source="reduce.cu",
            entry=["sum_tiles", "sum_blocks"],
            params={"threads": [256, 512], "packs": [2, 4, 8], "blocks_per_sm": [2, 4, 8, 32]},
            default={"threads": 512, "packs": 4, "blocks_per_sm": 4},
            defines=defines,
            workspace=lambda g, c, device: (1 + reduce_blocks(g, c, device)) * np.dtype(g.dtype).itemsize,
            launch=reduce_launch,
        ),
        loop("reduce", lanes=[32, 64]),
        wt.Python(name="library", call=reduce_library),
    ],
)
