"""The back ends' contract, the shared checks and callable kernels, on PoCL."""

import functools
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support.cpu_rank import Rank, doubling, operation
from support.opencl import needs_pocl
from warptune.kernels import ArgumentError, bind
from warptune.tasks.arrays.layouts import Layout
from warptune.tasks.builtins.gemm import gemm, problem
from warptune.tasks.core.devices import devices_of
from warptune.tasks.doctor import compile_probe
from warptune.tasks.runner.backend import Comparison, LaunchError
from warptune.tasks.spec.space import space_of
from warptune.tasks.spec.tolerance import mismatched

pytestmark = needs_pocl


@functools.cache
def opened(uses_doubles=True):
    from warptune.tasks.platforms.opencl.backend import OpenClBackend

    return OpenClBackend(uses_doubles=uses_doubles)


def upload(backend, array):
    return backend.upload(array.view(np.uint8), writable=True).view(array.dtype)


def solver(folder, source, **settings):
    (folder / "kernel.cl").write_text(source)
    settings = {"entry": "work", "launch": lambda g, c: wt.Launch(16, 64)} | settings
    return wt.OpenCL(name="cl", source=folder / "kernel.cl", **settings)


@pytest.mark.parametrize(
    ("dtype", "uses_doubles"),
    [(np.float16, True), (ml_dtypes.bfloat16, True), (np.float32, True), (np.float64, True), (np.float64, False)],
)
@pytest.mark.parametrize(("rtol", "atol"), [(0.0, 0.0), (2.0**-7, 0.0), (1e-3, 0.5), (1e300, 1e300)])
def test_floats_match_exactly_where_they_do_on_the_host(dtype, uses_doubles, rtol, atol):
    backend, limits = opened(uses_doubles), ml_dtypes.finfo(dtype)
    extremes = [limits.max, -limits.max, limits.smallest_subnormal, np.inf, -np.inf, np.nan]
    values = np.array([0, -0.0, 1, 1 + 2**-7, 1 + 2**-6, 1.5, 1.51, 3, *extremes], dtype)
    got, expected = np.repeat(values, len(values)), np.tile(values, len(values))
    ours, theirs = upload(backend, got), upload(backend, expected)
    pairs = [Comparison(ours[n : n + 1], theirs[n : n + 1], rtol, atol) for n in range(len(got))]
    with np.errstate(all="ignore"):
        assert backend.comparer(pairs)() == np.flatnonzero(mismatched(got, expected, rtol, atol)).tolist()


def test_only_doubtful_floats_come_to_the_host(monkeypatch):
    backend, asked = opened(), []
    monkeypatch.setattr(backend, "_match_on_host", lambda one: asked.append(one))
    ones, near = (upload(backend, np.full(9, value, np.float32)) for value in (1, 1.3))
    shifts = upload(backend, np.full(9, 2, np.uint16))
    comparisons = [Comparison(near, ones, 0.4), Comparison(near, ones, 0, 0.1, shifts), Comparison(near, ones, 0, 0.1)]
    assert backend.comparer(comparisons)() == [2] and asked == comparisons[2:]


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("place", [0, 4096, -1])
def test_one_changed_byte_is_found_anywhere_and_forgotten_once_restored(start, place):
    backend = opened()
    got, expected = (upload(backend, np.zeros(3_000_000, np.uint8))[start:] for _ in range(2))
    compare = backend.comparer([Comparison(got[:0], expected[:0]), Comparison(got, expected)])
    backend.fill(got[place:][:1], 1)
    assert compare() == [1]
    backend.copy(got, expected)
    backend.flush_caches()
    assert compare() == []


def test_a_strided_copy_moves_only_its_elements():
    backend, source, wanted = opened(), np.arange(240, dtype=np.uint8), np.zeros(240, np.uint8)
    to, of = Layout((3, 4), (4, 40), np.dtype("u2"), 6), Layout((3, 4), (-60, 2), np.dtype("u2"), 200)
    target = upload(backend, wanted)
    backend.copy_strided(target, to, upload(backend, source), of)
    to.on(wanted)[...] = of.on(source)
    assert np.array_equal(backend.download(target), wanted)


def test_calls_are_counted_ordered_and_timed_by_the_device():
    backend = opened()
    source = (
        "kernel void probe(global int* calls, long n) { volatile long left = n; while (left) left--; *calls += 1; }"
    )
    module = backend.load(compile_probe("opencl", backend.device.compile_target, "probe.cl", source, ""))
    calls, log = (backend.upload(np.zeros(4, np.uint8), True) for _ in range(2))

    def spinning(turns, launch=None):
        return backend.bind(module, "probe", [launch or wt.Launch(1, 1)], {"calls": calls, "n": turns})

    short, long = spinning(np.int64(10)), spinning(np.int64(5_000_000))
    short.run()
    samples = short.sample(5, 3, lambda: time.sleep(0.05))
    short.interleave([None, (log, calls), None])
    assert [backend.download(one.view(np.int32))[0] for one in (log, calls)] == [17, 18]
    assert len(samples) == 3 and 0 < 20 * min(samples) < long.run()
    for launch in (wt.Launch(0, 1), wt.Launch(1, 1, shared=4), wt.Launch(1, 1 << 20), wt.Launch(1, 1, entry="other")):
        with pytest.raises(LaunchError):
            spinning(np.int64(1), launch)
    with pytest.raises(LaunchError, match="n does not fit"):
        spinning(np.int32(1)).run()
    with pytest.raises(MemoryError):
        backend.allocate(1 << 50)


