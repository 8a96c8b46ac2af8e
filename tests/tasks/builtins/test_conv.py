import functools
import itertools
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from support import builtins, host_builds
from support.conv_cases import (
    C_CASES,
    CUDA_CASES,
    DEPTHWISE,
    GROUPED,
    HALF,
    NHWC,
    ONES,
    POINTWISE,
    PRIMES,
    STRIDED,
    WEIGHTS,
    name_of,
)
from warptune.storage.shapes import read_shapes
from warptune.tasks.builder.fingerprint import Fingerprint
from warptune.tasks.builtins.conv import conv, library, problem
from warptune.tasks.builtins.conv.geometry import COMPUTED, tensor_shapes
from warptune.tasks.core.values import Values

LISTS = Path(__file__).parents[3].parent / "shared" / "formats"
CUDA_SOLVERS = [solver for solver in conv.solvers if not solver.runs_on("cpu")]
STEM = {"n": 128, "c": 3, "h": 224, "w": 224, "k": 64, "filter_h": 7, "filter_w": 7, "stride_h": 2, "stride_w": 2}


def geometry(shape):
    return builtins.geometry(conv, shape)


def filled(g):
    given = conv.arguments(g, np.random.default_rng(0))
    return given | {"out": np.full(given["out"].shape, np.nan, g.dtype)}


def by_definition(g, given):
    """The result in NCHW, and the number of products."""
    shapes, computed = tensor_shapes(g), COMPUTED[g.direction]
    inputs = {name: array for name, array in problem.nchw_views(g, given).items() if name != computed}
    out, products = np.zeros(shapes[computed]), 0
    for (n, k, i, j), (c, r, s) in itertools.product(np.ndindex(shapes["y"]), np.ndindex(shapes["filters"][1:])):
        row, column = i * g.stride_h - g.pad_h + r * g.dilation_h, j * g.stride_w - g.pad_w + s * g.dilation_w
        channel = k // (g.k // g.groups) * (g.c // g.groups) + c
        places = {"x": (n, channel, row, column), "filters": (k, c, r, s), "y": (n, k, i, j)}
        products += 1
        if 0 <= row < g.h and 0 <= column < g.w:
            out[places[computed]] += math.prod(float(array[places[name]]) for name, array in inputs.items())
    return out, products


def default_launches(solver, g, device):
    return solver.with_entries(solver.ask("launch", device, g, Values(solver.default)))


class OnDevice(np.lib.mixins.NDArrayOperatorsMixin):
    """Like a CuPy array, it never mixes with NumPy's. It has only what has been read against CuPy's source."""

    def __init__(self, host):
        self.host = host

    def __getattr__(self, name):
        if name in ("astype", "reshape", "sum", "swapaxes", "transpose"):
            return functools.partial(on_host, getattr(self.host, name))
        assert name in ("dtype", "flags", "shape", "size"), name
        return getattr(self.host, name)

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        return on_host(self.host.__getitem__, index)

    def __setitem__(self, index, value):
        on_host(self.host.__setitem__, index, value)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        assert ufunc in (np.add, np.matmul) and method == "__call__"
        return on_host(ufunc, *inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        assert function in (np.empty_like, np.stack, np.zeros_like)
        return on_host(function, *arguments, **options)


def on_host(function, *arguments, **options):
    def host(value):
        assert not isinstance(value, np.ndarray), "CuPy takes no NumPy array"
        if isinstance(value, list | tuple):
            return type(value)(map(host, value))
        return value.host if isinstance(value, OnDevice) else value

    return OnDevice(function(*host(arguments), **{name: host(value) for name, value in options.items()}))


@pytest.mark.parametrize("direction", COMPUTED)
@pytest.mark.parametrize("shape", [GROUPED, GROUPED | NHWC | HALF, POINTWISE], ids=name_of)
def test_the_gpu_reference_and_the_library_stay_on_the_device(shape, direction):
    g = geometry(shape | {"direction": direction})
    given = filled(g)
    on_device = {name: OnDevice(array) for name, array in given.items()}
    expected = conv.reference(g, given)["out"]

    np.testing.assert_array_equal(conv.gpu_reference(g, on_device)["out"].host, expected)
    library.convolve(g, Values({}), **on_device)
    np.testing.assert_allclose(given["out"], expected, atol=2e-3 if g.dtype == "float16" else 1e-5)


@pytest.mark.parametrize("direction", COMPUTED)
@pytest.mark.parametrize(
    "shape",
    [ONES, GROUPED, GROUPED | NHWC | HALF, GROUPED | {"layout": "NHWC-NCHW-NHWC"}, POINTWISE | {"c": 3, "k": 2}],
    ids=name_of,
)
def test_the_reference_the_library_and_the_work_follow_the_definition(shape, direction, monkeypatch):
    for module, block in ((problem, "REFERENCE_BLOCK"), (library, "CPU_BLOCK")):
        monkeypatch.setattr(module, block, 1800)  # two of the three images at a time, or one
    g = geometry(shape | {"direction": direction})
    given = filled(g)
    expected, products = by_definition(g, given)

    referenced = conv.reference(g, given)
    library.convolve(g, Values({}), **given)

    for result in (given, referenced):
        got = problem.nchw_views(g, result)[COMPUTED[direction]]
        np.testing.assert_allclose(got, expected, atol=2e-3 if g.dtype == "float16" else 1e-5)
    assert conv.work(g).flops == 2 * products


@pytest.mark.parametrize("direction", COMPUTED)
def test_the_reference_holds_few_images_at_a_time(direction, monkeypatch):
    monkeypatch.setattr(problem, "REFERENCE_BLOCK", 1 << 14)
    g = geometry(PRIMES | {"n": 1000, "c": 37, "direction": direction})
    given = filled(g)
    tracemalloc.start()
    conv.reference(g, given)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - given["out"].nbytes < max(array.nbytes for array in given.values()) / 8


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "shape", "config"), [*CUDA_CASES, *C_CASES], ids=name_of)
def test_solvers_are_right_on_the_cpu(solver, shape, config):
    builtins.check(conv, solver, [shape], config)


