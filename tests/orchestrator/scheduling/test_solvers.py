"""Several solvers of one operation: their chances, their wins across runs, and which are baselines."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest

import warptune as wt
from support.perfdb_records import write_run
from support.planned import Tuning, solver
from warptune.orchestrator.output import summary
from warptune.orchestrator.planning import planner
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.selection import select
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.values import from_key

FEW = {"x": [1, 2, 3]}


def times(**by_solver):
    """A status, or the time at x=3. Smaller values are slower."""

    def time_us(n, job):
        base = by_solver[job.solver]
        return base if isinstance(base, str) else base * (4 - job.config.get("x", 3))

    return time_us


def lacking_memory(n, job):
    return 50 if job.config else "out_of_memory"


def selected(db):
    return [(entry.solver, entry.time_us) for entry in select(PerfDb.open(db))]


def without_a_compiler_for(name):
    build = planner.make_build

    def refusing(operation, solver, device):
        if solver.name == name:
            raise SetupError("no compiler")
        return build(operation, solver, device)

    return mock.patch.object(planner, "make_build", refusing)


@pytest.mark.parametrize("strategy", ["auto", "random", "exhaustive"])
def test_a_solver_whose_default_does_not_fit_gets_the_nearest_that_does_whatever_the_budget(strategy):
    tiles = {"x": range(1, 400), "y": range(1, 9)}
    picky = solver("picky", params=tiles, default={"x": 20, "y": 4}, valid=lambda g, c: c.x <= g.n)
    run = Tuning([solver("plain", params=tiles), picky], (11, 30), time_us=lambda *_: 5, strategy=strategy, budget=1)

    tried = [(from_key(one.geometry)["n"], from_key(one.config)) for one in run.trials if one.solver == "picky"]
    assert tried == [(11, {"x": 11, "y": 4}), (30, {"x": 20, "y": 4})]


@pytest.mark.parametrize("can_be_built", [True, False])
@pytest.mark.parametrize("other", ["fails", "does not apply", "is slower"])
def test_a_run_of_another_solver_leaves_a_win_alone(tmp_path, other, can_be_built):
    solvers = [solver("best", params=FEW), solver("other", repr, FEW, applies=lambda g: other != "does not apply")]
    time_us = times(best=10, other="crashed" if other == "fails" else 50)
    Tuning(solvers, db=tmp_path, time_us=time_us, solvers=("best",))

    with without_a_compiler_for(None if can_be_built else "best"):
        Tuning(solvers, db=tmp_path, time_us=time_us, solvers=("other",))
    assert selected(tmp_path) == [("best", 10)]


def test_nor_does_it_withdraw_the_runner_up_of_a_winner_that_was_found_wrong(tmp_path):
    solvers = [solver("best", params={}), solver("second", repr, {}), solver("other", len, {})]
    time_us = times(best=10, second=20, other="crashed")
    first = Tuning(solvers, db=tmp_path, time_us=time_us)
    best = next(trial for trial in first.trials if trial.solver == "best")
    write_run(tmp_path, replace(best, status="wrong_result", time_us=None))

    Tuning(solvers, db=tmp_path, time_us=time_us, solvers=("other",))
    assert selected(tmp_path) == [("second", 20)]


class SharingBinaries(Tuning):
    """All configs but the first compile to one binary."""

    def compile(self, request):
        return f"binary {min(request.config, 1)}", 0.0


def test_a_binary_that_was_wrong_once_is_not_selected_under_another_configs_name(tmp_path):
    (tmp_path / "racy.c").write_text("void racy(void) {}")

    def tune(values, shared, **options):
        racy = wt.C(name="racy", source=tmp_path / "racy.c", entry="racy", params={"x": values})
        times = {1: 50, 2: shared, 3: shared}
        SharingBinaries([racy], db=db, device=cpu_device(), time_us=lambda n, job: times[job.config["x"]], **options)

    db = tmp_path / "db"
    tune([1, 2], "wrong_result")
    for options in ({"retune": True}, {"budget": 5}):  # it passes by luck, and then that is recalled
        tune([1, 2, 3], 10, **options)
        assert selected(db) == [("racy", 50)]


def test_a_win_is_withdrawn_once_its_own_solver_does_not_apply(tmp_path):
    Tuning([solver(params=FEW)], db=tmp_path, time_us=times(bowl=10))
    Tuning([solver(params=FEW, applies=lambda g: False)], db=tmp_path)
    assert selected(tmp_path) == []


@pytest.mark.parametrize("options", [{}, {"budget": 8}, {"strategy": "random", "budget": 8}])
def test_what_lacked_memory_is_tried_again(tmp_path, options):
    solvers = [solver("modest"), solver("greedy", params={})]
    Tuning(solvers, db=tmp_path, time_us=lacking_memory, **options)
    assert selected(tmp_path) == [("modest", 50)]

    Tuning(solvers, db=tmp_path, time_us=lambda n, job: 50 if job.config else 10, **options)
    assert selected(tmp_path) == [("greedy", 10)]
    assert Tuning(solvers, db=tmp_path, **options).trials == []


def test_what_never_fits_is_given_up_after_three_runs(tmp_path):
    solvers = [solver("modest", params=FEW), solver("greedy", params={})]
    runs = [Tuning(solvers, db=tmp_path, time_us=lacking_memory) for _ in range(5)]
    assert [Counter(trial.solver for trial in run.trials)["greedy"] for run in runs] == [1, 1, 1, 0, 0]


def test_the_library_is_a_baseline_at_its_best_and_a_kernel_without_parameters_is_none(tmp_path):
    (tmp_path / "plain.c").write_text("void plain(void) {}")
    solvers = [
        solver("tiled", params=FEW),
        wt.C(name="plain", source=str(tmp_path / "plain.c"), entry="plain"),
        solver("library", call=repr, params=FEW),  # with the same call, it would be the same executable as `tiled`
        solver("numpy", params={}),
    ]
    time_us = times(tiled=20, plain=10, library=50, numpy=70)
    run = Tuning(solvers, db=tmp_path / "db", device=cpu_device(), time_us=time_us)

    (winner,) = summary.winners(PerfDb.open(tmp_path / "db"), run.device_op.problems)
    assert (winner.baselines_us, winner.tuned_us) == (pytest.approx({"library": 50, "numpy": 70}), 10)
