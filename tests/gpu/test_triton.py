"""Triton solvers on a real GPU."""

import numpy as np
import pytest
import triton
import triton.language as tl

import warptune as wt
from support.gpus import NEEDS_GPU
from support.triton_kernels import EXAMPLE, Tensor, shift, shifting
from warptune.kernels import bind
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.publish.gate import prepare
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices

pytestmark = NEEDS_GPU


def test_the_example_is_right_on_awkward_shapes(tmp_path):
    shapes = ["m=1,n=1,k=1", "m=163,n=37,k=41", "m=256,n=256,k=512"]
    result = wt.tune(EXAMPLE / "spec.py", shapes=shapes, db=tmp_path, strategy="random", budget=5)
    assert len(result.selected) == 3
    assert {trial.status for trial in PerfDb.open(tmp_path).trials()} <= {"ok", "too_slow"}


def test_both_ways_of_using_the_winner_compute(tmp_path):
    import cupy

    operation = shifting()
    wt.tune(operation, shapes="n=1000", db=tmp_path / "db")
    prepare(PerfDb.open(tmp_path / "db"), tmp_path / "tuned.json").write()
    x, ours, jitted = cupy.asarray(np.arange(1000, dtype="f4")), cupy.empty(1000, "f4"), cupy.empty(1000, "f4")

    wt.load(tmp_path / "tuned.json", spec=operation).kernel("shift", n=1000)(ours, x, 16, 1000)
    kernel = wt.tuned(tmp_path / "tuned.json", "shift")(shift)
    kernel[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](Tensor(jitted), Tensor(x), 16, 1000)
    cupy.cuda.runtime.deviceSynchronize()
    assert ours.get().tolist() == jitted.get().tolist() == list(range(16, 1016))


@triton.jit
def through_descriptors(out, x, by, n, BLOCK: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [n // 64, 64], [64, 1], [BLOCK, 64])
    target = tl.make_tensor_descriptor(out, [n // 64, 64], [64, 1], [BLOCK, 64])
    row = tl.program_id(0) * BLOCK
    target.store([row, 0], source.load([row, 0]) + by)


@pytest.mark.parametrize("rows", [16, 256])  # the second needs more than 48 KiB of shared memory
def test_tensor_descriptors_get_their_scratch_memory(rows):
    import cupy

    n, config = 64 * 1024, {"BLOCK": rows}
    operation = shifting(through_descriptors, params={"BLOCK": [rows]}, grid=lambda g, c: g.n // 64 // c.BLOCK)
    out = cupy.empty(n, "f4")
    bind(operation, "triton", config, {"n": n}, cuda_devices()[0])(out, cupy.asarray(np.arange(n, dtype="f4")), 16, n)
    assert np.array_equal(out.get(), np.arange(16, n + 16))
