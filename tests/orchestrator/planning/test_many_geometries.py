"""What a run does for each geometry that it has not reached. Work is counted, and not timed."""

import gc
import time

import pytest

import warptune as wt
from support.planned import CARD, solver
from support.simulated import troubled
from warptune.orchestrator import run
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.monitoring.monitor import ProgressMonitor
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.scheduling.state import SearchState
from warptune.storage.shapes import Shape


def operation(**others):
    return wt.Operation(
        name="op",
        fields={"n": int},
        arguments=lambda g, rng: {"out": wt.Out(1, "float32")},
        reference=lambda g, a: {"out": [1.0]},
        solvers=[solver(call=lambda g, c, out: None, params={"x": range(300)}, **others)],
    )


def workload(geometries, **others):
    return {operation(**others): [Shape({"n": n}) for n in range(geometries)]}


def planned(geometries, **others):
    planner, scheduler = Planner(workload(geometries, **others), Options(), print), Scheduler(timeout_s=30)
    list(planner.admit(*planner.device_ops(CARD), scheduler))
    return scheduler


def test_a_further_geometry_costs_one_call_of_valid():
    def calls(geometries):
        seen = []
        scheduler = planned(geometries, valid=lambda g, c: seen.append(g.n) or c.x < 200 + g.n % 2 * 100)
        assert all(150 < state.valid_configs <= 300 for state in scheduler.states.values())
        assert not scheduler.plans[0].ignores_results
        return len(seen)

    assert calls(2000) - calls(1000) == 1000


def test_a_progress_report_and_a_step_visit_no_waiting_geometry(monkeypatch):
    scheduler, visited = planned(1000), set()
    scheduler.step(0.0)
    look_up = SearchState.__getattribute__
    monkeypatch.setattr(SearchState, "__getattribute__", lambda self, name: visited.add(self) or look_up(self, name))
    ProgressMonitor(None, scheduler, 0.0).report("tuning", force=True)
    scheduler.step(1.0)
    assert 0 < len(visited) < 5


@pytest.mark.parametrize("seed", range(10))
def test_a_plans_totals_are_those_of_its_states_at_every_step(seed):
    cluster = troubled(seed)
    step = cluster.scheduler.step

    def checked_step(now):
        commands = step(now)
        for plan in cluster.scheduler.plans:
            rows = [(state.spent, state.planned, state.has_ended) for state in plan.states]
            assert [plan.spent, plan.planned, plan.ended] == list(map(sum, zip(*rows, strict=True)))
        return commands

    cluster.scheduler.step = checked_step
    cluster.run()
    assert all(plan.ended == len(plan.states) for plan in cluster.scheduler.plans)


@pytest.mark.parametrize("admitted", [0, 1])
def test_time_that_runs_out_in_planning_ends_the_run_without_ray(tmp_path, monkeypatch, admitted):
    options, threshold = Options(db=tmp_path / "db", time_s=60, device="cpu"), gc.get_threshold()
    tuning = run.TuningRun(workload(2000), None, options, None, time.monotonic() - 61)
    answers, is_late = [False] * admitted, tuning._is_late
    monkeypatch.setattr(tuning, "_is_late", lambda: answers.pop() if answers else is_late())
    monkeypatch.setattr(run, "Session", None)
    result = tuning.execute()
    assert (result.state, len(result.unsolved)) == ("partial", 2000)
    assert {one.reason for one in result.unsolved} == {"--time ran out before its turn"}
    assert (gc.get_threshold(), gc.get_freeze_count()) == (threshold, 0)
