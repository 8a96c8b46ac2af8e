"""The baseline: cuBLAS on a GPU, and NumPy on a CPU."""

from typing import Any

import numpy as np

import warptune as wt

from .problem import ITEM_BYTES, has_dtype, has_sizes_below, row_major_factors

CUDA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}  # cudaDataType
FLOAT32_SUMS_ONLY = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, which CuPy does not name


def product(g: wt.Values, c: wt.Values, out: Any, a: Any, b: Any, **sizes: Any) -> None:
    if not isinstance(out, np.ndarray):
        cublas_product(g, out, a, b)
    elif g.dtype == "float32":
        np.matmul(*row_major_factors(g, a, b), out=out)
    else:  # only float32 and float64 reach BLAS
        out[...] = np.matmul(*row_major_factors(g, a.astype(np.float32), b.astype(np.float32)))


def cublas_product(g: wt.Values, out: Any, a: Any, b: Any) -> None:
    """Not cupy.matmul, which copies transposed operands and uses TF32 if CUPY_TF32 is set."""
    from cupy.cuda import cublas, device

    handle, kind = device.get_cublas_handle(), CUDA_TYPES[g.dtype]
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    transposes = (cublas.CUBLAS_OP_T if flag else cublas.CUBLAS_OP_N for flag in (g.a_t, g.b_t))
    start = (handle, *transposes, g.m, g.n, g.k, one.ctypes.data)
    of_a, of_b = (a.data.ptr, kind, g.k if g.a_t else g.m), (b.data.ptr, kind, g.n if g.b_t else g.k)
    of_out = (zero.ctypes.data, out.data.ptr, kind, g.m)
    method = (cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT)
    previous_mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, FLOAT32_SUMS_ONLY)  # or its split-K may add half types' parts in their own precision
    try:
        if g.batch == 1:
            cublas.gemmEx(*start, *of_a, *of_b, *of_out, *method)
        else:
            cublas.gemmStridedBatchedEx(
                *start, *of_a, g.m * g.k, *of_b, g.k * g.n, *of_out, g.m * g.n, g.batch, *method
            )
    finally:
        cublas.setMathMode(handle, previous_mode)


solver = wt.Python(name="library", call=product, applies=lambda g: has_dtype(g, *ITEM_BYTES) and has_sizes_below(g, 31))
