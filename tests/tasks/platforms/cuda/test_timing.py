"""What a rank stores when the host stalls, or when a solver is Python, on the stub GPU."""

import time

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.cpu_rank import HarmlessWatchdog, Rank, operation, python_solver
from support.gpus import compile_cuda
from warptune.tasks.core.records import HOST_BOUND
from warptune.tasks.platforms.cuda import timer as cuda_timer
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.runner.device.arena import Arena
from warptune.tasks.runner.messages import FIRST_CALL_S, RunnerSettings
from warptune.tasks.runner.timing import KernelSampler, ThrottleMonitor
from warptune.tasks.spec.dataset import make_dataset

SOURCE = 'extern "C" { __global__ void lasting(float us) {} __global__ void zero(float us, float* out) {} }'


def zero(launch):
    launch.array(1, np.float32, 4)[:] = 0
    return launch.scalar(0, np.float32)


@pytest.fixture
def gpu(monkeypatch):
    gpu = stub_gpu.install(monkeypatch)
    gpu.teach(lasting=lambda launch: launch.scalar(0, np.float32), zero=zero)
    return gpu


@pytest.fixture
def backend(gpu):
    return CudaBackend()


@pytest.fixture
def module(backend):
    return backend.load(compile_cuda(SOURCE, ("lasting", "zero"), "sm_90"))


@pytest.fixture
def launch(module):
    return lambda us, stream=None: module.function("lasting")((1,), (1,), (np.float32(us),), 0, stream)


def zeroing(*calls):
    """Each call is followed by a memset, which gives the right result."""
    solver = python_solver(*(lambda out, call=call: (call(), out.data.memset_async(0, out.nbytes)) for call in calls))
    return operation(solver, lambda rng: {"out": wt.Out(4, np.float32)}, lambda a: {"out": np.zeros(4)})


@pytest.mark.parametrize("stall_us", [0, 40, 60, 90, 150, 400, 5000])
@pytest.mark.parametrize(("true_us", "leader_us"), [(1.5, 1.7), (5.0, 5.5), (20.0, 21.0)])
def test_stall_in_the_checked_call_leaves_the_time_true(gpu, backend, module, tmp_path, stall_us, true_us, leader_us):
    op, g = zeroing(lambda: None), wt.Values({})
    arena = Arena(backend, op, g, make_dataset(op, g, 0))
    kernel = backend.bind(module, "zero", [wt.Launch(1, 1)], {"us": np.float32(true_us), **arena.arguments})
    watch = KernelSampler(
        lambda _: kernel,
        arena,
        RunnerSettings(timeout_s=5),
        HarmlessWatchdog(tmp_path / "box"),
        ThrottleMonitor(backend),
    )
    gpu.stalls_us["launch"] = [0, stall_us]  # the first is the gate's

    watch.run_once()
    watch.race(leader_us)

    assert not gpu.stalls_us["launch"]
    assert watch.samples == pytest.approx(7 * [true_us], rel=0.08)


def test_work_on_the_default_stream_is_timed_like_work_on_ours(backend, launch):
    import cupy

    ours, default = (backend.bind_python(lambda on=on: launch(13, on)) for on in (None, cupy.cuda.Stream.null))
    assert default.sample(8, 3, None) == pytest.approx(ours.sample(8, 3, None), rel=0.01)
    assert default.sample(8, 1, None) == pytest.approx([13], rel=0.05)
    assert not default.is_host_bound


@pytest.mark.parametrize("other_us", [0, 300])
def test_slow_first_wait_is_not_taken_for_work_on_another_stream(gpu, backend, launch, monkeypatch, other_us):
    import cupy

    other, wait = cupy.cuda.Stream(non_blocking=True), cuda_timer.Timer._wait_for_ours

    def wait_and_slow_the_next(timer):
        wait(timer)
        gpu.stalls_us["synchronize"].append(4 * cuda_timer.STRAY_US)

    monkeypatch.setattr(cuda_timer.Timer, "_wait_for_ours", wait_and_slow_the_next)
    kernel = backend.bind_python(lambda: (launch(13), other_us and launch(other_us, other)))
    assert kernel.sample(8, 1, None) == pytest.approx([other_us or 13], rel=0.05)


def test_host_bound_times_are_marked_and_warned_of(gpu, backend, launch, tmp_path):
    def working(host_us, gpu_us):
        def call():
            gpu.now_us += host_us
            launch(gpu_us)

        return call

    calls = [working(5, 13), working(100, 2000), working(300, 20_000), working(300, 13), working(20_000, 13)]
    rank = Rank(tmp_path, zeroing(*calls), backend)

    assert not any(report.warnings for report in rank.reports([0, 1, 2], baseline=True))
    reports = rank.reports(baseline=True)
    assert [one.detail for report in reports for one in report.outcomes] == ["", "", "", HOST_BOUND, HOST_BOUND]
    (warning,) = {warning for report in reports for warning in report.warnings}
    assert "op's solver python are host-bound" in warning


def test_only_a_python_solvers_first_call_may_outlast_the_timeout(backend, tmp_path):
    class Box(HarmlessWatchdog):
        def arm(self, limit_s, is_timeout, allowance_s=0.0):
            self.limits.append(round(limit_s + allowance_s))

    rank = Rank(tmp_path, zeroing(time.time), backend, Box(tmp_path / "box"), timeout_s=10)
    assert rank.statuses() == ["ok"]
    first, *later = rank.box.limits
    assert (first, set(later)) == (10 + FIRST_CALL_S, {10})
