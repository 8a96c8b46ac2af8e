"""The inputs, the reference and the work."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

import warptune as wt

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
REFERENCE_BLOCK = 1 << 22  # elements of one float64 temporary


def numpy_dtype(g: wt.Values) -> Any:
    if g.dtype == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(str(g.dtype))


def dtype_macros(g: wt.Values) -> dict[str, bool]:
    return {"IS_FLOAT32": g.dtype == "float32", "IS_BFLOAT16": g.dtype == "bfloat16"}


def has_dtype(g: wt.Values, *dtypes: str) -> bool | wt.Skip:
    return g.dtype in dtypes or wt.Skip(f"needs {' or '.join(dtypes)}")


def has_sizes_below(g: wt.Values, bits: int) -> bool | wt.Skip:
    return bool(max(g.m, g.n, g.k, g.batch) < 2**bits) or wt.Skip(f"needs m, n, k and batch below 2^{bits}")


def arguments(g: wt.Values, rng: np.random.Generator) -> dict[str, Any]:
    dtype = numpy_dtype(g)

    def matrices(*shape: int) -> Any:
        # Centred on zero, so that a dropped part of a long sum is not lost in its mean.
        values = rng.random((g.batch, *shape), np.float32)
        values -= 0.5
        return values.astype(dtype, copy=False)

    return {
        "out": wt.Out((g.batch, g.n, g.m), dtype),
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
    out = np.empty_like(arrays["a"], dtype=np.float32, order="C", shape=(g.batch, g.n, g.m))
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
    elements = g.batch * (g.m * g.k + g.k * g.n + g.m * g.n)
    return wt.Work(flops=2 * g.batch * g.m * g.n * g.k, bytes=ITEM_BYTES.get(g.dtype, 0) * elements)
