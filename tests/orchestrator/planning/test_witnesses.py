"""Which configs are called, for their agreement to stand in for a reference."""

import pytest

import warptune as wt
from support.triton_kernels import shift, shift_arguments
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.planning.witnesses import WitnessSearch
from warptune.storage.shapes import Shape
from warptune.tasks.compilers.jobs import Compiled
from warptune.tasks.core.devices import typical_gpu


def witnesses(configs, monkeypatch, grid=lambda g, c: 1):
    monkeypatch.setattr("warptune.orchestrator.planning.witnesses.kernels_in", lambda job, binary: {})
    solver = wt.Triton(name="t", kernel=shift, configs=configs, grid=grid)
    operation = wt.Operation(name="op", fields={"n": int}, arguments=shift_arguments, reference=print, solvers=[solver])
    (device_op,) = Planner({operation: [Shape({"n": 64})]}, Options(), print).device_ops(typical_gpu("gfx942"))
    found = []
    WitnessSearch(
        device_op.problems[0], lambda job, then: then(Compiled(job.key().encode())), found.extend, print
    ).start()
    return found


@pytest.mark.parametrize("option", ["num_warps", "num_ctas", "waves_per_eu", "kpack"])
def test_configs_that_differ_only_in_a_compilers_option_share_one_vote(option, monkeypatch):
    configs = [{"BLOCK": block, option: value} for block, value in [(16, 1), (64, 1), (64, 2), (64, 4)]]
    found = witnesses(configs, monkeypatch)
    assert len(found) == 4 and {one.blocks for one in found} == {'{"BLOCK":16}', '{"BLOCK":64}'}


def test_a_config_whose_grid_fails_is_passed_over(monkeypatch):
    found = witnesses([{"BLOCK": one} for one in (16, 32, 64)], monkeypatch, lambda g, c: 1 + 32 // abs(c.BLOCK - 32))
    assert [one.config for one in found] == ["BLOCK=16", "BLOCK=64"]
