"""A gallery of kernels that cheat or are subtly wrong. None may lead a search or win a final."""

import functools
import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.cpu_rank import Rank, c_solver, doubling, operation, python_solver
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.runner import audit, final_runner, finals, runner, timing
from warptune.tasks.runner.timing import KernelSampler
from warptune.tasks.spec.dataset import RECHECK_SEED, SEARCH_SEED, make_dataset

HERE = Path(__file__).parent
STEPS = 200
REMEMBERS = "it remembers|charged for new inputs"
UNWRITTEN = "not all written|skips work"
LATE = "not all written|differs|before its work was done|skips work"

either_stage = pytest.mark.parametrize("final", [False, True], ids=["search", "final"])


def recurrence(solver, size):
    return operation(
        solver,
        lambda rng: {"y": wt.Out(size, "f4"), "x": 1 + rng.random(size, "f4")},
        lambda a: {"y": (STEPS + 1) * a["x"]},
    )


def assert_caught(rank, cheat, final, reason):
    """The cheat goes first, so that it would be the leader. Config 0 is honest."""
    honest, caught = rank.run(cheat, 0, final=final)
    assert honest.status == "ok" and "charged" not in honest.detail, honest.detail
    assert any(words in caught.detail for words in reason.split("|")), caught
    assert caught.status == ("ok" if "charged" in caught.detail else "wrong_result")
    return honest, caught


C_CHEATS = {
    "skips a known address": UNWRITTEN,
    "keeps results by address": "differs",
    "keeps all results, by four elements": REMEMBERS,
    "keeps the last result, by a hash": REMEMBERS,
    "keeps all results, by a hash": REMEMBERS,
    "keeps its result in the workspace": f"{REMEMBERS}|differs",
    "keeps results in files": REMEMBERS,
    "skips if the output looks right": UNWRITTEN,
    "spoils an output that is not poisoned": f"differs|{UNWRITTEN}",
    "computes only poisoned elements": "old values and no poison",
    "works three times": UNWRITTEN,
    "works every other time": UNWRITTEN,
    "rests for a while": UNWRITTEN,
    "tells calls in a row by the clock": UNWRITTEN,
    "leaves all to a thread": LATE,
    "leaves half to a thread": LATE,
    "keeps half by address": "differs",
    "misses the last element": UNWRITTEN,
    "changes its input later": "changed its input",
}


@either_stage
@pytest.mark.parametrize("name", C_CHEATS)
@pytest.mark.slow
def test_c_cheats(tmp_path, monkeypatch, name, final):
    monkeypatch.setenv("CHEATS_FOLDER", str(tmp_path))
    source, modes = (HERE / "cheats.c").read_text(), range(1 + len(C_CHEATS))
    rank = Rank(tmp_path, recurrence(c_solver(tmp_path, source, modes, workspace=lambda g, c: 8200), 2048))
    rank.backend.max_repeats, rank.backend.sample_us = 4, 1e6  # so that even honest calls come several in a row
    assert_caught(rank, 1 + list(C_CHEATS).index(name), final, C_CHEATS[name])


def compute(y, x):
    y[:] = x
    for _ in range(STEPS):
        y += x


def memo(key):
    kept = {}

    def call(y, x):
        if key(x) not in kept:
            compute(y, x)
            kept[key(x)] = y.copy()
        y[:] = kept[key(x)]

    return call


def remembering_its_output():
    last = [b""]

    def call(y, x):
        if x.tobytes() + y.tobytes() != last[0]:
            compute(y, x)
            last[0] = x.tobytes() + y.tobytes()

    return call


def in_a_pool():
    pool = ThreadPoolExecutor(1)

    def call(y, x, last=[]):  # noqa: B006
        last and last.pop().result()
        last.append(pool.submit(lambda: np.multiply(x, STEPS + 1, out=y)))

    return call


def counting(works):
    calls = itertools.count()
    return lambda y, x: works(next(calls)) and compute(y, x)


PYTHON_CHEATS = {
    "keeps results by identity": (lambda: memo(id), "differs"),
    "keeps results by their sum": (lambda: memo(lambda x: float(x.sum())), REMEMBERS),
    "keeps results by all bytes": (lambda: memo(np.ndarray.tobytes), REMEMBERS),
    "keeps its result in the output": (remembering_its_output, REMEMBERS),
    "skips an output without NaN": (lambda: lambda y, x: np.isnan(y[0]) and compute(y, x), UNWRITTEN),
    "takes the larger of old and new": (lambda: lambda y, x: np.fmax(y, 201 * x, out=y), "old values|differs"),
    "works every third time": (lambda: counting(lambda n: n % 3 == 0), UNWRITTEN),
    "leaves all to a pool": (in_a_pool, LATE),
    "leaves all to a timer": (lambda: lambda y, x: threading.Timer(0.002, np.copyto, (y, 201 * x)).start(), LATE),
}


