"""Triton kernels for tests, and Triton's own JIT as the judge of what is compiled from them."""

import struct
import types
from pathlib import Path

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import warptune as wt

EXAMPLE = Path(__file__).parents[2] / "examples" / "triton_matmul"
_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size
_PARAMETER_INFO = b"\x04\x17\x0c\x00"  # EIATTR_KPARAM_INFO, with twelve bytes


@triton.jit
def shift(out, x, by, n, BLOCK: tl.constexpr, MODE: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + by, at < n + MODE)


def shift_arguments(g, rng):
    return {"out": wt.Out(g.n, np.float32), "x": rng.random(g.n, np.float32), "by": np.int64(16), "n": np.int32(g.n)}


def shifting(kernel=shift, arguments=shift_arguments, **solver):
    """out = x + by"""
    defaults = {"params": {"BLOCK": [64, 128]}, "grid": lambda g, c: triton.cdiv(g.n, c.BLOCK)}
    return wt.Operation(
        name="shift",
        fields={"n": int},
        arguments=arguments,
        reference=lambda g, a: {"out": a["x"] + a["by"]},
        solvers=[wt.Triton(name="triton", kernel=kernel, **defaults | solver)],
    )


class Tensor:
    """A NumPy or CuPy array, as Triton takes it."""

    def __init__(self, array):
        self.array, self.dtype, self.shape = array, array.dtype, array.shape

    def data_ptr(self):
        return self.array.ctypes.data if isinstance(self.array, np.ndarray) else self.array.data.ptr


def pretend_gpu(monkeypatch, folder, capability):
    """Lets `kernel.warmup` compile as it would on such a GPU."""
    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))


def section(cubin, name):
    (start,), (count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3C)
    sections = list(_SECTION.iter_unpack(cubin[start : start + count * _SECTION.size]))
    wanted = name.encode() + b"\0"
    return next(
        cubin[at : at + size] for title, at, size in sections if cubin.startswith(wanted, sections[names][1] + title)
    )


def parameter_sizes(cubin, symbol):
    """In bytes, as the driver reads them."""
    records = [
        struct.unpack_from("<4xH2xI", part) for part in section(cubin, f".nv.info.{symbol}").split(_PARAMETER_INFO)[1:]
    ]
    return [bits >> 18 for _, bits in sorted(records)]
