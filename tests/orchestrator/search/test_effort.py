"""What --effort promises, through the real planner, scheduler and perf-db."""

import pytest

import warptune as wt
from support.planned import Tuning, solver
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.search.effort import EFFORTS

MEDIUM = [solver(valid=lambda g, c: c.x == 1)]  # 96 configs


def configs(run):
    return {(trial.geometry, trial.config) for trial in run.trials}


@pytest.mark.parametrize(("effort", "count"), [("quick", 16), ("normal", 32), ("thorough", 200)])
def test_a_small_space_is_measured_in_full_whatever_it_costs(effort, count):
    offered = [solver(params={"x": range(count)})]
    assert len(Tuning(offered, time_us=lambda n, job: 1.0, trial_s=20, effort=effort).trials) == count


def test_a_larger_one_only_where_that_is_cheap_in_time():
    cheap, costly = (Tuning(MEDIUM, trial_s=seconds) for seconds in (0.002, 2))
    assert len(cheap.trials) == 96 > 2 * len(costly.trials)
    assert costly.best_us == pytest.approx(cheap.best_us, rel=0.02)


def test_more_effort_goes_on_from_less_and_less_measures_nothing(tmp_path):
    offered, tried = [solver(valid=lambda g, c: c.x < 4)], set()
    for place, effort in enumerate(EFFORTS):
        run = Tuning(offered, db=tmp_path, trial_s=1, effort=effort)
        assert run.trials
        assert not configs(run) & tried
        tried |= configs(run)
        for lower in list(EFFORTS)[: place + 1]:
            assert not Tuning(offered, db=tmp_path, effort=lower).had_work


def test_nothing_is_left_after_an_exhaustive_run(tmp_path):
    Tuning(MEDIUM, db=tmp_path, strategy="exhaustive")
    assert not Tuning(MEDIUM, db=tmp_path).had_work


@pytest.mark.parametrize("given", [{"budget": 20}, {"strategy": "exhaustive"}])
def test_a_budget_or_a_strategy_overrides_it(tmp_path, given):
    assert len(Tuning(MEDIUM, db=tmp_path, effort="quick", **given).trials) == given.get("budget", 96)
    assert not Tuning(MEDIUM, db=tmp_path, effort="thorough", **given).had_work


def test_the_least_effort_keeps_looking_while_nothing_works():
    def time_us(n, job):
        return 1.0 if job.config["x"] == 77 else "launch_error"

    run = Tuning([solver(params={"x": range(150)})], time_us=time_us, trial_s=1, effort="quick")
    assert run.best_us == [1.0]


def test_an_unknown_effort_is_refused():
    with pytest.raises(wt.WarptuneError, match=r"--effort: unknown value 'thorogh'.*thorough"):
        Options.parse({"effort": "thorogh"})
