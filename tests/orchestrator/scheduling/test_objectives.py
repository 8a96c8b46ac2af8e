"""Time and energy in one perf-db, through the real planner, scheduler, selection and publishing."""

import json
from dataclasses import replace

import pytest

import warptune as wt
from support.perfdb_records import end, write_run
from support.simulated import FAST, Cluster, Toy, operation
from warptune.cli.handlers.database import diff as diff_view
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.published import read_published
from warptune.storage.merge import merge
from warptune.storage.publish.gate import prepare
from warptune.storage.queries.conflicts import conflicts
from warptune.storage.queries.diff import diff
from warptune.storage.queries.selection import Selection, select
from warptune.storage.shapes import Shape
from warptune.tasks.core.formatting import remarks
from warptune.tasks.core.records import Run
from warptune.tasks.runner.messages import Outcome

CONFIGS = 12


class Hungry(Toy):
    """x=0 is the fastest. The thriftiest is x=4+n, far outside the margin of a final on time."""

    waste = 1.0

    def trial(self, problem, job, rank):
        x, n = job.config["x"], problem.g.n
        time_us = 100.0 * (1 + x)
        outcome = Outcome(job.id, "ok", time_us, (time_us,))
        if problem.device_op.record.objective == "energy":
            energy_uj = self.waste * (9000.0 + 1000 * (x - 4 - n) ** 2)
            outcome = outcome._replace(energy_uj=energy_uj, samples_uj=(energy_uj,) * 9)
        return outcome, 0.01


def tune(path, shapes=(1,), waste=1.0, **options):
    world = Hungry(CONFIGS)
    world.waste = waste
    cluster = Cluster(world, shapes, db=PerfDb.create(path), **options)
    cluster.add_rank(FAST)
    cluster.run()
    write_run(
        path, Run(state="started", operations=(cluster.scheduler.plans[0].device_op.record,)), *cluster.stored, end()
    )
    return cluster


def picks(path):
    return [(one.objective, one.config["x"], one.time_us, one.energy_uj) for one in select(PerfDb.open(path))]


FASTEST, THRIFTIEST = ("time", 0, 100, None), ("energy", 5, 600, pytest.approx(9000))


def test_each_objective_has_its_own_trials_and_winner_and_the_newest_run_chooses(tmp_path):
    assert (len(tune(tmp_path, (1, 2)).trials), picks(tmp_path)) == (2 * CONFIGS, [FASTEST, FASTEST])
    assert (len(tune(tmp_path, objective="energy").trials), picks(tmp_path)) == (CONFIGS, [THRIFTIEST])
    assert (tune(tmp_path).stored, picks(tmp_path)) == ([], [FASTEST, FASTEST])
    assert (tune(tmp_path, objective="energy").stored, picks(tmp_path)) == ([], [THRIFTIEST])
    assert {(one.objective, one.energy_uj is None) for one in PerfDb.open(tmp_path).trials()} == {
        ("time", True),
        ("energy", False),
    }


def test_a_resumed_search_ranks_what_it_recalls_by_energy(tmp_path):
    first = tune(tmp_path / "whole", objective="energy")
    write_run(
        tmp_path / "cut", Run(state="started", operations=(first.scheduler.plans[0].device_op.record,)), *first.trials
    )
    assert (tune(tmp_path / "cut", objective="energy").trials, picks(tmp_path / "cut")) == ([], [THRIFTIEST])


def test_strategies_are_told_energies(tmp_path):
    told = {}

    class Listener:
        def __init__(self, search):
            self.left = [wt.Candidate(0, x) for x in range(1, CONFIGS)]

        def ask(self, problem, limit):
            return [self.left.pop()] if self.left else None

        def tell(self, problem, candidate, score):
            told[candidate.config] = score

    tune(tmp_path, objective="energy", strategy=Listener)
    assert (told[5], told[6]) == (9000, 10_000)


def test_an_energy_run_that_held_no_final_hides_nothing(tmp_path):
    record = tune(tmp_path).scheduler.plans[0].device_op.record
    write_run(tmp_path, Run(state="started", operations=(replace(record, objective="energy"),)))
    assert picks(tmp_path) == [FASTEST]


def test_merging_finds_no_conflict_between_objectives_and_ranks_rival_finals_by_their_own(tmp_path):
    tune(tmp_path / "a")
    tune(tmp_path / "b", objective="energy")
    merge([tmp_path / "b", tmp_path / "a"], tmp_path / "all")
    assert (picks(tmp_path / "all"), conflicts(Selection(PerfDb.open(tmp_path / "all")))) == ([THRIFTIEST], [])

    tune(tmp_path / "c", objective="energy", budget=1)  # only the default: faster, and hungrier
    merge([tmp_path / "c"], tmp_path / "all")
    assert picks(tmp_path / "all") == [THRIFTIEST]


def test_bench_takes_the_objective_of_what_is_selected(tmp_path):
    tune(tmp_path)
    tune(tmp_path, objective="energy")
    planner = Planner({operation(CONFIGS): [Shape({"n": 1})]}, Options(db=tmp_path, bench=True), print)
    assert planner.device_ops(FAST)[0].record.objective == "energy"


def test_diff_compares_energy_with_energy_only(tmp_path):
    tune(tmp_path / "time")
    tune(tmp_path / "old", objective="energy")
    tune(tmp_path / "new", objective="energy", waste=1.5)
    timed, old, new = (select(PerfDb.open(tmp_path / name)) for name in ("time", "old", "new"))

    assert [change.kind for change in diff(timed, new).changes] == ["incomparable"]
    (change,) = diff(old, new).slower_than(10)
    assert (change.to_json()["time_ratio"], change.to_json()["energy_ratio"]) == pytest.approx((1, 1.5))
    assert " ".join(list(diff_view.table([change], {}))[2].split()).startswith("n=1 more energy 9.00 mJ 13.5 mJ +50.0%")
    assert remarks(old[0]) == ["9.00 mJ a call, default 34.0 mJ"]


def test_publishing_keeps_energies_learns_from_them_and_does_not_swap_objectives_unasked(tmp_path):
    db, file = tmp_path / "db", tmp_path / "tuned.json"
    tune(db, (1, 2, 3))
    prepare(PerfDb.open(db), file).write()
    tune(db, (1, 2, 3), objective="energy")

    release = prepare(PerfDb.open(db), file)
    assert len(release.objections) == 3
    release.write()
    assert read_published(file).entries == select(PerfDb.open(db))

    limited = json.loads(prepare(PerfDb.open(db), file, max_configs=1).data)["entries"]
    assert [(one["config"]["x"], one["time_us"], round(one["energy_uj"])) for one in limited] == [
        (6, 700, 10_000),
        (6, 700, 9000),
        (6, 700, 10_000),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "enrgy"}, "Did you mean 'energy'"),
        ({"objective": "energy", "device": "cpu"}, "for NVIDIA GPUs only"),
        ({"objective": "energy", "cold": True}, "Leave out --cold"),
        ({"objective": "energy"}, "needs an NVIDIA GPU, but none of the chosen solvers"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_anything_is_written(tmp_path, options, message):
    solver = wt.Python(name="host", call=print, device="cpu")
    on_cpu = wt.Operation(name="op", fields={}, shapes=[{}], arguments=print, reference=print, solvers=[solver])
    with pytest.raises(wt.WarptuneError, match=message):
        wt.tune(on_cpu, db=tmp_path / "db", **options)
    assert not (tmp_path / "db").exists()
