"""A Triton program with planted faults, on NumPy arrays. It knows nothing of warptune, and prints what it launched."""

import json
import multiprocessing
import sys

import numpy as np
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor

# These two only copy PyTorch's tensors to the host and back.
GridExecutor._init_args_hst = lambda self, *given: given
GridExecutor._restore_args_dev = lambda *_: None


class Tensor:
    def __init__(self, array):
        self.array, self.dtype, self.shape = array, array.dtype, array.shape

    def data_ptr(self):
        return self.array.ctypes.data

    def stride(self):
        return tuple(one // self.array.itemsize for one in self.array.strides)

    def zero_(self):
        self.array[...] = 0

    def clone(self):
        return Tensor(self.array.copy())

    def copy_(self, other):
        self.array[...] = other.array


class OwnTuner(Autotuner):
    def run(self, *arguments, **named):
        raise AssertionError("this would time every config")


def blocks(*sizes, **more):
    return [triton.Config({"BLOCK": size}, **more) for size in sizes]


@triton.autotune(blocks(16, 32, 64, 128), key=["n"])
@triton.heuristics({"HAS_BIAS": lambda a: a["bias"] is not None})
@triton.jit
def scale(out, x, bias, n, by, BLOCK: tl.constexpr, HAS_BIAS: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    limit = n - 1 if BLOCK == 128 else n  # the planted fault
    values = tl.load(x + at, mask=at < n) * by
    if HAS_BIAS:
        values += tl.load(bias)
    tl.store(out + at, values, mask=at < limit)


@triton.autotune(
    blocks(16, 32, 256),
    key=["n"],
    restore_value=["even"],
    prune_configs_by={
        "early_config_prune": lambda configs, a, **_: [c for c in configs if c.kwargs["BLOCK"] <= a["n"]]
    },
)
@triton.jit
def add_pairs(even, odd, n, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.load(even + at * stride, mask=at < n) + tl.load(odd + at * stride, mask=at < n)
    tl.store(even + at * stride, sums, mask=at < n)


@triton.jit
def total(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, mask=at < n, other=0.0)))


total = OwnTuner(total, total.arg_names, blocks(16, 64, pre_hook=lambda a: a["out"].zero_()), ["n"], None, None)


@triton.autotune(blocks(8, 16, 32, 64), key=["n"])
@triton.jit
def negate(out, x, n, BLOCK: tl.constexpr):
    """The config that the program runs is the odd one out. The others write different amounts of padding."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, -tl.load(x + at, mask=at < n, other=0.0) * (2 if BLOCK == 8 else 1))


def work(n):
    def grid(meta):
        return (triton.cdiv(n, meta["BLOCK"]),)

    x = np.random.default_rng(n).random(n, np.float32)
    scaled, pairs, summed, negated = x + 7, np.stack([x, 2 * x], 1), np.full(1, 1e3, "f4"), np.full(n + 64, 5, "f4")
    for _ in range(3):
        scale[grid](Tensor(scaled), Tensor(x), None, n, 3.0)
        total[grid](Tensor(summed), Tensor(x), n)
    add_pairs[grid](Tensor(pairs[:, 0]), Tensor(pairs[:, 1]), n, 2)
    negate[grid](Tensor(negated), Tensor(x), n)
    results = {
        scale: (scaled, 3 * x),
        add_pairs: (pairs[:, 0], 3 * x),
        total: (summed, x.sum()),
        negate: (negated[:n], -x),
    }
    report = {
        kernel.base_fn.__name__: [kernel.best_config.kwargs["BLOCK"], bool(np.allclose(*pair, rtol=1e-4))]
        for kernel, pair in results.items()
    }
    sys.stdout.write(json.dumps(report) + "\n")
    sys.stdout.flush()


if __name__ == "__main__":
    first, second = map(int, sys.argv[1:])
    child = multiprocessing.get_context("spawn").Process(target=work, args=(second,))
    child.start()
    work(first)
    child.join()
    sys.exit(7)
