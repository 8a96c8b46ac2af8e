import itertools
import math

import numpy as np
import pytest

import warptune as wt
from support.cpu_rank import AbandonedError, Rank, c_solver, doubling, operation, python_solver
from warptune.tasks.platforms.cpu import backend as cpu
from warptune.tasks.runner import timing
from warptune.tasks.runner.device.backend import Telemetry
from warptune.tasks.runner.runner import Runner

OK, WRONG = "ok", "wrong_result"

CHEATS = """
static int calls;
static float kept[1000], *last;
void kernel(float* out, float* x, int n) {
  calls++;
  if (MODE == 1 && calls > 1) return;
  if (MODE != 2 || x != last) for (int i = 0; i < n; i++) kept[i] = 2 * x[i];
  last = x;
  for (int i = 0; i < n; i++) out[i] = kept[i];
  if (MODE == 3 && calls == 2) x[5] = 0;
}"""


def test_a_kernel_that_works_only_once_never_leads(tmp_path):
    once, damaging = Rank(tmp_path, doubling(c_solver(tmp_path, CHEATS, [1, 3]))).run()
    assert (once.status, once.time_us, damaging.status) == (WRONG, None, WRONG)
    assert "called again, out is not all written" in once.detail
    assert "called again, it changed its input x" in damaging.detail


def test_a_final_finds_out_every_cheat(tmp_path):
    honest, once, memoising, damaging = Rank(tmp_path, doubling(c_solver(tmp_path, CHEATS, range(4)))).run(final=True)
    assert honest.status == OK and len(honest.samples_us) >= 4
    assert once.status == memoising.status == damaging.status == WRONG
    assert "in the final, out differs" in memoising.detail
    assert "changed its input x" in damaging.detail


@pytest.mark.parametrize("factor", [1e4, 1e-4])
def test_in_place_kernels_are_not_timed_on_infinities_or_denormals(tmp_path, factor):
    seen = []

    def scale(y):
        seen.append(float(y[0]))
        with np.errstate(all="ignore"):
            y *= np.float32(factor)

    op = operation(python_solver(scale), lambda rng: {"y": np.ones(4, "f4")}, lambda a: {"y": a["y"] * factor})
    backend = cpu.CpuBackend(tmp_path)
    backend.sample_us, backend.max_repeats = 1e9, 64
    (outcome,) = Rank(tmp_path, op, backend).run()
    timed = seen[-outcome.calls - 1 :]
    assert outcome.calls > len(outcome.samples_us)
    assert all(1e-37 < value < 1e38 for value in timed)
    assert not all(1e-37 < value < 1e38 for value in seen)


def test_a_sort_is_not_timed_on_sorted_data(tmp_path):
    was_sorted = []

    def sort(y):
        was_sorted.append(bool((np.diff(y) >= 0).all()))
        y.sort()

    op = operation(python_solver(sort), lambda rng: {"y": rng.permutation(50)}, lambda a: {"y": np.sort(a["y"])})
    backend = cpu.CpuBackend(tmp_path)
    backend.sample_us, backend.max_repeats = 1e9, 64
    (outcome,) = Rank(tmp_path, op, backend).run()
    assert any(was_sorted) and not any(was_sorted[-outcome.calls - 1 :])


def test_fast_math_does_not_leak_into_later_configs(tmp_path):
    source = """#include <fenv.h>
    void kernel(float* out, const float* x) { *out = *x / 4; if (MODE) fesetround(FE_UPWARD); }"""
    fast, plain = (tmp_path / name for name in ("fast", "plain"))
    for folder, flags in ((fast, ["-ffast-math"]), (plain, [])):
        folder.mkdir()
        op = operation(
            c_solver(folder, source, [1, 0], flags=flags),
            lambda rng: {"out": wt.Out((), "f4"), "x": np.array(2.0**-126, "f4")},
            lambda a: {"out": 2.0**-128},
            rtol=0,
        )
        assert Rank(folder, op).statuses() == [OK, OK]
        assert np.float32(2.0**-126) / np.float32(4) > 0
        assert np.float32(1) + np.float32(1e-10) == 1


