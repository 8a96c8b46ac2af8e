"""The baseline: cuBLAS on a GPU, and NumPy on a CPU."""

import threading
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

import warptune as wt

from .problem import ITEM_BYTES, has_dtype, has_sizes_below, row_major_factors

CUDA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}  # cudaDataType
FLOAT32_SUMS_ONLY = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, which CuPy does not name
ONE, ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


def product(g: wt.Values, c: wt.Values, out: Any, a: Any, b: Any, **sizes: Any) -> None:
    if g.dtype == "float32":
        np.matmul(*row_major_factors(g, a, b), out=out)
    else:  # only float32 and float64 reach BLAS
        out[...] = np.matmul(*row_major_factors(g, a.astype(np.float32), b.astype(np.float32)))


def cublas_product(g: wt.Values, c: wt.Values, out: Any, a: Any, b: Any, **sizes: Any) -> None:
    """Calls cuBLAS directly: cupy.matmul copies transposed operands, and uses TF32 if CUPY_TF32 is set."""
    prepared_call(g, out.data.device_id, threading.get_ident())(out.data.ptr, a.data.ptr, b.data.ptr)


@lru_cache(1024)
def prepared_call(g: wt.Values, gpu: int, thread: int) -> Callable[[int, int, int], None]:
    """A function of the addresses of out, a and b. All else is done once, since the host's time may be counted."""
    from cupy.cuda import cublas

    kind, one, zero = CUDA_TYPES[g.dtype], ONE.ctypes.data, ZERO.ctypes.data
    transposes = (cublas.CUBLAS_OP_T if flag else cublas.CUBLAS_OP_N for flag in (g.a_t, g.b_t))
    start = (own_handle(gpu, thread), *transposes, g.m, g.n, g.k, one)
    of_a, of_b, of_out = [kind, g.k if g.a_t else g.m], [kind, g.n if g.b_t else g.k], [kind, g.m]
    method, gemm = (cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT), cublas.gemmEx
    if g.batch > 1:
        of_a, of_b, of_out = [*of_a, g.m * g.k], [*of_b, g.k * g.n], [*of_out, g.m * g.n, g.batch]
        gemm = cublas.gemmStridedBatchedEx
    return lambda out, a, b: gemm(*start, a, *of_a, b, *of_b, zero, out, *of_out, *method)


@cache
def own_handle(gpu: int, thread: int) -> int:
    """A cuBLAS handle for the current GPU. It is not CuPy's, so that its math mode can stay set."""
    from cupy.cuda import cublas

    handle: int = cublas.create()
    cublas.setMathMode(handle, FLOAT32_SUMS_ONLY)  # or its split-K may add half types' parts in their own precision
    return handle


def applies(g: wt.Values, device: wt.Device) -> bool | wt.Skip:
    has_blas = device.kind != "hip" or wt.Skip("CuPy's ROCm build lacks the cuBLAS calls that it makes")
    return has_dtype(g, *ITEM_BYTES) and has_sizes_below(g, 31) and has_blas


solver = wt.Python(
    name="library",
    call=product,
    gpu_call=cublas_product,
    applies=applies,
)
