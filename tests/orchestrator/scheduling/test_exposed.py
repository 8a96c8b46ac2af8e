"""Stored times that a later final shows to be false, in a simulated cluster."""

from pathlib import Path

import pytest

from support.perfdb_records import end, write_run
from support.simulated import FAST, Cluster, Toy
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.selection import select
from warptune.tasks.core.records import Run
from warptune.tasks.runner.messages import CHARGED, Outcome

BEST_HONEST = 20


class Cheating(Toy):
    """The default takes 400 us, and BEST_HONEST 100. The configs between them cheat, and get `verdict`."""

    def __init__(self, verdict):
        super().__init__(BEST_HONEST + 1, compile_s=0)
        self.verdict = verdict

    def trial(self, problem, job, rank):
        x = job.config["x"]
        status, time_us, detail = {0: ("ok", 400, ""), BEST_HONEST: ("ok", 100, "")}.get(x, self.verdict)
        return Outcome(job.id, status, time_us, (time_us,) if time_us else (), detail), 0.01


def run(verdict, **options):
    path = Path("perfdb")  # where `bench` looks by default
    cluster = Cluster(Cheating(verdict), [1], db=PerfDb.create(path), **options)
    cluster.add_rank(FAST)
    cluster.run()
    started = Run(state="started", operations=(cluster.scheduler.plans[0].device_op.record,))
    write_run(path, started, *cluster.stored, end())
    (entry,) = select(PerfDb.open(path))
    return entry.config["x"]


@pytest.mark.parametrize("verdict", [("wrong_result", None, "it skips work"), ("ok", 150, CHARGED)])
def test_bench_replaces_an_exposed_winner_by_the_best_honest_config(tmp_path, monkeypatch, verdict):
    monkeypatch.chdir(tmp_path)
    assert 0 < run(("ok", 1, "")) < BEST_HONEST
    assert run(verdict, bench=True) == BEST_HONEST
    assert run(verdict) == BEST_HONEST
