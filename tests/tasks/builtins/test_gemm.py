import ctypes
import functools
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support import builtins, host_builds, stub_gpu
from support.gemm_cases import CUDA_CASES, NN, NT, ODD, TN, TT, config_of, emulated, shapes_of
from support.gpus import to_device
from warptune.tasks.builtins.gemm import blocked, gemm, library, problem, tensor_cores
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.tolerance import mismatched

TRANSPOSES = [NN, NT, TN, TT]
DTYPES = ["float32", "float16", "bfloat16"]
T4 = wt.Device("cuda", "Tesla T4", "sm_75", 40)
RTX_3090 = wt.Device("cuda", "RTX 3090", "sm_86", 82)


def blas_product(g, a, b):
    """Written from BLAS's definition, on flat memory, and not with the spec's views."""
    i, j, step = np.arange(g.m)[:, None], np.arange(g.n)[None, :], np.arange(g.k)
    at_a = step[None, :] + i * g.k if g.a_t else i + step[None, :] * g.m
    at_b = j + step[:, None] * g.n if g.b_t else step[:, None] + j * g.k
    pairs = zip(a.reshape(g.batch, -1).astype(float), b.reshape(g.batch, -1).astype(float), strict=True)
    return np.concatenate([(one_a[at_a] @ one_b[at_b]).ravel(order="F") for one_a, one_b in pairs])


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
def test_reference_follows_the_blas_convention(transposes):
    for shape in shapes_of([*ODD, (2050, 3, 2100, 1), (2, 2050, 3, 1)], transposes):
        g = builtins.geometry(gemm, shape)
        a = gemm.arguments(g, np.random.default_rng(0))
        np.testing.assert_allclose(gemm.reference(g, a)["out"].ravel(), blas_product(g, a["a"], a["b"]), atol=1e-5)


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
def test_reference_and_library_copy_no_whole_operand(transposes, monkeypatch):
    monkeypatch.setattr(problem, "REFERENCE_BLOCK", 1 << 14)
    g = builtins.geometry(gemm, {"m": 64, "n": 4, "k": 50_000} | transposes)
    arguments = gemm.arguments(g, np.random.default_rng(0))
    tracemalloc.start()
    library.product(g, wt.Values({}), **arguments | gemm.reference(g, arguments))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < arguments["b"].nbytes / 2


def passes(dataset, out):
    expected, tolerance = dataset.expected["out"], dataset.tolerances["out"]
    return not mismatched(out.astype(expected.dtype), expected, tolerance.rtol, tolerance.atol).any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_cublas_is_asked_for_the_right_product_and_left_as_it_was(dtype, monkeypatch):
    gpu = stub_gpu.install(monkeypatch)
    from cupy.cuda import cublas, device

    cublas.setMathMode(programs := device.get_cublas_handle(), 3)  # the program allows TF32
    methods = set()
    gpu.teach(cublas=lambda *method: methods.add(method) or 1)
    for shape in (shape for transposes in TRANSPOSES for shape in shapes_of(ODD, transposes | {"dtype": dtype})):
        g = builtins.geometry(gemm, shape)
        dataset = make_dataset(gemm, g, 0)
        arrays = {name: to_device(dataset.initial(name)) for name in ("out", "a", "b")}
        library.cublas_product(g, wt.Values({}), **dataset.arguments | arrays)
        assert passes(dataset, arrays["out"].get()), g
    assert methods == {(16, cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT % 2**32)}
    assert cublas.getMathMode(programs) == 3
    cublas.setMathMode(programs, 0)


def truncated(values):
    """To float32's 24 bits, towards zero."""
    return (values.view(np.int64) & -(1 << 29)).view(np.float64)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_check_passes_a_long_sum_unless_a_tile_is_lost_or_it_is_kept_in_halves(dtype):
    g = builtins.geometry(gemm, {"m": 8, "n": 8, "k": tensor_cores.MOST_STEPS, "a_t": True, "dtype": dtype})
    dataset = make_dataset(gemm, g, 0)
    a, b = (dataset.arguments[name].astype(np.float32).reshape(8, -1, 16) for name in "ab")
    steps = (b.swapaxes(0, 1) @ a.transpose(1, 2, 0))[:, None]  # what each mma adds
    if dtype == "float32":
        total = np.cumsum(steps, axis=0)[-1]
    else:  # tensor cores do not round their sums to the nearest
        total = functools.reduce(lambda total, step: truncated(total + step), steps, np.zeros(1))
    assert passes(dataset, total)
    assert not passes(dataset, total - steps[:8].sum(axis=0))
    assert not passes(dataset, np.cumsum(steps.astype(np.float16), axis=0)[-1])


