"""Real specs through `Runner` and the CUDA back end, on a stub GPU."""

import functools
from pathlib import Path

import pytest

from support import stub_gpu
from support.gpus import compile_job, documented_statuses
from warptune.tasks.builder.builds import make_build
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.core.values import Values
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.runner.messages import Batch, Job, RunnerSettings
from warptune.tasks.runner.runner import Runner
from warptune.tasks.runner.watchdog import Watchdog
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.loading import load_spec

TRAPS = Path(__file__).parents[4] / "examples" / "traps" / "traps_cuda.py"
FAULTS = {3: "cudaErrorIllegalAddress", 5: "cudaErrorAssert", 12: "cudaErrorMisalignedAddress"}


class AbandonedError(Exception):
    pass


class Box(Watchdog):
    """Ends the batch and not the test's process."""

    def arm(self, *_, **__):
        pass

    def disarm(self):
        pass

    def abandon(self, reason):
        raise AbandonedError(reason)


@pytest.fixture
def gpu(monkeypatch):
    return stub_gpu.install(monkeypatch)


def run_batch(tmp_path, operation, g, jobs, binaries, final=False, cold=False):
    bench = Runner(
        CudaBackend(), {operation.name: operation}, RunnerSettings(timeout_s=5, cold=cold), Box(tmp_path / "box")
    )
    batch = Batch(problem=0, operation=operation.name, geometry=dict(g), jobs=tuple(jobs), final=final)
    fetch = functools.partial(make_dataset, operation, g, with_reference=operation.gpu_reference is None)
    reports = list(bench.run(batch, binaries, fetch))
    assert reports[-1].failure is None
    return {outcome.job: outcome for report in reports for outcome in report.outcomes}


@pytest.mark.parametrize("mode", range(14))
def test_traps_get_the_statuses_in_their_docstring(gpu, tmp_path, mode):
    (operation,), g = load_spec(TRAPS), Values({"n": 301})
    build, expected = make_build(operation, operation.solvers[0], stub_gpu.device()), documented_statuses(TRAPS)[mode]
    job = build.compile_job((), mode)
    binary = compile_job(job).binary
    assert (binary is None) == (expected == {"compile_error"})
    if binary is None or "timeout" in expected:  # only a real process can be stopped
        return

    def run():
        jobs = [Job(0, "traps", {"mode": mode}, "hash", build.launches(g, mode), False)]
        return run_batch(tmp_path, operation, g, jobs, {"hash": binary})[0]

    if expected == {"crashed"}:
        with pytest.raises(AbandonedError, match=FAULTS[mode]):
            run()
    else:
        assert {run().status} == expected


@pytest.mark.parametrize("cold", [False, True])
def test_gemm_final_times_the_kernel_and_the_library(gpu, tmp_path, cold):
    (operation,) = load_spec("gemm")
    g = Values(make_geometry(operation.fields, {"m": 13, "n": 7, "k": 5, "a_t": True}, "test"))
    build = make_build(operation, operation.solvers[0], stub_gpu.device())
    job = build.compile_job(build.defines(g), build.default)
    binary = compile_job(job).binary
    gpu.teach(tiled=lambda launch: launch.emulate() and 40)
    tiled = Job(0, "tiled", {}, "hash", build.launches(g, build.default), True, workspace=0)
    jobs = [tiled, Job(1, "library", {}, "", (), True)]
    outcomes = run_batch(tmp_path, operation, g, jobs, {"hash": binary}, final=True, cold=cold)
    assert [outcomes[job].time_us for job in (0, 1)] == pytest.approx([40, 30], abs=2.1)
    assert ("evict" in gpu.log) == cold


@pytest.mark.parametrize(("batch", "dtype"), [(1, "float32"), (3, "float16"), (1, "bfloat16")])
@pytest.mark.parametrize(("a_t", "b_t"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.slow
def test_cublas_is_given_the_right_layout(gpu, tmp_path, batch, dtype, a_t, b_t):
    (operation,) = load_spec("gemm")
    shape = {"m": 13, "n": 7, "k": 5, "a_t": a_t, "b_t": b_t, "batch": batch, "dtype": dtype}
    g = Values(make_geometry(operation.fields, shape, ""))
    outcome = run_batch(tmp_path, operation, g, [Job(0, "library", {}, "", (), True)], {})[0]
    assert outcome.status == "ok", outcome.detail
