"""An AMD GPU, from its arrays to a published kernel. `scripts/gpu-checks --amd` runs this."""

import json

import numpy as np
import pytest

import warptune as wt
from support import amd, builtins
from support.projects import ROOT
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.publish.gate import prepare
from warptune.tasks.core.devices import devices_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not devices_of("hip"), reason="needs an AMD GPU")]


def tuned(spec, shapes, folder):
    """A table for a spec, all of whose trials were right."""
    wt.tune(spec, shapes=shapes, db=folder / "db", device="hip", strategy="random", budget=5)
    assert {trial.status for trial in PerfDb.open(folder / "db").trials()} <= {"ok", "too_slow"}
    prepare(PerfDb.open(folder / "db"), folder / "tuned.json").write()
    return wt.load(folder / "tuned.json", spec=spec)


@amd.each_case
def test_a_built_in_is_right(operation, solver, shapes, config):
    assert builtins.check_on_gpu(operation, solver, shapes, config) == len(shapes)


def test_no_faulty_config_wins(tmp_path):
    result = wt.tune(ROOT / "examples/traps/traps_cuda.py", db=tmp_path, device="hip", timeout=5)
    passed = {json.loads(trial.config)["mode"] for trial in PerfDb.open(tmp_path).trials() if trial.status == "ok"}

    assert passed == {0, 1}
    assert [entry.config for entry in result.selected] == [{"mode": 1}]


def test_a_winner_is_published_and_called(tmp_path):
    import cupy

    a, b, out = cupy.ones((1, 64, 96), "f4"), cupy.ones((1, 48, 64), "f4"), cupy.zeros((1, 48, 96), "f4")
    kernel = tuned("gemm", "m=96,n=48,k=64", tmp_path).kernel("gemm", m=96, n=48, k=64)
    kernel(out, a, b, 96, 48, 64, 1, 0, 0)

    assert np.unique(out.get()).tolist() == [64]


def test_the_triton_example_is_tuned_and_called(tmp_path):
    import cupy

    a, b, c = cupy.ones((163, 41), "f2"), cupy.ones((41, 37), "f2"), cupy.zeros((163, 37), "f2")
    table = tuned(ROOT / "examples/triton_matmul/spec.py", "m=163,n=37,k=41", tmp_path)
    table.kernel("triton_matmul", m=163, n=37, k=41)(a, b, c, 163, 37, 41)

    assert np.unique(c.get()).tolist() == [41]


def test_moe_is_right_with_amds_options(tmp_path):
    layer = "M=64,E=4,N=256,K=256,top_k=2"
    result = wt.tune("moe", shapes=layer, db=tmp_path, device="hip", strategy="random", budget=5)

    assert not {trial.status for trial in PerfDb.open(tmp_path).trials()} & {"wrong_result", "crashed"}
    assert ["waves_per_eu" in entry.config for entry in result.selected] == [True]
