import itertools
import random
import tracemalloc

import numpy as np
import pytest

from support import host_builds
from warptune.tasks.builtins import gemm as spec
from warptune.tasks.compilers import nvrtc
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.fields import make_geometry
from warptune.tasks.space import Space
from warptune.tasks.values import Values

TILED, BLOCKED, LIBRARY = spec.gemm.solvers
TRANSPOSES = list(itertools.product([False, True], repeat=2))
# m, n, k, batch: ones, primes, whole vectors that fill no tile, and whole tiles.
AWKWARD = [(1, 1, 1, 1), (37, 13, 67, 2), (131, 1, 5, 1), (1, 131, 3, 3), (12, 20, 1036, 1), (128, 8, 64, 1)]
GUARD = 64


def geometry(m, n, k, batch=1, a_t=False, b_t=False):
    given = {"m": m, "n": n, "k": k, "batch": batch, "a_t": a_t, "b_t": b_t}
    return Values(make_geometry(spec.gemm.fields, given, "test"))


def configs(solver, keep):
    space = Space(solver.params)
    return [c for c in map(space.values, range(space.size)) if keep(c)]


SOUND = configs(TILED, spec.is_sound)
VALID_C = configs(BLOCKED, lambda c: BLOCKED.valid(None, c))


def blas_product(g, a, b):
    """Written from BLAS's definition, on flat memory, and not with the spec's views."""
    i, j, step = np.arange(g.m)[:, None], np.arange(g.n)[None, :], np.arange(g.k)
    at_a = step[None, :] + i * g.k if g.a_t else i + step[None, :] * g.m
    at_b = j + step[:, None] * g.n if g.b_t else step[:, None] + j * g.k
    pairs = zip(a.reshape(g.batch, -1).astype(float), b.reshape(g.batch, -1).astype(float), strict=True)
    return np.concatenate([(one_a[at_a] @ one_b[at_b]).ravel(order="F") for one_a, one_b in pairs])


def assert_right(g, run):
    """Every array lies between NaNs, so that a read or a write outside it shows."""
    arguments = spec.arguments(g, np.random.default_rng(0))
    arguments["out"] = np.full(arguments["out"].shape, np.nan, np.float32)
    padded = {name: np.pad(arguments[name].ravel(), GUARD, constant_values=np.nan) for name in ("out", "a", "b")}
    arguments |= {name: whole[GUARD:-GUARD].reshape(arguments[name].shape) for name, whole in padded.items()}
    run(arguments)
    expected = np.pad(blas_product(g, arguments["a"], arguments["b"]), GUARD, constant_values=np.nan)
    np.testing.assert_allclose(padded["out"], expected, atol=1e-4, err_msg=repr(g))


@pytest.mark.parametrize(("a_t", "b_t"), TRANSPOSES)
def test_reference_and_library_follow_the_blas_convention(a_t, b_t):
    for shape in [*AWKWARD, (2050, 3, 2100, 2), (2, 2050, 3, 1)]:
        g = geometry(*shape, a_t, b_t)
        assert_right(g, lambda a, g=g: np.copyto(a["out"], spec.reference(g, a)["out"]))
        assert_right(g, lambda a, g=g: LIBRARY.call(g, Values({}), **a))


@pytest.mark.parametrize(("a_t", "b_t"), TRANSPOSES)
def test_reference_and_library_copy_no_whole_operand(a_t, b_t, monkeypatch):
    monkeypatch.setattr(spec, "REFERENCE_BLOCK", 1 << 14)
    g = geometry(64, 4, 50_000, 1, a_t, b_t)
    arguments = spec.arguments(g, np.random.default_rng(0))
    tracemalloc.start()
    LIBRARY.call(g, Values({}), **arguments | spec.reference(g, arguments))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < arguments["b"].nbytes / 2


@pytest.mark.parametrize("c", [Values(BLOCKED.default), *random.Random(0).sample(VALID_C, 6)], ids=repr)
def test_c_solver_is_right(c):
    source = host_builds.macro_lines(c) + (BLOCKED.folder / BLOCKED.source).read_text()
    built = host_builds.build(["cc", *BLOCKED.flags, "-Wall", "-Werror", "-x", "c"], source)
    for shape, transposes in itertools.product([*AWKWARD, (401, 29, 521, 1)], TRANSPOSES):
        assert_right(geometry(*shape, *transposes), lambda a: host_builds.call_c(built.gemm, a.values()))


def sample_of_tiled():
    large = {"tile_m": 128, "tile_n": 128, "thread_m": 8, "thread_n": 8, "threads": 256, "depth": 8}
    skinny = {"tile_m": 8, "tile_n": 1, "thread_m": 4, "thread_n": 1, "threads": 256, "depth": 4}
    chosen = [*map(Values, (TILED.default, large, skinny)), *random.Random(0).sample(SOUND, 5)]
    return list(zip(chosen, itertools.cycle(TRANSPOSES)))


@pytest.mark.parametrize(("c", "transposes"), sample_of_tiled(), ids=repr)
def test_cuda_source_is_right_on_the_cpu(c, transposes):
    macros = {**c, **TILED.defines(geometry(1, 1, 1, 1, *transposes))}
    kernel = host_builds.build_cuda((TILED.folder / TILED.source).read_text(), "gemm", macros)
    for shape in AWKWARD:
        g = geometry(*shape, *transposes)
        launch = TILED.launch(g, c)
        assert_right(g, lambda a, launch=launch: kernel(launch.grid, launch.block, a.values()))


@pytest.mark.parametrize(
    ("arch", "c", "transposes"),
    [
        ("sm_80", Values(TILED.default), (False, False)),
        ("sm_90", Values(TILED.default), (False, True)),
        ("sm_80", random.Random(1).choice(SOUND), (True, True)),
        ("sm_90", max(SOUND, key=spec.shared_bytes), (True, False)),
    ],
    ids=repr,
)
def test_cuda_source_compiles_without_a_warning(arch, c, transposes, tmp_path):
    tree = SourceTree("gemm.cu", (("gemm.cu", (TILED.folder / TILED.source).read_bytes()),))
    tree.write(tmp_path)
    macros = tuple(itertools.starmap(TILED.macro, {**c, **TILED.defines(geometry(1, 1, 1, 1, *transposes))}.items()))
    job = CompileJob(kind="cuda", target=arch, toolchain="", tree=tree, entries=TILED.entries, macros=macros)
    compiled = nvrtc.compile_job(job, tmp_path)
    assert compiled.binary and not compiled.log


@pytest.mark.parametrize("shape", [(512, 1, 500_000), (1024, 16, 500_000), (35, 8457, 4096), (8448, 48_000, 2816)])
def test_real_shapes_have_configs_that_fill_a_gpu(shape):
    g = geometry(*shape)
    valid = [c for c in SOUND if TILED.valid(g, c)]
    assert Values(TILED.default) in valid
    assert sum(spec.launch(g, c).grid[0] >= 64 for c in valid) >= 30


def test_odd_shapes_have_more_than_the_default():
    for m, n in itertools.product([1, 5, 13, 37, 131, 5000], repeat=2):
        g = geometry(m, n, 3)
        assert sum(TILED.valid(g, c) for c in SOUND) > 1, g


def test_grid_stays_inside_the_limits_of_y_and_z():
    assert spec.launch(geometry(8, 10**7, 8, batch=100), Values(TILED.default)).grid[1:] == (1, 1)