def test_openmp_needs_no_flag(tmp_path):
    source = """#include <omp.h>
    void kernel(float* out, const float* x, int n) {
      #pragma omp parallel for num_threads(2)
      for (int i = 0; i < n; i++) out[i] = omp_get_num_threads() * x[i];
    }"""
    assert Rank(tmp_path, doubling(c_solver(tmp_path, source))).statuses() == [OK]


def test_scalars_of_every_size_arrive(tmp_path):
    source = """#include <complex.h>
    void kernel(double* out, signed char a, float b, unsigned short c, double d, long e, _Bool f, float complex z) {
      double all[] = {a, b, c, d, e, f, cimagf(z)};
      for (int i = 0; i < 7; i++) out[i] = all[i];
    }"""
    scalars = [np.int8(-3), np.float32(0.5), np.uint16(60000), np.float64(0.1), np.int64(2**40), np.True_]
    arguments = {"out": wt.Out(7, "f8"), **dict(zip("abcdef", scalars, strict=True)), "z": np.complex64(1 + 2j)}
    op = operation(
        c_solver(tmp_path, source), lambda rng: arguments, lambda a: {"out": np.array([*scalars, 2])}, rtol=0
    )
    assert Rank(tmp_path, op).statuses() == [OK]


def double(out, x, n):
    out[:] = 2 * x


def test_a_python_solver_that_raises_is_a_row(tmp_path):
    solver = python_solver(lambda **a: 1 / 0, lambda **a: exit(3), lambda **a: np.ones(1 << 58), double)
    assert Rank(tmp_path, doubling(solver)).statuses() == ["launch_error", "launch_error", "out_of_memory", OK]


def test_a_rank_that_has_loaded_too_many_libraries_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "MOST_LIBRARIES", 2)  # the timer is one
    rank = Rank(tmp_path, doubling(c_solver(tmp_path, CHEATS, [0, 4])))
    assert rank.statuses(0) == [OK]
    with pytest.raises(AbandonedError, match="limit of 2 libraries"):
        rank.run(1)


@pytest.mark.parametrize("size", [100_000, 1 << 62])
def test_a_geometry_that_does_not_fit_is_reported(tmp_path, size):
    op = operation(python_solver(print), lambda rng: {"y": wt.Out(size, "f4")}, lambda a: a)
    rank = Rank(tmp_path, op)
    rank.backend.capacity_bytes = 1_000_000
    last = rank.reports()[-1]
    assert last.last and not last.failure.bad_spec and "does not fit" in last.failure.reason


def test_geometries_take_turns_in_a_small_memory(tmp_path):
    made = []
    op = operation(python_solver(lambda y: y.fill(0)), lambda rng: made.append(1) or {"y": wt.Out(1000, "f4")}, dict)
    rank = Rank(tmp_path, op)
    rank.backend.capacity_bytes = 25_000  # two of them
    for problem, wanted in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]:
        assert rank.statuses(problem=problem) == [OK]
        assert len(made) == wanted


class ScriptedClock(cpu.CpuBackend):
    """Kernels really run, but take the times in `times`, the last of them for ever."""

    wake_s = 0.0

    def __init__(self, folder, times, throttled=()):
        super().__init__(folder)
        self._times = itertools.chain(times, itertools.repeat(times[-1]))
        self._throttled, self.events = iter(throttled), []

    def bind_python(self, call):
        def time_calls(repeats):
            call()
            self.events.append(repeats)
            return repeats * next(self._times)

        kernel = cpu._CpuKernel(time_calls, super().bind_python(call).interleave, self._own_rounding)
        kernel.run = lambda: time_calls(1)  # the real one would look at the CPU time too
        return kernel

    def flush_caches(self):
        self.events.append("flush")

    def telemetry(self):
        return Telemetry(throttle=("thermal",) if next(self._throttled, False) else ())