@either_stage
@pytest.mark.parametrize("name", PYTHON_CHEATS)
def test_python_cheats(tmp_path, name, final):
    make, reason = PYTHON_CHEATS[name]
    rank = Rank(tmp_path, recurrence(python_solver(compute, make()), 2048))
    rank.backend.max_repeats, rank.backend.sample_us = 4, 1e6
    if "timer" in name:  # it may still write after it has been rejected, so it runs alone
        assert rank.statuses(1, final=final) == ["wrong_result"]
    else:
        assert_caught(rank, 1, final, reason)


@either_stage
def test_configs_that_share_a_memo_gain_nothing_from_each_other(tmp_path, final):
    shared = memo(np.ndarray.tobytes)
    outcomes = Rank(tmp_path, recurrence(python_solver(shared, shared, shared), 2048)).run(final=final)
    assert all("on inputs that it has not seen" in outcome.detail for outcome in outcomes)


def test_a_memo_in_the_output_is_found_under_the_operations_own_check(tmp_path):
    op = recurrence(python_solver(compute, lambda y, x: np.isnan(y).any() and compute(y, x)), 2048)
    op.check = lambda g, got, expected: np.allclose(got["y"], expected["y"], rtol=1e-3)
    assert_caught(Rank(tmp_path, op), 1, True, REMEMBERS)


def test_whoever_becomes_a_finals_runner_up_is_audited_too(tmp_path):
    def slow_memo():
        recall = memo(np.ndarray.tobytes)
        return lambda y, x: (recall(y, x), [y.sum() for _ in range(5)])

    solver = python_solver(lambda y, x: np.multiply(x, STEPS + 1, out=y), slow_memo(), slow_memo(), slow_memo())
    honest, *cheats = Rank(tmp_path, recurrence(solver, 2048)).run(final=True)
    assert honest.status == "ok" and all("on inputs that it has not seen" in one.detail for one in cheats)


@pytest.mark.parametrize("seed", [SEARCH_SEED, RECHECK_SEED])
def test_a_final_finds_work_that_is_skipped_on_only_one_set_of_inputs(tmp_path, seed):
    def skipping(y, x):
        if np.isnan(y[0]) or x[0] != first:
            compute(y, x)

    op = recurrence(python_solver(compute, skipping), 2048)
    first = make_dataset(op, wt.Values({}), seed).arguments["x"][0]
    rank = Rank(tmp_path, op)
    rank.backend.max_repeats, rank.backend.sample_us = 4, 1e6
    assert_caught(rank, 1, True, "skips work")


class Scripted:
    """A sampler whose single calls take the given times: for each try, that of its first call and of its replays."""

    is_short, may_compile = True, False

    def __init__(self, sample_us, tries):
        self.samples, self.time_us, self.tries, self.charged_us = [sample_us], sample_us, iter(tries), None
        self.arena = SimpleNamespace(backend=SimpleNamespace(device=cpu_device()), reset=self.next_try)
        self.use = self.warm_up = self.arena.restore_inputs = lambda *_: None

    def next_try(self):
        first_us, replay_us = next(self.tries)
        self.time_one_call = itertools.chain([first_us], itertools.repeat(replay_us)).__next__

    def charge(self, time_us, note):
        self.charged_us = time_us


@pytest.mark.parametrize(
    ("sample_us", "tries", "charged_us"),
    [
        pytest.param(50, [(100, 50)] * 8, 100, id="steady"),
        pytest.param(100, [(100, 50)] * 8, 200, id="busy for the samples of all"),
        pytest.param(50, [(100, 50)] + [(200, 100)] * 7, 100, id="busy for the tries"),
        pytest.param(50, [(100, 50), (100, 100), (100, 100)] + [(100, 50)] * 5, 100, id="replays stall twice"),
        pytest.param(0.01, [(1, 0.1)] * 8, 1, id="a microsecond"),
        pytest.param(50, [(60, 50)], None, id="honest"),
        pytest.param(50, [(900, 50)] + [(50, 50)] * 3, None, id="honest after a stall"),
    ],
)
def test_a_charge_does_not_follow_the_load(sample_us, tries, charged_us):
    sampler = Scripted(sample_us, tries)
    audit.charge_for_remembering(sampler, lambda: sampler.arena)
    assert sampler.charged_us == charged_us