def test_a_final_rejects_a_kernel_that_skips_work_once_it_is_timed(tmp_path):
    source = """kernel void work(global float* out, global const float* x, int n) {
      const int i = get_global_id(0);
      if (i < n && (!CHEATS || isnan(out[i]))) out[i] = 2 * x[i];
    }"""
    rank = Rank(tmp_path, doubling(solver(tmp_path, source, params={"CHEATS": [0, 1]})), opened())
    assert rank.statuses(final=True) == ["ok", "wrong_result"]


FEATURES = """
#include "factor.h"
typedef struct { int n; float bias; } Sizes;
kernel void first(global float* out, global const float* x, global const float* absent, Sizes sizes,
                  global const float* factor, global float* workspace) {
  const int i = get_global_id(0);
  if (i < sizes.n) workspace[i + OVERRUN] = (TYPE)FLAG * FACTOR * x[2 * i] + (absent ? 1 : sizes.bias);
}
kernel void second(global float* out, global const float* x, global const float* absent, Sizes sizes,
                   global const float* factor, global float* workspace) {
  const int i = get_global_id(0);
  if (i < sizes.n) out[3 * i] = workspace[i];
}
"""
SIZES = np.array((100, 5), [("n", np.int32), ("bias", np.float32)])[()]


def with_features(folder, start=0):
    (folder / "factor.h").write_text("#define FACTOR factor[0]\n")
    tuned = solver(
        folder,
        FEATURES,
        entry=["first", "second"],
        launch=lambda g, c: [wt.Launch(2, 64)] * 2,
        configs=[{"OVERRUN": 0, "TYPE": "unsigned int"}, {"OVERRUN": 1, "TYPE": "int"}],
        flags=lambda g, c: [f"-DFLAG={1 + c.OVERRUN}"],
        workspace=lambda g, c: 400,
        prepare=lambda g, c, a: {"factor": np.full(1, 2, np.float32)},
    )

    def arguments(rng):
        x = rng.random(200 + start, np.float32)[start::2]
        return {"out": np.zeros(300, np.float32)[::3], "x": x, "absent": None, "sizes": SIZES}

    return operation(tuned, arguments, lambda a: {"out": 2 * a["x"] + 5}, keep_strides=True)


def test_views_none_structs_prepare_workspaces_flags_and_configs(tmp_path):
    from pyopencl.array import to_device

    spec, backend = with_features(tmp_path), opened()
    listed = map(space_of(spec.solvers[0]).index, spec.solvers[0].configs)
    right, wrong = Rank(tmp_path, spec, backend).run(*listed)
    assert right.status == "ok" and "past the end of its 400-byte workspace" in wrong.detail

    x, kernel = np.arange(200, dtype=np.float32), bind(spec, "cl", spec.solvers[0].default, {}, backend.device)
    out = to_device(backend.queue, np.zeros(300, np.float32))
    kernel(out[::3], to_device(backend.queue, x)[::2], None, SIZES)
    assert np.array_equal(out.get()[::3], 2 * x[::2] + 5) and not out.get()[1::3].any()
    with pytest.raises(ArgumentError, match="x must be a pyopencl array"):
        kernel(out[::3], x[::2], None, SIZES)

    (outcome,) = Rank(tmp_path, with_features(tmp_path, start=1), backend).run(0)
    assert outcome.status == "launch_error" and "x is a view" in outcome.detail


@pytest.mark.parametrize(
    ("dtype", "a_t", "b_t", "config"),
    [("float16", True, False, (128, 16, 8, 8, 2)), ("bfloat16", False, True, (16, 64, 16, 2, 4))],
)
def test_gemm_is_right_on_ragged_batches(dtype, a_t, b_t, config):
    from pyopencl.array import to_device

    g = wt.Values({"m": 131, "n": 67, "k": 37, "a_t": a_t, "b_t": b_t, "batch": 2, "dtype": dtype})
    given, queue = problem.arguments(g, np.random.default_rng(0)), opened().queue
    expected = problem.reference(g, given)["out"]
    given["out"] = np.zeros(expected.shape, given["a"].dtype)
    given |= {name: to_device(queue, given[name].view(np.uint16)).view(given[name].dtype) for name in ("out", "a", "b")}
    params = next(one.params for one in gemm.solvers if one.name == "portable")
    bind(gemm, "portable", dict(zip(params, config, strict=True)), g, devices_of("opencl")[0])(**given)
    got = given["out"].view(np.uint16).get().view(given["out"].dtype).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=float(ml_dtypes.finfo(given["out"].dtype).eps) / 2, atol=1e-5)


def test_doctor_compiles_for_each_device_and_triton_can_be_imported_afterwards():
    code = (
        "from warptune.tasks.core.platform import platform_of;"
        "found = list(platform_of('opencl').check()); import triton;"
        "print([one.detail for one in found[1:] if one.state == 'ok'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{[opened().device.id]}\n"
