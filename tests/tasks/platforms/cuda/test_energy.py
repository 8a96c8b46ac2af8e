"""Energy per call, through `Runner` and the CUDA back end, on a stub GPU whose true energy is known."""

import functools
import sys

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.cpu_rank import HarmlessWatchdog, Rank, doubling, python_solver
from support.gpus import compile_cuda
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.runner.messages import Batch, Job, RunnerSettings
from warptune.tasks.runner.runner import Runner
from warptune.tasks.spec.dataset import make_dataset

SOURCE = 'extern "C" __global__ void kernel(float* y) { y[0] = 0; }'
FAST, THRIFTY = (4000, 500), (5000, 300)  # microseconds, watts


@pytest.fixture
def gpu(monkeypatch):
    return stub_gpu.install(monkeypatch)


@functools.cache
def binary():
    return compile_cuda(SOURCE, ("kernel",), "sm_90")


def run(tmp_path, gpu, *kernels, in_place=False, **batch):
    """The last report. Each kernel is a time and a power; in place, it draws less once its array has overflowed."""

    def kernel(launch):
        (time_us, gpu.watts), y = kernels[launch.block[0] - 1], launch.array(0, np.float32)
        if np.isinf(y[0]):
            gpu.watts /= 2
        with np.errstate(over="ignore"):
            y[0] = y[0] * np.float32(1e30) if in_place else 1e30
        return time_us

    gpu.teach(kernel=kernel)
    operation = wt.Operation(
        name="op",
        fields={},
        arguments=lambda g, rng: {"y": np.ones(1, np.float32) if in_place else wt.Out(1, np.float32)},
        reference=lambda g, a: {"y": np.float32([1e30])},
        solvers=[wt.Cuda(name="k", source="k.cu", entry="kernel", launch=print)],
    )
    jobs = tuple(Job(n, "k", {}, "hash", (wt.Launch(1, n + 1),), False) for n in range(len(kernels)))
    bench = Runner(CudaBackend(), {"op": operation}, RunnerSettings(timeout_s=5), HarmlessWatchdog(tmp_path / "box"))
    batch = Batch(problem=0, operation="op", geometry={}, jobs=jobs, report_every_s=99, **{"with_energy": True} | batch)
    return list(bench.run(batch, {"hash": binary()}, functools.partial(make_dataset, operation, wt.Values({}))))[-1]


@pytest.mark.parametrize("period_s", [0.02, 0.1])
def test_energy_is_right_for_calls_far_shorter_and_far_longer_than_a_step_of_the_counter(tmp_path, gpu, period_s):
    gpu.energy_period_us, kernels = period_s * 1e6, [FAST, THRIFTY, (300, 200), (700_000, 400)]
    outcomes = run(tmp_path, gpu, *kernels).outcomes
    assert [one.energy_uj for one in outcomes] == pytest.approx([us * watts for us, watts in kernels], rel=0.02)
    assert [one.time_us for one in outcomes] == pytest.approx([us for us, _ in kernels], abs=2.1)


@pytest.mark.parametrize("counter", ["missing", "stuck"])
def test_sampled_power_stands_in_for_the_counter_once_it_has_forgotten_the_last_config(tmp_path, gpu, counter):
    gpu.energy_counter = counter
    outcomes = run(tmp_path, gpu, FAST, THRIFTY).outcomes
    assert [one.energy_uj for one in outcomes] == pytest.approx([2e6, 1.5e6], rel=0.02)


def test_in_place_arguments_are_restored_and_that_is_not_counted(tmp_path, gpu):
    gpu.copy_us = 3000
    (outcome,) = run(tmp_path, gpu, THRIFTY, in_place=True).outcomes
    assert outcome.energy_uj == pytest.approx(1.5e6, rel=0.03)


def test_a_final_goes_on_until_energies_are_settled_and_not_times(tmp_path, gpu):
    fast, thrifty, wasteful = run(tmp_path, gpu, FAST, (9000, 220), (4000, 900), final=True).outcomes
    assert len(wasteful.samples_uj) < len(fast.samples_uj) == len(thrifty.samples_uj) == len(thrifty.samples_us)
    assert thrifty.energy_uj < fast.energy_uj


def test_a_python_solver_is_measured_like_a_kernel(tmp_path, gpu):
    def twice(launch):
        gpu.watts = 250
        return launch.emulate() and 2000

    def call(out, x, n):
        np.add(x, x, out=out)

    gpu.teach(cupy_add__float32_float32_float32=twice)
    (outcome,) = Rank(tmp_path, doubling(python_solver(call), 8), CudaBackend()).run(with_energy=True)
    assert outcome.energy_uj == pytest.approx(250 * 2000, rel=0.02)


def test_tuning_for_time_reads_no_energy(tmp_path, gpu):
    (outcome,) = run(tmp_path, gpu, FAST, with_energy=False).outcomes
    assert (outcome.status, outcome.energy_uj, outcome.samples_uj) == ("ok", None, ())


@pytest.mark.parametrize("counter", ["missing", "stuck"])
def test_a_gpu_without_a_sensor_is_an_error_of_set_up_and_blames_no_config(tmp_path, gpu, counter):
    gpu.energy_counter, gpu.has_power = counter, False
    report = run(tmp_path, gpu, FAST)
    assert report.outcomes == () and report.failure.bad_spec and "neither for this GPU" in report.failure.reason


def test_without_nvml_the_error_names_the_package(tmp_path, monkeypatch):
    stub_gpu.install(monkeypatch)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    rank = Rank(tmp_path, doubling(python_solver(print)), CudaBackend())
    assert "Install nvidia-ml-py" in rank.reports(with_energy=True)[-1].failure.reason