@pytest.mark.parametrize(
    ("solver", "shape"),
    [("direct", STEM | WEIGHTS), ("implicit_gemm", STRIDED | HALF), ("pointwise", POINTWISE), ("depthwise", DEPTHWISE)],
    ids=name_of,
)
@pytest.mark.slow
def test_cuda_solvers_compile(solver, shape):
    builtins.compile_for_gpus(conv, solver, shape)


def test_float16_converts_as_numpy_does():
    source = (CUDA_SOLVERS[0].folder / "vectors.h").read_text().replace("#pragma once", "#define IS_HALF 1")
    source += "void widen_all(Floats* a, int n) { while ((n -= LANES) >= 0) *a = widen((Words)*a), a++; }"
    source += "void narrow_all(Words* a, int n) { while ((n -= LANES) >= 0) *a = narrow((Floats)*a), a++; }"
    built = host_builds.build(["cc", "-x", "c"], source)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    widened = halves.view(np.uint16).astype(np.uint32)
    host_builds.call_c(built.widen_all, [widened, np.int32(widened.size)])
    np.testing.assert_array_equal(widened.view(np.float32), halves)

    # Every tie between two halves, and its neighbours, through all exponents.
    floats = np.add.outer(np.arange(1 << 20, dtype=np.uint32) << 12, np.array([0, 1, 0xFFF], np.uint32)).ravel()
    with np.errstate(all="ignore"):
        expected = floats.view(np.float32).astype(np.float16)
    host_builds.call_c(built.narrow_all, [floats, np.int32(floats.size)])
    assert np.array_equal(floats.astype(np.uint16).view(np.float16), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"groups": 3}, "groups must divide"),
        ({"groups": 7}, "groups must divide"),
        ({"filter_w": 20}, "larger than the padded image"),
        ({"dtype": "bfloat16"}, "not bfloat16"),
        ({"dtype": "int8"}, "not int8"),
        ({"layout": "CHWN"}, "not CHWN"),
        ({"pad_h": 2**40}, "below 2^28"),
    ],
)
def test_every_solver_says_why_it_cannot_compute_a_geometry(change, reason):
    g = geometry(PRIMES | change)
    assert all(reason in solver.refusal(builtins.H100, g) for solver in conv.solvers)
    assert conv.work(g).bytes > 0  # it is asked before the solvers are


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (POINTWISE, "pointwise implicit_gemm direct blocked"),
        (POINTWISE | {"stride_w": 2}, "implicit_gemm direct blocked"),
        (POINTWISE | {"pad_h": 1}, "implicit_gemm direct blocked"),
        (DEPTHWISE, "depthwise direct depthwise_cpu"),
        (DEPTHWISE | {"k": 70}, "implicit_gemm direct blocked"),
        (DEPTHWISE | {"h": 99, "w": 99, "filter_h": 31, "filter_w": 31}, "direct depthwise_cpu"),
        (STEM | {"n": 4096}, "direct"),  # past 2^31 elements
    ],
    ids=name_of,
)
def test_which_solvers_apply(shape, expected):
    applying = [solver.name for solver in conv.solvers if not solver.refusal(builtins.H100, geometry(shape))]
    assert applying == [*expected.split(), "library"]


def test_a_long_sum_is_split_until_it_fills_the_gpu():
    solver = builtins.solver_of(conv, "implicit_gemm")
    products, addition = default_launches(solver, geometry(STEM | WEIGHTS), builtins.H100)
    assert 1.9 * builtins.H100.units < math.prod(products.grid) <= 2 * builtins.H100.units
    assert addition.entry == "add_splits"
    assert len(default_launches(solver, geometry(STEM), builtins.H100)) == 1


@pytest.mark.skipif(not LISTS.exists(), reason="needs ../shared")
@pytest.mark.parametrize("device", [builtins.A100, builtins.H100], ids=["sm_80", "sm_90"])
def test_every_real_layer_has_two_cuda_solvers_that_can_start(device):
    files = [*LISTS.glob("miopen-driver/[!b]*"), *LISTS.glob("deepbench/conv*")]
    for g in {Values(shape.geometry) for file in files for shape in read_shapes(file, "conv", conv.fields).shapes}:
        applying = [solver for solver in CUDA_SOLVERS if not solver.refusal(device, g)]
        assert len(applying) >= 2, g
        for solver in applying:
            assert not solver.refusal(device, g, Values(solver.default)), g
            for launch in default_launches(solver, g, device):
                assert 0 < launch.grid[0] < 2**31 and 0 < launch.grid[1] < 2**16, g


def test_a_change_in_a_sibling_module_makes_trials_stale(monkeypatch):
    before = Fingerprint(conv.reference).digest
    monkeypatch.setattr("warptune.tasks.builtins.conv.geometry.reach", lambda g, axis: 1)
    assert Fingerprint(conv.reference).digest != before