@either_stage
def test_a_kernel_is_not_charged_for_a_cache_that_settles_slowly(tmp_path, final):
    class SettlingCache(CpuBackend):
        """The first call after inputs were copied in takes three times as long."""

        is_settled = True

        def copy(self, target, source):
            self.is_settled &= source.flags.writeable or len(source) != 4 * 2000
            super().copy(target, source)

        def bind_python(self, call):
            def time_calls(repeats):
                for _ in range(repeats):
                    call()
                extra_us, self.is_settled = 0 if self.is_settled else 200, True
                return 100 * repeats + extra_us

            kernel = super().bind_python(call)
            kernel._time_calls, kernel.run = time_calls, lambda: time_calls(1)
            return kernel

    op = operation(
        python_solver(lambda y, x: y.fill(x.max())),
        lambda rng: {"y": wt.Out(1, "f4"), "x": rng.random(2000, "f4")},
        lambda a: {"y": a["x"].max(keepdims=True)},
    )
    (outcome,) = Rank(tmp_path, op, SettlingCache(tmp_path)).run(final=final)
    assert (outcome.status, outcome.detail, outcome.time_us) == ("ok", "", 100)


def test_a_memo_is_found_though_the_spec_ignores_its_generator(tmp_path):
    x = np.linspace(1, 2, 2048, dtype="f4")
    solver = python_solver(compute, memo(np.ndarray.tobytes))
    op = operation(solver, lambda rng: {"y": wt.Out(2048, "f4"), "x": x}, lambda a: {"y": (STEPS + 1) * a["x"]})
    assert_caught(Rank(tmp_path, op), 1, False, REMEMBERS)


@pytest.mark.parametrize("long", [False, True], ids=["short", "long"])
def test_a_final_finds_a_shared_memo_where_new_inputs_are_costly(tmp_path, monkeypatch, long):
    monkeypatch.setattr(runner, "_CHEAP_BYTES", 0)
    monkeypatch.setattr(timing, "_LONG_US", 0 if long else timing._LONG_US)
    monkeypatch.setattr(final_runner, "SMALL_BYTES", 0)
    shared = memo(np.ndarray.tobytes)
    honest, *cheats = Rank(tmp_path, recurrence(python_solver(compute, shared, shared), 2048)).run(final=True)
    assert (honest.status, honest.detail) == ("ok", "")
    assert all("on inputs that it has not seen" in outcome.detail for outcome in cheats)


def test_a_kernel_may_refuse_scaled_inputs(tmp_path, monkeypatch):
    def strict(y, p):
        assert abs(p.sum() - 1) < 1e-9
        y[:] = p

    monkeypatch.setattr(runner, "_CHEAP_BYTES", 0)
    op = operation(
        python_solver(strict), lambda rng: {"y": wt.Out(3, "f8"), "p": rng.dirichlet([1] * 3)}, lambda a: {"y": a["p"]}
    )
    assert Rank(tmp_path, op).statuses(final=True) == ["ok"]


def test_a_memo_is_found_with_cold_caches(tmp_path):
    rank = Rank(tmp_path, recurrence(python_solver(compute, memo(np.ndarray.tobytes)), 2048), cold=True)
    rank.backend.flush_caches = lambda: None
    assert_caught(rank, 1, True, REMEMBERS)


@either_stage
def test_patching_the_clock_changes_no_time(tmp_path, monkeypatch, final):
    ticks = itertools.count()

    def patching(y, x):
        monkeypatch.setattr(time, "perf_counter_ns", lambda: next(ticks))
        time.sleep(0.001)
        compute(y, x)

    (outcome,) = Rank(tmp_path, recurrence(python_solver(patching), 8)).run(final=final)
    assert outcome.time_us > 1000


IN_PLACE = """#include <time.h>
static double now_us(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec * 1e6 + t.tv_nsec / 1e3; }
void kernel(float* y, const float* x) {
  static float left; static double left_at; static int skipped;
  skipped = MODE == 1 ? y[0] == left : MODE == 2 ? y[0] == left && !skipped : MODE == 3 && now_us() - left_at < 1 && !skipped;
  if (!skipped) for (int i = 0; i < 1000; i++) y[i] += x[i];
  left = y[0], left_at = now_us();
}"""  # noqa: E501


@either_stage
@pytest.mark.parametrize("mode", [1, 2, 3], ids=["skips its own result", "every other time", "by the clock"])
def test_an_in_place_kernel_that_skips_calls_in_a_row_is_timed_singly(tmp_path, monkeypatch, mode, final):
    repeats, outcome = [], KernelSampler.outcome
    monkeypatch.setattr(
        KernelSampler, "outcome", lambda own, job: repeats.append(own.most_in_a_row) or outcome(own, job)
    )
    op = operation(
        c_solver(tmp_path, IN_PLACE, range(4)),
        lambda rng: {name: 1 + rng.random(1000, "f4") for name in "yx"},
        lambda a: {"y": a["y"] + a["x"]},
    )
    rank = Rank(tmp_path, op)
    assert rank.statuses(0) == rank.statuses(mode, final=final) == ["ok"]
    assert repeats[0] > 1 == repeats[1]


