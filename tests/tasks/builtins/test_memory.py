import numpy as np
import pytest

from support import builtins
from warptune.tasks.builtins.memory import fill, reduce, saxpy
from warptune.tasks.builtins.memory.operations import C_TYPES, PERIOD
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.loading import load_spec

OPERATIONS = pytest.mark.parametrize("operation", [fill, saxpy, reduce], ids=lambda operation: operation.name)
# Less than a pack, primes, a whole tile, and more tiles than a small GPU has blocks.
SIZES = [1, 3, 37, 4096, 4099, 100_003]


def shapes(dtype):
    return [{"n": n, "dtype": dtype} for n in SIZES]


def test_the_suite_spans_4_kib_to_1_gib_in_every_dtype():
    assert load_spec("memory") == [fill, reduce, saxpy]
    for dtype in C_TYPES:
        sizes = [g["n"] * np.dtype(dtype).itemsize for g in saxpy.shapes if g["dtype"] == dtype]
        assert (min(sizes), max(sizes)) == (4 << 10, 1 << 30)


@pytest.mark.slow
@OPERATIONS
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(C_TYPES)))
def test_every_solver_is_right(operation, seed, dtype):
    for solver, device in {"packed": builtins.SMALL_GPU, "loop": None, "library": None}.items():
        (config,) = builtins.sample_configs(operation, solver, shapes(dtype), 1, device, seed)
        assert builtins.check(operation, solver, shapes(dtype), config, device) == len(SIZES)


def test_streaming_stores_are_right():
    builtins.check(fill, "loop", shapes("int32"), {"streaming": True})


def test_the_second_kernel_adds_more_sums_than_it_has_threads():
    builtins.check(reduce, "packed", [{"n": 300_007, "dtype": "int64"}], {"threads": 256, "packs": 2})


@OPERATIONS
def test_cuda_compiles(operation):
    for dtype, device in zip(C_TYPES, [builtins.A100, builtins.H100, builtins.H100, builtins.A100], strict=True):
        builtins.compile_for_gpus(operation, "packed", {"n": 1, "dtype": dtype}, devices=[device])


@pytest.mark.parametrize("dtype", C_TYPES)
def test_a_sum_is_exact_in_any_order_and_misses_no_element(dtype):
    dataset = make_dataset(reduce, builtins.geometry(reduce, {"n": 4 * PERIOD + 4, "dtype": dtype}), 0)
    x, (total,) = dataset.arguments["x"], dataset.expected["out"]
    assert x.all() and not (dataset.tolerances["out"].rtol or dataset.tolerances["out"].atol)
    assert np.cumsum(x, dtype=dtype)[-1] == x.reshape(-1, 8).sum(0, dtype).sum(dtype=dtype) == total


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_wrap_around(dtype):
    dataset = make_dataset(saxpy, builtins.geometry(saxpy, {"n": 99, "dtype": dtype}), 0)
    y, x, a, _ = (value.astype(object) for value in dataset.arguments.values())
    true, half = y + a * x, -np.iinfo(dtype).min
    assert max(true) >= half
    assert dataset.expected["y"].tolist() == ((true + half) % (2 * half) - half).tolist()
