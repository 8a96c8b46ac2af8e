"""Matrix product: out[m,n] = op(a)[m,k] * op(b)[k,n], for each matrix of a batch.

Matrices are column-major and dense, as in BLAS, so DeepBench's lists read unchanged. `a_t` says that `a` is stored as
k x m, and `b_t` that `b` is stored as n x k. For a row-major product, swap m with n and a_t with b_t.

NumPy and CuPy are row-major, so they see every matrix transposed: `out` has the shape (batch, n, m).
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

import warptune as wt

# All that logs may name, so that their geometries can be listed. The solvers cover float32.
DTYPES = (
    *("float32", "float16", "bfloat16", "tfloat32", "float64", "complex64", "complex128", "int8", "int32"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
TILED_DEFAULT = {"tile_m": 64, "tile_n": 64, "thread_m": 4, "thread_n": 4, "threads": 256, "depth": 16}
STATIC_SHARED_BYTES = 48 * 1024
REFERENCE_BLOCK = 1 << 22  # elements of one float64 temporary


def arguments(g: wt.Values, rng: np.random.Generator) -> dict[str, Any]:
    def matrices(*shape: int) -> Any:
        # Centred on zero, so that a dropped part of a long sum is not lost in its mean.
        values = rng.random((g.batch, *shape), np.float32)
        values -= 0.5
        return values

    return {
        "out": wt.Out((g.batch, g.n, g.m), np.float32),
        "a": matrices(g.m, g.k) if g.a_t else matrices(g.k, g.m),
        "b": matrices(g.k, g.n) if g.b_t else matrices(g.n, g.k),
        **{name: np.int64(g[name]) for name in ("m", "n", "k", "batch")},
        **{name: np.int32(g[name]) for name in ("a_t", "b_t")},
    }


def row_major_factors(g: wt.Values, a: Any, b: Any) -> tuple[Any, Any]:
    """Views of the shapes (batch, n, k) and (batch, k, m), whose product is `out`."""
    return b.swapaxes(1, 2) if g.b_t else b, a.swapaxes(1, 2) if g.a_t else a


def reference(g: wt.Values, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Sums in float64, block by block so that no operand is copied whole. Works on NumPy and on CuPy arrays."""
    left, right = row_major_factors(g, arrays["a"], arrays["b"])
    out = np.empty_like(arrays["a"], order="C", shape=(g.batch, g.n, g.m))
    n, m = min(g.n, 2048), min(g.m, 2048)
    k = min(g.k, REFERENCE_BLOCK // max(n, m))
    batch = REFERENCE_BLOCK // max(n * m, n * k, k * m)
    for matrices, columns, rows in itertools.product(blocks(g.batch, batch), blocks(g.n, n), blocks(g.m, m)):
        out[matrices, columns, rows] = sum(
            left[matrices, columns, steps].astype(np.float64) @ right[matrices, steps, rows].astype(np.float64)
            for steps in blocks(g.k, k)
        )
    return {"out": out}


def blocks(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def work(g: wt.Values) -> wt.Work:
    return wt.Work(flops=2 * g.batch * g.m * g.n * g.k, bytes=4 * g.batch * (g.m * g.k + g.k * g.n + g.m * g.n))


def is_float32(g: wt.Values) -> bool:
    return bool(g.dtype == "float32")


def slices(c: wt.Values) -> int:
    """How many groups of a block's threads share out k. Zero if the tile needs more threads than there are."""
    return int(c.threads * c.thread_m * c.thread_n // (c.tile_m * c.tile_n))


def shared_bytes(c: wt.Values) -> int:
    padded_spans = sum(span + 4 * (span >= 8) for span in (c.tile_m, c.tile_n))
    partial_sums = c.threads * c.thread_m if slices(c) > 1 else 0
    return int(4 * (slices(c) * c.depth * padded_spans + partial_sums))


def is_sound(c: wt.Values) -> bool:
    """Whether the kernel can be built, within the shared memory and registers that every GPU has."""
    tile_k = slices(c) * c.depth
    if c.thread_m > c.tile_m or c.thread_n > c.tile_n or tile_k < 8 or shared_bytes(c) > STATIC_SHARED_BYTES:
        return False
    fetched_per_thread = tile_k * (c.tile_m + c.tile_n) / c.threads
    return bool(4 <= fetched_per_thread <= 36 and c.threads * c.thread_m * c.thread_n <= 128 * 128)


def suits(g: wt.Values, c: wt.Values) -> bool:
    """Leaves out tiles that are mostly empty, and small ones where large ones would fill a GPU too."""
    if c.tile_m >= 2 * max(g.m, 8) or c.tile_n >= 2 * g.n or slices(c) * c.depth >= 2 * max(g.k, 128):
        return False
    if c.tile_m < min(g.m, c.tile_n) / 4 or c.tile_n < min(g.n, 32) / 2:
        return False
    outputs_per_block = c.tile_m * c.tile_n
    largest_useful = min(g.batch * g.m * g.n / 128, min(g.m, 128) * min(g.n, 128))
    if not largest_useful / 4 <= outputs_per_block <= max(4 * largest_useful, 8 * min(g.n + 1, 32)):
        return False
    if slices(c) > max(8192 // outputs_per_block, 1):
        return False
    # A wide tile is bound by reads of shared memory, unless each value that is read is used several times.
    return bool(c.thread_m >= min(c.tile_m // 4, 4) and c.thread_n >= min(c.tile_n // 2, 4))


def launch(g: wt.Values, c: wt.Values) -> wt.Launch:
    return wt.Launch(grid=-(-g.m // c.tile_m) * -(-g.n // c.tile_n) * g.batch, block=c.threads)


def library(g: wt.Values, c: wt.Values, out: Any, a: Any, b: Any, **sizes: Any) -> None:
    if isinstance(out, np.ndarray):
        np.matmul(*row_major_factors(g, a, b), out=out)
    else:
        cublas_product(g, out, a, b)


def cublas_product(g: wt.Values, out: Any, a: Any, b: Any) -> None:
    """Not cupy.matmul, which copies transposed operands and uses TF32 if CUPY_TF32 is set."""
    from cupy.cuda import cublas, device

    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    transposes = (cublas.CUBLAS_OP_T if flag else cublas.CUBLAS_OP_N for flag in (g.a_t, g.b_t))
    start = (device.get_cublas_handle(), *transposes, g.m, g.n, g.k, one.ctypes.data)
    of_a, of_b, of_out = (a.data.ptr, g.k if g.a_t else g.m), (b.data.ptr, g.n if g.b_t else g.k), (out.data.ptr, g.m)
    if g.batch == 1:
        cublas.sgemm(*start, *of_a, *of_b, zero.ctypes.data, *of_out)
    else:
        cublas.sgemmStridedBatched(
            *start, *of_a, g.m * g.k, *of_b, g.k * g.n, zero.ctypes.data, *of_out, g.m * g.n, g.batch
        )


gemm = wt.Operation(
    name="gemm",
    fields={
        "m": wt.Field(int, minimum=1),
        "n": wt.Field(int, minimum=1),
        "k": wt.Field(int, minimum=1),
        "a_t": False,
        "b_t": False,
        "batch": wt.Field(int, default=1, minimum=1),
        "dtype": wt.Field(str, default="float32", choices=DTYPES),
    },
    arguments=arguments,
    reference=reference,
    gpu_reference=reference,
    work=work,
    shapes=[  # from DeepBench
        {"m": 35, "n": 700, "k": 2048},
        {"m": 1760, "n": 16, "k": 1760},
        {"m": 3072, "n": 1, "k": 1024},
        {"m": 512, "n": 32, "k": 512, "b_t": True},
        {"m": 1024, "n": 700, "k": 512, "a_t": True},
    ],
    solvers=[
        wt.Cuda(
            name="tiled",
            source="gemm.cu",
            entry="gemm",
            applies=is_float32,
            params={
                "tile_m": [4, 8, 16, 32, 64, 128],
                "tile_n": [1, 2, 4, 8, 16, 32, 64, 128],
                "thread_m": [1, 2, 4, 8],
                "thread_n": [1, 2, 4, 8],
                "threads": [128, 256, 512],
                "depth": [2, 4, 8, 16, 32],  # steps along k that a thread takes between two barriers
            },
            default=TILED_DEFAULT,
            valid=lambda g, c: is_sound(c) and (suits(g, c) or c == TILED_DEFAULT),
            defines=lambda g: {"A_TRANSPOSED": g.a_t, "B_TRANSPOSED": g.b_t},
            launch=launch,
        ),
        wt.C(
            name="blocked",
            source="gemm.c",
            entry="gemm",
            applies=is_float32,
            flags=["-O3", "-march=native"],
            params={
                "vectors": [1, 2, 3, 4],
                "columns": [1, 2, 4, 6, 8, 12],
                "block_m": [64, 192],
                "block_k": [64, 192, 512],
            },
            default={"vectors": 2, "columns": 4, "block_m": 64, "block_k": 192},
            valid=lambda g, c: 2 <= c.vectors * c.columns <= 24,
        ),
        wt.Python(
            name="library", call=library, applies=lambda g: is_float32(g) and max(g.m, g.n, g.k, g.batch) < 2**31
        ),
    ],
)
