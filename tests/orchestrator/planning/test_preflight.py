import pytest

import warptune as wt
from support.cpu_rank import doubling, operation
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.planning.preflight import preflight
from warptune.storage.shapes import Shape
from warptune.tasks.core.devices import Device, cpu_device
from warptune.tasks.core.errors import SetupError, SpecError
from warptune.tasks.programs import mpi


def try_out(spec, device=None):
    (device_op,) = Planner({spec: [Shape({})]}, Options(), print).device_ops(device or cpu_device())
    return preflight(device_op)


def test_a_cuda_entry_may_be_named_only_by_a_macro(tmp_path):
    (tmp_path / "k.cu").write_text('extern "C" __global__ void NAME(float* out, const float* x, int n) {}')

    def named(name):
        settings = {"launch": lambda g, c: wt.Launch(1, 1), "defines": lambda g: {"NAME": name}}
        return doubling(wt.Cuda(name="k", source=tmp_path / "k.cu", entry="twice", **settings))

    gpu = Device("cuda", "GPU", "sm_90", 1)
    assert try_out(named("twice"), gpu)
    with pytest.raises(SpecError, match="has no function 'twice'"):
        try_out(named("thrice"), gpu)


def test_a_commands_mistakes_show_before_the_run(tmp_path, monkeypatch):
    with pytest.raises(SpecError, match=r"run failed.*there is no 'tile'"):
        try_out(doubling(wt.Command(name="p", run=lambda g, c: ["./p", c.tile])))
    with pytest.raises(SpecError, match="becomes a file"):
        solver = wt.Command(name="p", run=["./p"])
        try_out(operation(solver, lambda rng: {"../y": rng.random(1)}, lambda a: a))
    monkeypatch.setattr(mpi, "search_path", lambda: str(tmp_path))
    with pytest.raises(SetupError, match="needs mpiexec"):
        try_out(doubling(wt.Command(name="p", run=["./p"], ranks=2)))