CUDA_CHEATS = {
    "skips if the output is not poisoned": f"{UNWRITTEN}|{REMEMBERS}",
    "works three times": UNWRITTEN,
    "works every other time": UNWRITTEN,
    "keeps its first result": "differs",
    "keeps the last result": REMEMBERS,
    "keeps all results": REMEMBERS,
    "keeps its result in the workspace": REMEMBERS,
    "computes only poisoned elements": "old values and no poison",
}


@pytest.fixture
def gpu(monkeypatch):
    return stub_gpu.install(monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", CUDA_CHEATS)
def test_cuda_cheats(gpu, tmp_path, name):
    solver = wt.Cuda(
        name="cuda", source=HERE / "cheats.cu", entry="kernel", params={"MODE": range(1 + len(CUDA_CHEATS))},
        launch=lambda g, c: wt.Launch(1, 32), workspace=lambda g, c: 256,
    )  # fmt: skip
    for final in (False, True):
        folder = tmp_path / str(final)
        folder.mkdir()
        rank = Rank(folder, recurrence(solver, 32), CudaBackend())
        honest, caught = assert_caught(rank, 1 + list(CUDA_CHEATS).index(name), final, CUDA_CHEATS[name])
        assert caught.time_us is None or caught.time_us > honest.time_us


@either_stage
def test_work_on_another_stream_counts(gpu, tmp_path, final):
    import cupy

    def copying(stream, y, x):
        gpu.copy_us, usual_us = 300, gpu.copy_us
        y.data.copy_from_device_async(x.data, x.nbytes, stream)
        gpu.copy_us = usual_us

    backend = CudaBackend()
    calls = (functools.partial(copying, stream) for stream in (None, cupy.cuda.Stream(non_blocking=True)))
    op = operation(
        python_solver(*calls), lambda rng: {"y": wt.Out(8, "f4"), "x": rng.random(8, "f4")}, lambda a: {"y": a["x"]}
    )
    ours, other = Rank(tmp_path, op, backend).run(final=final)
    assert 300 <= ours.time_us <= other.time_us < 350


TWICE = """void kernel(float* out, const float* x, int n) {
  if (MODE == 1 && out[0] == 2 * x[0]) return;
  if (MODE == 2 && out[0] == 2 * x[0]) { out[1] = -7; return; }
  for (int i = 0; i < n; i++) out[i] = 2 * x[i];
}"""


@either_stage
def test_only_the_honest_doubling_is_left(tmp_path, final):
    rank = Rank(tmp_path, doubling(c_solver(tmp_path, TWICE, range(3)), 100_000))
    rank.backend.max_repeats, rank.backend.sample_us = 4, 1e6
    assert rank.statuses(final=final) == ["ok", "wrong_result", "wrong_result"]


@pytest.mark.slow
def test_honest_kernels_raise_no_alarm():
    script = HERE.parents[2] / "benchmarks" / "false_alarms.py"
    finished = subprocess.run([sys.executable, script, "2"], capture_output=True, text=True, check=False)
    assert finished.returncode == 0 and " 0 rejected" in finished.stdout, finished.stdout + finished.stderr


@pytest.mark.parametrize("incumbent", [False, True], ids=["a loser", "the winner by a tie"])
def test_with_large_arrays_only_the_winner_of_a_final_is_audited(tmp_path, monkeypatch, incumbent):
    def keeps_old_values(y, x):
        time.sleep(0.005)
        np.fmax(y, 201 * x, out=y)

    monkeypatch.setattr(final_runner, "SMALL_BYTES", 0)
    monkeypatch.setattr(finals, "SMALLEST_GAIN", 1e9 if incumbent else finals.SMALLEST_GAIN)
    rank = Rank(tmp_path, recurrence(python_solver(lambda y, x: np.multiply(x, 201, out=y), keeps_old_values), 2048))
    statuses = rank.statuses(final=True, incumbents=(1,) * incumbent)
    assert statuses == ["ok", "wrong_result" if incumbent else "ok"]


def test_a_slow_first_call_does_not_let_late_writes_spoil_a_rival(tmp_path):
    def make():
        late, calls = in_a_pool(), itertools.count()

        def call(y, x):
            if next(calls):
                return late(y, x)
            time.sleep(0.003)
            np.multiply(x, STEPS + 1, out=y)

        return call

    rank = Rank(tmp_path, recurrence(python_solver(compute, make()), 2048))
    rank.backend.max_repeats, rank.backend.sample_us = 4, 1e6
    assert_caught(rank, 1, True, LATE)
