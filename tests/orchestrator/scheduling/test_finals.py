"""Who takes part in a final, in a simulated cluster."""

import pytest

from support.planned import CARD, Tuning, solver
from support.simulated import FAST, Cluster, Toy
from warptune.orchestrator.scheduling import dispatch
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.storage.shapes import Shape
from warptune.tasks.core.records import Final


class Level(Toy):
    """All configs are within 2% of the last, which is the fastest."""

    def __init__(self, call_us):
        super().__init__(20, compile_s=0)
        self.call_us = call_us

    def time_us(self, device, n, x):
        return self.call_us * (1.02 - x / 1000)


def final_of(call_us, **options):
    cluster = Cluster(Level(call_us), [1], **options)
    cluster.add_rank(FAST)
    cluster.run()
    return cluster.stored[-1]


@pytest.mark.parametrize(
    ("call_us", "effort", "leaders"), [(100, "normal", None), (1e5, "normal", 3), (1e5, "thorough", None)]
)
def test_long_kernels_bring_fewer_leaders_beside_the_default(call_us, effort, leaders):
    final = final_of(call_us, effort=effort)
    assert len(final.contestants) == 1 + (leaders or FAST.platform.finalists)


def contestants_of(db):
    return [len(final.contestants) for final in PerfDb.open(db).finals()]


@pytest.mark.parametrize("before", [{"finalist_margin": 1.0}, {"finalists": 1}])
@pytest.mark.parametrize("options", [{}, {"budget": 4}, {"strategy": "exhaustive"}])
def test_wider_limits_reopen_no_final_until_there_is_a_new_result(tmp_path, monkeypatch, before, options):
    def tune(values, **rules):
        offered = [solver(params={"x": values}, **rules)]
        return Tuning(offered, db=tmp_path, time_us=lambda n, job: 100 + job.config["x"], **options)

    with monkeypatch.context() as earlier_release:
        for name, value in before.items():
            earlier_release.setattr(type(CARD.platform), name, value)
        tune([0, 1, 2])

    assert not tune([0, 1, 2], applies=lambda g: True).had_work  # the edit changes the search's mark
    assert contestants_of(tmp_path) == [1]
    tune([0, 1, 3])  # as many results as before, but one is new
    assert contestants_of(tmp_path) == [1, 3]


def test_an_edited_solver_gets_its_final_though_the_trials_are_as_many_as_before(tmp_path, monkeypatch):
    def tune(call, rival_us):
        offered = [solver("best", params={"x": [0]}), solver("rival", call, {"x": [0, 1]})]
        times_us = {("best", 0): 100, ("rival", 0): "crashed", ("rival", 1): rival_us}
        Tuning(offered, db=tmp_path, time_us=lambda n, job: times_us[job.solver, job.config["x"]])

    tune(repr, 500)
    with monkeypatch.context() as stopped_before_the_final:
        add = RunWriter.add
        stopped_before_the_final.setattr(RunWriter, "add", lambda w, one: isinstance(one, Final) or add(w, one))
        tune(str, 101)
    tune(str, 101)

    assert contestants_of(tmp_path) == [1, 2]


def test_the_rank_is_told_who_stays_in_a_tie(monkeypatch):
    batches, send = [], dispatch.Dispatch
    monkeypatch.setattr(
        dispatch, "Dispatch", lambda rank, batch, gang: batches.append(batch) or send(rank, batch, gang)
    )
    final_of(100)
    assert [job.config["x"] for job in batches[-1].jobs if job.id in batches[-1].incumbents] == [0]


def test_a_final_records_its_geometrys_weight_and_valid_configs():
    cluster = Cluster(Toy(12), [Shape({"n": 1}, weight=7)], budget=5)
    cluster.add_rank(FAST)
    cluster.run()

    assert [(one.weight, one.valid_configs) for one in cluster.stored if isinstance(one, Final)] == [(7, 12)]
