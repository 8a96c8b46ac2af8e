"""cuBLAS's real matrix products and axpy, in NumPy.

Each takes the same time, unless `cublas` is taught: a function of the math mode, compute type and algorithm.
"""

import ctypes
from ctypes import c_int
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from support.stub_gpu.cuda_api import find, new_handle, put, stream_of
from support.stub_gpu.machine import Code, memory, require

CUBLAS_US = 30.0
_DTYPES = {0: np.dtype("f4"), 1: np.dtype("f8"), 2: np.dtype("f2"), 14: np.dtype(ml_dtypes.bfloat16)}  # cudaDataType
_SCALARS = {0: 0, 1: 1, 68: 0, 69: 0, 70: 1, 77: 0}  # the type of alpha and beta, by that of the sums
_INVALID_VALUE = 7


def cublasCreate_v2(m, out):
    m.call("cublas handle")
    new_handle(out, SimpleNamespace(stream=0, math=0, pointers=0))


def cublasDestroy_v2(m):
    pass


def cublasGetVersion_v2(m, handle, out):
    put(out, 130_000, c_int)


def cublasSetStream_v2(m, handle, stream):
    find(handle).stream = stream


def cublasSetMathMode(m, handle, mode: c_int):
    find(handle).math = mode


def cublasGetMathMode(m, handle, out):
    put(out, find(handle).math, c_int)


def cublasSetPointerMode_v2(m, handle, mode: c_int):
    find(handle).pointers = mode


def cublasGetPointerMode_v2(m, handle, out):
    put(out, find(handle).pointers, c_int)


def _scalar(address, kind):
    return np.frombuffer(ctypes.string_at(address, _DTYPES[kind].itemsize), _DTYPES[kind])[0]


def _matrix(address, kind, pitch, rows, columns):
    dtype = _DTYPES[kind]
    size = dtype.itemsize * (pitch * (columns - 1) + rows)
    require((memory.find(address) or [0])[0] >= size, Code.IllegalAddress)
    data = (ctypes.c_char * size).from_address(address)
    return np.ndarray((rows, columns), dtype, data, strides=(dtype.itemsize, dtype.itemsize * pitch))


def _queue(m, handle, action, sums=None, algorithm=None):
    state, duration_us = find(handle), m.taught.get("cublas", lambda *_: CUBLAS_US)
    m.call("cublas")
    m.queue(stream_of(m, state.stream), "cublas", lambda: action() or duration_us(state.math, sums, algorithm))


def _multiply(machine, handle, a_t, b_t, m, n, k, alpha, beta, sums, a, b, c, algorithm=None):
    """Each operand is its matrices' addresses, its type and its pitch."""
    a_t, b_t, m, n, k, sums = (word % 2**32 for word in (a_t, b_t, m, n, k, sums))
    a, b, c = ((addresses, kind % 2**32, pitch % 2**32) for addresses, kind, pitch in (a, b, c))
    shapes = [(k, m) if a_t else (m, k), (n, k) if b_t else (k, n), (m, n)]
    if sums not in _SCALARS or any(one[2] < rows for one, (rows, _) in zip((a, b, c), shapes, strict=True)):
        return _INVALID_VALUE
    alpha, beta = (_scalar(address, _SCALARS[sums]) for address in (alpha, beta))

    def multiply():
        for addresses in zip(a[0], b[0], c[0], strict=True):
            left, right, out = (
                _matrix(address, *one[1:], *shape)
                for address, one, shape in zip(addresses, (a, b, c), shapes, strict=True)
            )
            product = (left.T if a_t else left).astype(alpha.dtype) @ (right.T if b_t else right).astype(alpha.dtype)
            out[...] = alpha * product + (beta * out.astype(alpha.dtype) if beta else 0)

    return _queue(machine, handle, multiply, sums, algorithm)


def cublasGemmStridedBatchedEx(
    machine, handle, a_t, b_t, m, n, k, alpha, a, a_kind, a_pitch, a_step, b, b_kind, b_pitch, b_step,
    beta, c, c_kind, c_pitch, c_step, count: c_int, sums, algorithm: c_int,
):  # fmt: skip
    operands = [(a, a_kind, a_pitch, a_step), (b, b_kind, b_pitch, b_step), (c, c_kind, c_pitch, c_step)]
    operands = [
        ([start + i * step * _DTYPES[kind % 2**32].itemsize for i in range(count)], kind, pitch)
        for start, kind, pitch, step in operands
    ]
    return _multiply(machine, handle, a_t, b_t, m, n, k, alpha, beta, sums, *operands, algorithm)


def cublasGemmEx(
    machine, handle, a_t, b_t, m, n, k, alpha, a, a_kind, a_pitch, b, b_kind, b_pitch, beta, c, c_kind, c_pitch,
    sums, algorithm: c_int,
):  # fmt: skip
    operands = ([a], a_kind, a_pitch), ([b], b_kind, b_pitch), ([c], c_kind, c_pitch)
    return _multiply(machine, handle, a_t, b_t, m, n, k, alpha, beta, sums, *operands, algorithm)


def cublasSgemmEx(
    machine, handle, a_t, b_t, m, n, k, alpha, a, a_kind, a_pitch, b, b_kind, b_pitch, beta, c, c_kind, c_pitch
):
    operands = ([a], a_kind, a_pitch), ([b], b_kind, b_pitch), ([c], c_kind, c_pitch)
    return _multiply(machine, handle, a_t, b_t, m, n, k, alpha, beta, 0, *operands)


def _typed(kind):
    def gemm(machine, handle, a_t, b_t, m, n, k, alpha, a, a_pitch, b, b_pitch, beta, c, c_pitch):
        operands = ([a], kind, a_pitch), ([b], kind, b_pitch), ([c], kind, c_pitch)
        return _multiply(machine, handle, a_t, b_t, m, n, k, alpha, beta, kind, *operands)

    def batched(machine, handle, a_t, b_t, m, n, k, alpha, a, a_pitch, b, b_pitch, beta, c, c_pitch, count: c_int):
        a, b, c = (list((ctypes.c_size_t * count).from_address(table)) for table in (a, b, c))
        operands = (a, kind, a_pitch), (b, kind, b_pitch), (c, kind, c_pitch)
        return _multiply(machine, handle, a_t, b_t, m, n, k, alpha, beta, kind, *operands)

    def axpy(machine, handle, n: c_int, alpha, x, x_step: c_int, y, y_step: c_int):
        alpha = _scalar(alpha, kind)

        def add():
            _matrix(y, kind, y_step, 1, n)[...] += alpha * _matrix(x, kind, x_step, 1, n)

        _queue(machine, handle, add)

    return gemm, batched, axpy


cublasSgemm_v2, cublasSgemmBatched, cublasSaxpy_v2 = _typed(0)
cublasDgemm_v2, cublasDgemmBatched, cublasDaxpy_v2 = _typed(1)
