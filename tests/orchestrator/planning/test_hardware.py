"""Which devices a run uses, and how a machine's cores are divided."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.orchestrator.cluster.placement import CpuNeeds, place_ranks
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning import hardware
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.planning.workload import make_workload
from warptune.tasks.core.devices import Device, cpu_device
from warptune.tasks.core.errors import OptionError, SetupError
from warptune.tasks.platforms.cuda.driver import devices, libcuda
from warptune.tasks.spec.loading import load_spec

H100, A100 = Device("cuda", "H100", "sm_90", 132), Device("cuda", "A100", "sm_80", 108)


@pytest.fixture(autouse=True)
def three_gpus(monkeypatch):
    monkeypatch.setattr(libcuda, "gpus", lambda: [("H100", 9, 0, 132), ("H100", 9, 0, 132), ("A100", 8, 0, 108)])
    monkeypatch.setattr(devices, "driver_version", lambda: 13_000)


def chosen(**options):
    notes, options = [], Options(**options)
    planner = Planner(make_workload(load_spec("gemm"), ())[0], options, notes.append)
    return hardware.local_devices(planner, options, notes.append), " ".join(notes)


def test_gpus_are_used_if_a_chosen_solver_can(monkeypatch):
    monkeypatch.setattr(devices, "require_cuda", lambda: None)
    monkeypatch.setenv("WARPTUNE_OPENCL_DEVICES", "")
    no_cpu = "gemm: skipped the solver blocked, which needs the CPU (--device cpu or all)."
    no_opencl = "gemm: skipped the solver portable, which needs an OpenCL device."

    assert chosen() == ([H100, A100], no_cpu)
    assert chosen(ranks=2)[0] == [H100]
    assert chosen(device="all") == ([H100, A100, cpu_device()], "")
    assert "portable" not in chosen(device="cpu")[1]
    assert chosen(solvers=("tiled", "portable"))[1] == no_opencl
    assert chosen(solvers=("blocked",)) == ([cpu_device()], "")
    with pytest.raises(OptionError, match="this machine has 3"):
        chosen(ranks=4)


@pytest.mark.parametrize("mode", ["compile_only", "dry_run"])
def test_what_needs_no_gpu_asks_for_an_architecture_when_there_is_none(monkeypatch, mode):
    monkeypatch.setattr(libcuda, "gpus", list)

    with pytest.raises(SetupError, match="Name one with --arch"):
        chosen(device="cuda", **{mode: True})


def test_solvers_for_the_cpu_alone_are_compiled_for_it_whatever_the_arch():
    found, notes = chosen(solvers=("blocked",), compile_only=True, archs=("sm_90",))
    assert found == [cpu_device()] and "--arch is not used" in notes
    with pytest.raises(OptionError, match="none of the chosen solvers"):
        chosen(solvers=("blocked",), compile_only=True, archs=("sm_90",), device="cuda")


def test_the_cpu_is_suggested_only_if_a_chosen_solver_runs_there(monkeypatch):
    monkeypatch.setattr(libcuda, "gpus", list)

    with pytest.raises(SetupError, match="Or tune with --device cpu"):
        chosen(device="cuda")
    with pytest.raises(SetupError, match=r"no NVIDIA driver(?!.*--device cpu)"):
        chosen(device="cuda", solvers=("tiled",))


def test_a_machine_with_a_gpu_but_without_the_extra_is_told_so(monkeypatch):
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda _: None)

    found, notes = chosen()
    assert found == [cpu_device()] and "the `cuda` extra is missing" in notes
    with pytest.raises(SetupError, match="the `cuda` extra is missing"):
        chosen(device="cuda")


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 32), st.integers(1, 2), st.integers(1, 8), st.booleans())
def test_ranks_keep_whole_cores_from_each_other_and_from_compilers_where_there_are_enough(
    cores, threads, ranks, openmp
):
    topology = tuple(tuple(core + cores * thread for thread in range(threads)) for core in range(cores))

    layout = place_ranks(topology, (), ranks, CpuNeeds(threads=openmp))

    taken = [cpu % cores for place in layout.placements for cpu in place.cpus]
    overlaps = bool(set(taken) & {cpu % cores for cpu in layout.compiler_cpus})
    assert len(layout.placements) == ranks and layout.compilers >= 1
    assert len(set(taken)) == len(taken) or ranks > cores
    assert {place.shares_cores for place in layout.placements} == {overlaps}
    assert not overlaps or ranks >= cores or (openmp and cores < 4)