@pytest.mark.parametrize(
    ("solver", "dtype", "config"),
    [
        *(("library", dtype, {}) for dtype in DTYPES),
        ("blocked", "float32", {}),
        ("blocked", "float16", {"vectors": 3, "columns": 6, "block_m": 192, "block_k": 64}),
        ("blocked", "bfloat16", {"vectors": 4, "columns": 1, "block_k": 512}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_cpu_solvers_are_right(solver, dtype, config):
    sizes = [*ODD, (128, 8, 64, 1), (401, 29, 521, 1)]
    shapes = [shape for transposes in TRANSPOSES for shape in shapes_of(sizes, transposes | {"dtype": dtype})]
    assert builtins.check(gemm, solver, shapes, config) == len(shapes)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_c_converts_every_half_and_rounds_every_tie_as_numpy_does(dtype):
    source = f"""#define IS_BFLOAT16 {int(dtype is ml_dtypes.bfloat16)}
    #include "{blocked.solver.folder}/halves.h"
    void (*widening)(float*, const Half*, long long) = widen, (*narrowing)(Half*, const float*, long long) = narrow;"""
    built = host_builds.build(["cc", "-O2", "-Wall", "-Werror", "-x", "c"], source)

    def assert_converts(name, values, to):
        converted, function = np.empty(values.size, to), ctypes.CFUNCTYPE(None).in_dll(built, name)
        host_builds.call_c(function, [converted, values, np.int64(values.size)])
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(converted.astype(float), values.astype(to).astype(float))

    assert_converts("widening", np.arange(1 << 16, dtype=np.uint16).view(dtype), np.float32)
    around_ties = np.arange(0, 1 << 32, 1 << 12)[:, None] + [-1, 0, 1]
    assert_converts("narrowing", around_ties.astype(np.uint32).ravel().view(np.float32), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "values", "shared", "sizes"), CUDA_CASES, ids=str)
def test_cuda_source_is_right_on_the_cpu(name, values, shared, sizes, tmp_path):
    solver = emulated(name, tmp_path)
    assert builtins.check(gemm, solver, shapes_of(sizes, shared), config_of(name, values)) == len(sizes)


@pytest.mark.parametrize(
    ("name", "shape", "config"),
    [
        ("tiled", {"m": 35, "n": 700, "k": 2048}, {"split_k": 8}),
        ("skinny", {"m": 3072, "n": 2, "k": 1024, "dtype": "float16"}, {}),
        ("tensor_cores", {"m": 64, "n": 64, "k": 64, "dtype": "float16"}, {}),
        ("tensor_cores", {"m": 35, "n": 66, "k": 64, "b_t": True, "dtype": "bfloat16"}, {}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_cuda_source_compiles_without_a_warning(name, shape, config):
    devices = [builtins.A100, builtins.H100] + [T4] * (name != "tensor_cores")
    assert all(builtins.compile_for_gpus(gemm, name, shape, config, devices))


def launches_of(name, shape, device=builtins.H100):
    solver, g = builtins.solver_of(gemm, name), builtins.geometry(gemm, shape)
    return [solver.launch(g, wt.Values(c)) for c in builtins.valid_configs(gemm, name, shape, device)]


@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        ("skinny", "float32", (512, 1, 500_000, 1)),
        ("skinny", "float16", (4, 8448, 2816, 1)),
        ("tiled", "float32", (1024, 16, 500_000, 1)),
        ("tiled", "float32", (35, 700, 2048, 1)),
        ("tiled", "float32", (8448, 48_000, 2816, 1)),
        ("tensor_cores", "bfloat16", (512, 16, 500_000, 1)),
    ],
    ids=str,
)
def test_real_shapes_have_configs_that_fill_a_gpu(name, dtype, sizes):
    products = [launches[0] for launches in launches_of(name, *shapes_of([sizes], {"dtype": dtype}))]
    assert sum(math.prod(launch.grid) >= 132 for launch in products) >= 5


@pytest.mark.parametrize("name", ["tiled", "skinny", "tensor_cores"])
def test_odd_and_huge_shapes_have_a_choice_of_legal_launches(name):
    long_k = 10**8 if name == "tensor_cores" else 10**9
    sizes = [(1, 1, 1, 1), (5, 131, 3, 1), (5000, 3, 37, 1), (7, 7, long_k, 1), (8, 10**7, 8, 100), (3, 5, 2, 10**6)]
    shared = TN | {"dtype": "float32" if name == "tiled" else "float16"}
    for shape in shapes_of(sizes, shared):
        choices = launches_of(name, shape, RTX_3090)
        assert len(choices) > 1, shape
        for launch in (launch for launches in choices for launch in launches):
            assert 0 < launch.grid[0] < 2**31 and launch.grid[1] <= 65_535 and launch.shared <= RTX_3090.shared_bytes


@pytest.mark.parametrize(("k", "fewest_parts"), [(500_000, 1), (2_000_000, 4)])
def test_tensor_cores_split_a_sum_that_would_drift(k, fewest_parts):
    choices = launches_of("tensor_cores", {"m": 1024, "n": 256, "k": k, "dtype": "float16"})
    assert min(launches[0].grid[1] for launches in choices) == fewest_parts


def test_k_is_split_only_while_the_gpu_has_room():
    shape = {"m": 512, "n": 512, "k": 4096}
    assert max(len(launches) for launches in launches_of("tiled", shape)) == 2
    assert max(len(launches) for launches in launches_of("tiled", shape, builtins.SMALL_GPU)) == 1


@pytest.mark.parametrize(
    ("shape", "device", "solvers"),
    [
        ({}, builtins.H100, "tiled library"),
        ({"n": 8}, T4, "tiled skinny library"),
        ({"dtype": "bfloat16", "m": 1}, builtins.A100, "tensor_cores skinny library"),
        ({"dtype": "float16", "m": 1}, T4, "skinny library"),
        ({"dtype": "bfloat16", "m": 1}, T4, "library"),
        ({"k": 2**30}, builtins.H100, "library"),
        *(({"dtype": other}, builtins.H100, "") for other in gemm.fields["dtype"].choices if other not in DTYPES),
    ],
    ids=str,
)
def test_solvers_apply_or_say_why_not(shape, device, solvers):
    g = builtins.geometry(gemm, {"m": 64, "n": 64, "k": 64} | shape)
    reasons = {solver.name: solver.refusal(device, g) for solver in gemm.solvers if solver.runs_on("cuda")}
    assert [name for name, reason in reasons.items() if not reason] == solvers.split()
    assert all(reason.startswith("needs") for reason in reasons.values() if reason)
