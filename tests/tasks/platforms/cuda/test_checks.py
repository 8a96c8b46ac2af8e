"""Tolerances, errors and further inputs through the CUDA back end, on a stub GPU and with a `gpu_reference`."""

import functools

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.cpu_rank import HarmlessWatchdog, operation, python_solver
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.runner.device.backend import Comparison
from warptune.tasks.runner.messages import Batch, Job, RunnerSettings
from warptune.tasks.runner.runner import Runner
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.tolerance import as_bytes

pytestmark = pytest.mark.usefixtures("gpu")
OK, WRONG = "ok", "wrong_result"


@pytest.fixture
def gpu(monkeypatch):
    return stub_gpu.install(monkeypatch)


def arguments(dtype, sign=1):
    return lambda *given: {"y": wt.Out(300, dtype), "x": sign * (1 + given[-1].random(300, np.float32))}


def run(tmp_path, dtype, reference, *others, final=False, **settings):
    """The outcomes of kernels that compute `reference` and each of `others`, and the notes."""

    def kernel(function):
        def call(y, x):
            with np.errstate(all="ignore"):
                y.view("u1").set(as_bytes(function(x.get()).astype(dtype)))

        return call

    settings["gpu_reference"] = lambda g, a: {"y": reference(a["x"].get())}
    op = operation(python_solver(*map(kernel, (reference, *others))), arguments(dtype), None, **settings)
    jobs = tuple(Job(mode, "python", {"mode": mode}, "", (), True) for mode in range(1 + len(others)))
    runner = Runner(CudaBackend(), {"op": op}, RunnerSettings(timeout_s=30), HarmlessWatchdog(tmp_path / "box"))
    batch = Batch(problem=0, operation="op", geometry={}, jobs=jobs, final=final)
    reports = list(runner.run(batch, {}, functools.partial(make_dataset, op, wt.Values({}), with_reference=False)))
    assert reports[-1].failure is None
    return sorted(one for report in reports for one in report.outcomes), [n for report in reports for n in report.notes]


@pytest.mark.parametrize("start", [0, 1])
def test_the_device_gives_each_element_its_own_atol(start):
    backend, shifts = CudaBackend(), np.arange(41, dtype="u2")
    on_device = lambda array: backend.upload(as_bytes(array), False).view(array.dtype)[start:]  # noqa: E731
    results = [np.exp2(shifts + (shifts == place), dtype="f4") for place in (-1, 1, 17, 40)]
    comparisons = [Comparison(on_device(got), on_device(0 * got), 0, 1, on_device(shifts)) for got in results]
    assert backend.comparer(comparisons)() == [1, 2, 3]


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.float8_e5m2, "g", "f4,f8"])
def test_a_mask_excuses_nothing(tmp_path, dtype):
    def masked(factor):
        return lambda x: np.where(np.arange(300) < 3, factor * x, -1e4).astype(dtype)

    outcomes, notes = run(tmp_path, dtype, masked(1), masked(2))
    assert [outcome.status for outcome in outcomes] == [OK, WRONG] and not notes


def test_a_final_measures_errors_and_checks_further_inputs(tmp_path):
    half = lambda x: x.astype("f2")  # noqa: E731
    (exact, rounded, wrong), _ = run(
        tmp_path, "f4", np.copy, half, abs, final=True, check_arguments=[arguments("f4", -1)]
    )
    assert exact.error == 0 and 1e-4 < rounded.error < 5e-4
    assert wrong.status == WRONG and wrong.detail.startswith("on check_arguments[0], y differs")


def test_a_reference_that_overflows_is_reported(tmp_path):
    (outcome,), (note,) = run(tmp_path, "f2", lambda x: 1e6 * x)
    assert outcome.reference_fault == "the reference for y overflows float16" and "allow_non_finite" in note
