import numpy as np
import pytest

import warptune as wt
from support.cpu_rank import c_solver, doubling, operation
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


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda g, c, a: {}, "It takes 4"),
        (lambda g, c, a: {"table": np.zeros(4)}, "`int\\* table` is given 'table', which is float64"),
        (lambda g, c, a: {"table": np.zeros(1, "i4,i4")[0]}, "is given 'table', a struct by value. Give an array"),
        (lambda g, c, a: {"table": None, "n": None}, "`int n` is given 'n', None"),
        (lambda g, c, a: 1 / 0, "prepare failed.*ZeroDivisionError"),
    ],
)
def test_a_signature_is_compared_with_the_prepared_arguments(tmp_path, prepare, message):
    source = "void kernel(float* out, const float* x, int n, int* table) {}"
    with pytest.raises(SpecError, match=message):
        try_out(doubling(c_solver(tmp_path, source, prepare=prepare)))


def test_a_prepare_that_needs_the_device_is_left_to_the_ranks(tmp_path):
    def prepare(g, c, a):
        raise RuntimeError(f"no GPU has the address {a.address('x')}")

    assert try_out(doubling(c_solver(tmp_path, "void kernel(void) {}", prepare=prepare)))


def test_a_command_takes_no_view_and_no_none():
    for value in (None, np.zeros(8)[::2]):
        arguments = {"y": wt.Out(1, np.float32), "x": value}
        op = operation(
            wt.Command(name="p", run=["./p"]), lambda _, a=arguments: a, lambda a: {"y": 1}, keep_strides=True
        )
        with pytest.raises(SpecError, match="'x' becomes a file, so it cannot be"):
            try_out(op)


@pytest.mark.parametrize(("large_bytes", "references"), [(1 << 20, 1), (0, 0)])
def test_a_large_reference_is_left_to_the_workers(tmp_path, monkeypatch, large_bytes, references):
    monkeypatch.setattr("warptune.orchestrator.planning.preflight._LARGE_BYTES", large_bytes)
    made = try_out(doubling(c_solver(tmp_path, "void kernel(float* out, const float* x, int n) {}")))
    assert [list(dataset.expected) for dataset in made.values()] == [["out"]] * references
    with pytest.raises(SpecError, match="kernel"):
        try_out(doubling(c_solver(tmp_path, "void kernel(float* out) {}")))