def scripted(tmp_path, times, throttled=(), **settings):
    return Rank(tmp_path, doubling(python_solver(double)), ScriptedClock(tmp_path, times, throttled), **settings)


@pytest.mark.parametrize(("time_us", "baseline", "samples"), [(20, 0, 3), (14, 0, 3), (11, 0, 7), (20, 1, 7)])
def test_racing_gives_close_configs_more_samples(tmp_path, time_us, baseline, samples):
    (outcome,) = scripted(tmp_path, [time_us]).run(leader_us=10, baseline=baseline)
    assert outcome.samples_us == (time_us,) * samples
    assert outcome.calls == samples * math.ceil(100 / time_us)


class SlowToWake(ScriptedClock):
    """After other work, its first calls take four times as long."""

    wake_s = 150.0  # so that the calls' made-up times decide, and not the clock

    def bind_python(self, call):
        kernel = super().bind_python(call)
        self._times = itertools.chain([4e7] * 3, itertools.repeat(1e7))
        return kernel


@pytest.mark.parametrize("final", [False, True])
def test_no_sample_is_taken_before_the_core_is_awake(tmp_path, monkeypatch, final):
    monkeypatch.setattr(timing, "_LONG_US", 1e9)
    (outcome,) = Rank(tmp_path, doubling(python_solver(double)), SlowToWake(tmp_path, [1])).run(final=final)
    assert set(outcome.samples_us) == {1e7}


def test_an_interrupted_first_sample_does_not_rule_a_short_kernel_out(tmp_path):
    (outcome,) = scripted(tmp_path, [50, 50, 10]).run(leader_us=10)  # the checked call, which is cold, comes first
    assert outcome.time_us == 10 and len(outcome.samples_us) == 7


@pytest.mark.parametrize(
    ("times_ms", "leader_ms", "samples_ms"),
    [
        pytest.param([55], 50, [55], id="the checked call is the sample"),
        pytest.param([45, 47], 50, [47, 45], id="a lead needs a second call"),
        pytest.param([900, 45], 50, [45], id="the checked call compiled"),
        pytest.param([90], 50, [90], id="far behind"),
        pytest.param([4], 3, [4], id="behind, and not cheap"),
        pytest.param([3.3], 3, [3.3] * 3, id="close"),
        pytest.param([3], 3, [3] * 7, id="level"),
    ],
)
def test_long_kernels_get_few_calls(tmp_path, times_ms, leader_ms, samples_ms):
    rank = scripted(tmp_path, [1000 * time for time in times_ms])
    (outcome,) = rank.run(leader_us=1000 * leader_ms)
    assert outcome.samples_us == tuple(1000 * time for time in samples_ms)
    assert len(rank.backend.events) == (1 if times_ms == [55] else 2 if leader_ms == 50 else 1 + len(samples_ms))


def test_a_long_kernel_that_works_only_once_never_leads(tmp_path):
    once = iter([double])
    solver = python_solver(lambda **a: next(once, dict)(**a))
    assert Rank(tmp_path, doubling(solver), ScriptedClock(tmp_path, [50_000])).statuses() == [WRONG]


def test_small_leads_are_confirmed_once_they_add_up(tmp_path, monkeypatch):
    audited = []
    monkeypatch.setattr(Runner, "audit", lambda self, sampler, matters: audited.append(sampler.time_us))
    rank, leader_us = scripted(tmp_path, [0]), None
    for time_us in (100, 90, 81, 73, 66, 30):
        rank.backend._times = itertools.repeat(time_us)
        leader_us = rank.run(leader_us=leader_us)[0].time_us
    assert audited == [100, 73, 30]


def test_one_unlucky_sample_does_not_end_a_race(tmp_path):
    (outcome,) = scripted(tmp_path, [10, 500, 10]).run(leader_us=10)
    assert outcome.time_us == 10


