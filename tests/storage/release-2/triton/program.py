"""The program that `warptune record --device interpreter` saw. It has every part that a kernel's id takes in."""

import numpy as np
import triton
import triton.language as tl

FACTOR = tl.constexpr(2.0)


class Tensor:
    def __init__(self, array):
        self.array, self.dtype, self.shape = array, array.dtype, array.shape

    def data_ptr(self):
        return self.array.ctypes.data

    def stride(self):
        return (1,)

    def zero_(self):
        self.array[...] = 0


def clear(arguments):
    arguments["out"].zero_()


@triton.jit
def scaled(values):
    return FACTOR * values


@triton.autotune([triton.Config({"BLOCK": size}, pre_hook=clear) for size in (8, 16, 32)], key=["n"])
@triton.heuristics({"EVEN": lambda a: a["n"] % a["BLOCK"] == 0})
@triton.jit
def double(out, x, n, by, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at) if EVEN else tl.load(x + at, mask=at < n)
    tl.store(out + at, by * scaled(values), mask=at < n)


def arguments(n):
    return Tensor(np.ones(n, np.float32)), Tensor(np.arange(n, dtype=np.float32)), n, 0.5


def grid(n):
    return lambda meta: (n // meta["BLOCK"],)  # rounds down, so BLOCK=32 is wrong at n=48


if __name__ == "__main__":
    from triton.runtime.interpreter import GridExecutor

    # These two only copy PyTorch's tensors to the host and back.
    GridExecutor._init_args_hst = lambda self, *given: given
    GridExecutor._restore_args_dev = lambda *_: None
    for n in (48, 48, 64):
        double[grid(n)](*arguments(n))
