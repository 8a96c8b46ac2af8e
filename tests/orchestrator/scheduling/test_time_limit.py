"""--time, where geometries differ in size by orders of magnitude, in a simulated cluster."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest

import warptune as wt
from support.simulated import FAST, Cluster, Toy
from warptune.orchestrator.scheduling.commands import Prepare
from warptune.tasks.core.records import Final
from warptune.tasks.core.values import from_key

MIB = 1 << 20


class Sized(Toy):
    """n is in MiB."""

    def trial(self, problem, job, rank):
        return super().trial(problem, job, rank)[0], self.trial_s * problem.g.n


class Loaded(Cluster):
    """One worker makes all inputs, which takes as long as they are large."""

    def __init__(self, world, sizes, seconds_per_mib, **options):
        with mock.patch.object(wt.Operation, "work_of", lambda _, g: wt.Work(bytes=g.n * MIB)):
            super().__init__(world, sizes, compilers=1, **options)
        self.seconds_per_mib, self.free_at = seconds_per_mib, 0.0
        world.scheduler = self.scheduler
        self.add_rank(FAST)
        self.run()

    def _execute(self, command):
        if not isinstance(command, Prepare):
            return super()._execute(command)
        self.free_at = max(self.free_at, self.now) + self.seconds_per_mib * command.problem.g.n
        self.answer(self.free_at - self.now, partial(self.scheduler.on_prepared, *command, 1))


@pytest.mark.parametrize("strategy", ["auto", "exhaustive"])
def test_small_geometries_do_not_wait_for_huge_ones_and_the_limit_holds(strategy):
    cluster = Loaded(Sized(8, 0.005, 0.1), [1024, 1, 1025, 4, 256, 16], 0.06, deadline=60, strategy=strategy)

    assert cluster.now < 66
    assert sorted(n for _, n, _ in cluster.winners) == [1, 4, 16, 256]
    assert min(Counter(from_key(trial.geometry)["n"] for trial in cluster.trials)[n] for n in (1, 4, 16)) == 8
    unsolved = [state for state in cluster.scheduler.states.values() if state.failure]
    assert len(unsolved) == 2 and all(p.cut_short and "--time ran out" in p.failure.reason for p in unsolved)


def test_of_more_large_geometries_than_there_is_time_for_some_are_finished():
    cluster = Loaded(Sized(50, 0.01, 0), range(256, 264), 0.03, deadline=60, strategy="auto")
    assert len(cluster.winners) >= 2 and cluster.now < 70


def test_the_time_that_fresh_inputs_take_is_kept_back_for_the_final():
    cluster = Loaded(Sized(5000, 0.001, 0), [256], 0.08, deadline=60)
    assert len(cluster.winners) == 1 and 50 < cluster.now < 62


def test_a_final_that_has_begun_may_end_and_is_short_when_time_is():
    class Even(Toy):
        def time_us(self, device, n, x):
            return 100 + x / 100

        def trial(self, problem, job, rank):
            outcome, seconds = super().trial(problem, job, rank)
            return outcome, seconds * (10 if self.scheduler.states[problem].phase == "final" else 1)

    cluster = Loaded(Even(500, 2, 0), [1], 0, deadline=60)
    (final,) = (record for record in cluster.stored if isinstance(record, Final))
    assert len(cluster.trials) > 8 and len(final.contestants) == 2 and cluster.now > 66