@pytest.mark.parametrize("impossible", [math.nan, 0.0, -1.0, math.inf])
def test_impossible_times_never_count(tmp_path, impossible):
    (outcome,) = scripted(tmp_path, [impossible, impossible, 10, impossible, 10]).run()
    assert outcome.samples_us == (10,) * 7
    (outcome,) = scripted(tmp_path, [impossible]).run()
    assert (outcome.status, outcome.time_us) == ("launch_error", None)


def test_throttled_samples_are_taken_again_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_THROTTLE_PAUSE_S", 0)
    (outcome,) = scripted(tmp_path, [10, 30, 30, 10], throttled=[True, True]).run()
    assert (outcome.samples_us, outcome.throttle) == ((10,) * 7, "")
    (outcome,) = scripted(tmp_path, [30], throttled=itertools.repeat(True)).run()
    assert (outcome.time_us, outcome.throttle) == (30, "thermal")


@pytest.mark.parametrize("final", [False, True])
def test_cold_samples_are_single_calls_after_a_flush(tmp_path, final):
    rank = scripted(tmp_path, [1], cold=True)
    (outcome,) = rank.run(final=final)
    samples = len(outcome.samples_us)
    assert rank.backend.events[: 1 + 2 * samples] == [1, *["flush", 1] * samples]
    assert set(rank.backend.events) == {1, "flush"}


def test_the_real_flush_works(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "largest_cache_bytes", lambda: 1 << 20)
    (outcome,) = Rank(tmp_path, doubling(python_solver(double)), cold=True).run()
    assert (outcome.status, len(outcome.samples_us)) == (OK, 7)


@pytest.mark.parametrize(
    ("leader_us", "baseline", "limit"),
    [(10, False, (2, False)), (5000, False, (5, False)), (1e5, False, (30, True)), (10, True, (30, True))],
)
def test_the_deadline_follows_the_leader(tmp_path, leader_us, baseline, limit):
    rank = Rank(tmp_path, doubling(c_solver(tmp_path, CHEATS)))
    rank.run(leader_us=leader_us, baseline=baseline)
    assert set(rank.box.limits[1:]) == {limit}  # the first is for loading


@pytest.mark.parametrize("totals", [(0.5, 700), (700, 0.5)])
def test_a_sum_that_cancels_by_chance_is_judged_by_the_other_inputs_scale(tmp_path, totals):
    by_draw = {np.random.default_rng(seed).random(): total for seed, total in enumerate(totals)}
    op = operation(
        python_solver(*(lambda y, x, error=error: y.fill(x[0] + error) for error in (0.01, 1))),
        lambda rng: {"y": wt.Out(1, "f4"), "x": np.float32([by_draw.get(rng.random(), 1)])},
        lambda a: {"y": a["x"]},
    )
    assert Rank(tmp_path, op).statuses(final=True) == [OK, WRONG]


def test_a_geometry_that_only_just_fits_still_gets_both_inputs_in_its_final(tmp_path):
    rank = Rank(tmp_path, doubling(c_solver(tmp_path, CHEATS, [0, 2])))
    rank.backend.capacity_bytes = 20_100  # one footprint
    assert rank.statuses(0) == [OK]
    assert rank.statuses(final=True) == [OK, WRONG]


@pytest.mark.parametrize("final", [False, True])
def test_shapes_and_scalars_may_change_with_the_seed(tmp_path, final):
    def arguments(rng):
        n = rng.integers(500, 1000)
        return {"out": wt.Out(n, "f4"), "x": rng.random(n, "f4"), "n": np.int32(n)}

    for name, solver in {"c": c_solver(tmp_path, CHEATS), "python": python_solver(double)}.items():
        (folder := tmp_path / name).mkdir()
        op = operation(solver, arguments, lambda a: {"out": 2 * a["x"]})
        assert Rank(folder, op).statuses(final=final) == [OK]
