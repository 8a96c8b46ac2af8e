"""The shared checks and callable kernels, on PoCL. tests/gpu/test_contract.py has the back ends' contract."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support.cpu_rank import Rank, doubling, operation
from support.opencl import needs_pocl, opened
from support.rigs import ONE, OpenClRig
from warptune.kernels import ArgumentError, bind
from warptune.tasks.builtins.gemm import gemm, problem
from warptune.tasks.core.devices import devices_of
from warptune.tasks.runner.device.backend import Comparison, LaunchError
from warptune.tasks.spec.space import space_of

pytestmark = needs_pocl


def upload(backend, array):
    return backend.upload(array.view(np.uint8), writable=True).view(array.dtype)


def solver(folder, source, **settings):
    (folder / "kernel.cl").write_text(source)
    settings = {"entry": "work", "launch": lambda g, c: wt.Launch(16, 64)} | settings
    return wt.OpenCL(name="cl", source=folder / "kernel.cl", **settings)


def test_a_device_without_doubles_leaves_them_to_the_host():
    backend = opened(uses_doubles=False)
    ones, near = (upload(backend, np.full(9, value, np.float64)) for value in (1, 1 + 1e-12))
    assert backend.comparer([Comparison(near, ones, 1e-11), Comparison(near, ones, 1e-13)])() == [1]


def test_what_only_opencl_refuses():
    rig = OpenClRig()
    with pytest.raises(LaunchError, match="takes no shared="):
        rig.compiled(0, [wt.Launch(1, 1, shared=4)])
    with pytest.raises(LaunchError, match="n does not fit"):
        rig.backend.bind(rig.module, "spin", [ONE], {"calls": rig.counter, "n": np.int32(1)}).run()
    with pytest.raises(MemoryError):
        rig.backend.allocate(1 << 50)


def test_only_doubtful_floats_come_to_the_host(monkeypatch):
    backend, asked = opened(), []
    monkeypatch.setattr(backend, "_match_on_host", lambda one: asked.append(one))
    ones, near = (upload(backend, np.full(9, value, np.float32)) for value in (1, 1.3))
    shifts = upload(backend, np.full(9, 2, np.uint16))
    comparisons = [Comparison(near, ones, 0.4), Comparison(near, ones, 0, 0.1, shifts), Comparison(near, ones, 0, 0.1)]
    assert backend.comparer(comparisons)() == [2] and asked == comparisons[2:]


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


def test_a_callable_kernel_takes_a_slice_of_a_pools_array(tmp_path):
    from pyopencl.array import to_device
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    source = "kernel void work(global float* out, global const float* x, int n) { out[0] = 2 * x[0]; }"
    spec, backend = doubling(solver(tmp_path, source, launch=lambda g, c: wt.Launch(1, 1))), opened()
    pool = MemoryPool(ImmediateAllocator(backend.queue))
    both = to_device(backend.queue, np.arange(2048, dtype=np.float32), pool)
    bind(spec, "cl", {}, {}, backend.device)(both[:1000], both[1024:][:1000], 1000)
    assert both.get()[0] == 2048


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
