"""The scheduler's guarantees, in a simulated cluster."""

import contextlib
import random
from collections import Counter
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulated import FAST, NO_COMPILER, NO_ROOM, SLOW, Cluster, Toy, troubled
from warptune.orchestrator.cluster.workers.model_jobs import ModelJobs
from warptune.orchestrator.scheduling import stages
from warptune.storage.shapes import Shape
from warptune.tasks.core.records import Section
from warptune.tasks.core.values import from_key
from warptune.tasks.runner.messages import Report


def assert_exact(cluster):
    """Every planned trial is stored once, with its true status, and every geometry has one true winner."""
    world, problems = cluster.world, cluster.scheduler.states
    places = [(problem.device_op.record.device, problem.g.n) for problem in problems]
    stored = [(t.device, from_key(t.geometry)["n"], from_key(t.config)["x"], t.status) for t in cluster.trials]
    assert sorted(stored) == sorted((*place, x, world.status(x)) for place in places for x in range(world.configs))
    assert sorted(cluster.winners) == sorted((*place, world.best(*place)) for place in places)


def departures(cluster):
    return {number: rank.detail for number, rank in cluster.scheduler.ranks.items() if rank.detail}


@pytest.mark.slow
@pytest.mark.parametrize("hundred", range(10))
def test_1000_fault_schedules_lose_nothing_and_blame_no_innocent(hundred):
    faults, causes = 0, Counter()
    for seed in range(100 * hundred, 100 * hundred + 100):
        cluster = troubled(seed)
        cluster.run()
        try:
            assert_exact(cluster)
        except AssertionError as error:
            raise AssertionError(f"with the seed {seed}") from error
        faults += len(departures(cluster)) + sum(rank.restarts for rank in cluster.scheduler.ranks.values())
        causes.update(reason[:24] for reason in departures(cluster).values())
        causes["released"] += cluster.scheduler.released
        causes["refusals"] += sum(rank.false_refusals for rank in cluster.scheduler.ranks.values())
    assert faults > 200
    assert min(causes[cause] for cause in ("taken away", "it was set aside, since ", "released", "refusals")) >= 5


@pytest.mark.parametrize("sickness", [NO_COMPILER, NO_ROOM], ids=["set-up", "memory"])
def test_sick_ranks_fail_no_geometry_and_are_set_aside_with_their_cause(sickness):
    cluster = Cluster(Toy(4), range(1, 61))
    cluster.sick = {cluster.add_rank(FAST): sickness for _ in range(2)}
    cluster.add_rank(FAST)
    cluster.run()

    assert_exact(cluster)
    assert [sickness.reason in reason for reason in departures(cluster).values()] == [True, True]


def test_a_geometry_that_fits_no_rank_fails_and_costs_no_rank():
    cluster = Cluster(Toy(4), range(1, 9))
    usual, problems = cluster.reports, {problem.id: problem for problem in cluster.scheduler.states}
    refusal = (0.01, Report(last=True, failure=NO_ROOM))
    cluster.reports = lambda rank, batch: iter([refusal]) if problems[batch.problem].g.n > 2 else usual(rank, batch)
    for _ in range(3):
        cluster.add_rank(FAST)
    cluster.run()

    assert [state.failure for state in cluster.scheduler.states.values()] == [None] * 2 + [NO_ROOM] * 6
    assert not departures(cluster)


def test_nothing_is_measured_below_the_fewest_ranks():
    cluster = Cluster(Toy(5), [1, 2])
    cluster.scheduler.min_ranks = 2
    cluster.add_rank(FAST)
    early = []
    cluster.answer(20, lambda: (early.extend(cluster.stored), cluster.add_rank(FAST)))
    cluster.run()

    assert_exact(cluster)
    assert cluster.now > 20 and not early


def test_giving_ranks_back_as_work_runs_out_costs_no_time():
    def run(gives_back):
        cluster = Cluster(Toy(6, trial_s=1.0, compile_s=0), range(1, 10))
        for rank in [cluster.add_rank(FAST) for _ in range(8)] if gives_back else ():
            cluster.give_back(rank)
        while len(cluster.processes) < 8:
            cluster.add_rank(FAST)
        cluster.run()
        assert_exact(cluster)
        return cluster

    polite, greedy = run(True), run(False)
    assert polite.scheduler.released >= 4 and polite.now <= 1.02 * greedy.now


def test_each_binary_is_compiled_once_and_compiling_overlaps_measuring():
    cluster = Cluster(Toy(100, trial_s=0.01, compile_s=0.2), range(1, 11), compilers=2)
    cluster.add_rank(FAST)
    cluster.run()

    assert cluster.compiled == 100
    assert cluster.now < 1.25 * max(100 * 0.2 / 2, 1000 * 0.01)


def test_one_large_search_is_split_and_a_late_rank_gets_work():
    cluster = Cluster(Toy(2000, trial_s=0.05, compile_s=0), [1])
    for _ in range(4):
        cluster.add_rank(FAST)
    cluster.answer(5, lambda: cluster.add_rank(FAST))
    cluster.run()

    assert_exact(cluster)
    assert min(Counter(trial.rank for trial in cluster.trials).values()) > 300
    assert {trial.rank for trial in cluster.trials} == set(range(5))


def test_a_geometry_stays_on_its_rank_while_there_are_others():
    cluster = Cluster(Toy(100, compile_s=0), range(1, 41))
    for _ in range(4):
        cluster.add_rank(FAST)
    cluster.run()

    assert len({(trial.geometry, trial.rank) for trial in cluster.trials}) < 50


@pytest.mark.parametrize("from_s", [0, 3])
def test_a_rank_that_keeps_failing_is_set_aside_and_no_config_is_blamed(from_s):
    cluster = Cluster(Toy(200, traps=True), range(1, 6))
    ranks = [cluster.add_rank(FAST) for _ in range(3)]
    cluster.at(from_s, lambda: cluster.world.broken_ranks.add(ranks[0]))
    cluster.run()

    assert_exact(cluster)
    assert list(departures(cluster)) == [0]
    assert "keeps failing" in departures(cluster)[0]


def test_a_rank_that_turns_slow_is_set_aside():
    cluster = Cluster(Toy(1000, compile_s=0), range(1, 6))
    ranks = [cluster.add_rank(FAST) for _ in range(3)]
    cluster.at(5, lambda: cluster.world.slow_ranks.add(ranks[1]))
    cluster.run()

    assert list(departures(cluster)) == [1]
    assert "4.0 times" in departures(cluster)[1]
    assert len(cluster.trials) == 5000


def test_when_every_config_fails_everywhere_the_configs_are_blamed():
    cluster = Cluster(Toy(30), [1, 2])
    cluster.world.broken_ranks = {cluster.add_rank(FAST) for _ in range(3)}
    cluster.run()

    assert [trial.status for trial in cluster.trials] == ["wrong_result"] * 60
    assert not departures(cluster)


def test_two_kinds_of_device_each_get_their_own_winner():
    cluster = Cluster(Toy(17), [1, 2], [FAST, SLOW])
    cluster.add_rank(FAST), cluster.add_rank(SLOW)
    cluster.run()

    assert_exact(cluster)
    assert cluster.world.best(FAST.id, 1) != cluster.world.best(SLOW.id, 1)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["exhaustive", "auto"])
@pytest.mark.parametrize("geometries", [3, 60])
def test_a_time_limit_is_kept_with_every_final_held(strategy, geometries):
    cluster = Cluster(Toy(5000, trial_s=0.1, compile_s=0), range(1, geometries + 1), deadline=100, strategy=strategy)
    cluster.add_rank(FAST)
    cluster.run()

    assert 70 < cluster.now < 103
    assert len(cluster.winners) == geometries


def test_under_a_time_limit_a_heavy_geometry_gets_more_trials():
    shapes = [Shape({"n": 10}, 1), Shape({"n": 11}, 1000), Shape({"n": 12}, 1), Shape({"n": 13}, 1)]
    cluster = Cluster(Toy(5000, trial_s=0.1, compile_s=0), shapes, deadline=20, strategy="auto")
    cluster.add_rank(FAST)
    cluster.run()

    trials = Counter(from_key(trial.geometry)["n"] for trial in cluster.trials)
    assert trials[11] > sum(trials.values()) / 3


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 7), st.integers(1, 9), st.randoms(use_true_random=False))
def test_shards_cover_a_job_once_whatever_the_order_of_its_shapes(geometries, shards, rng):
    seen = Counter()
    for shard in range(1, shards + 1):
        cluster = Cluster(Toy(12), rng.sample(range(1, geometries + 1), geometries), shard=f"{shard}/{shards}")
        cluster.add_rank(FAST)
        cluster.run()
        seen.update((from_key(trial.geometry)["n"], from_key(trial.config)["x"]) for trial in cluster.trials)

    assert len(seen) == 12 * geometries
    # Shards that share a geometry each measure its default.
    assert {count for (_, x), count in seen.items() if x or shards <= geometries} == {1}


@pytest.mark.parametrize(("geometries", "budget"), [(4, 40), (4, None), (40, 20)])
@pytest.mark.slow
def test_a_guided_search_ends_by_trying_the_other_geometries_winners_within_its_budget(geometries, budget):
    cluster = Cluster(Toy(3000, compile_s=0), range(1, geometries + 1), strategy="auto", budget=budget)
    cluster.add_rank(FAST)
    offered = []
    original = stages.others_winners

    def watched(state):
        offered.extend((state.problem.g.n, candidate.config) for candidate in original(state))
        return original(state)

    with mock.patch.object(stages, "others_winners", watched):
        cluster.run()

    tried = [(from_key(trial.geometry)["n"], from_key(trial.config)["x"]) for trial in cluster.trials]
    assert len(offered) >= geometries and set(offered) <= set(tried)
    assert budget is None or set(Counter(n for n, _ in tried).values()) == {budget}
    assert len(cluster.winners) == geometries


@pytest.mark.slow
@pytest.mark.parametrize(("geometries", "limit_s", "strategy"), [(20, 10, "auto"), (75, 30, "exhaustive")])
def test_a_short_time_limit_is_used_even_though_the_rank_starts_late(geometries, limit_s, strategy):
    cluster = Cluster(Toy(400, 0.005, 0), range(1, geometries + 1), deadline=limit_s, strategy=strategy)
    cluster.answer(2, lambda: cluster.add_rank(FAST))
    cluster.run()

    trials = Counter(trial.geometry for trial in cluster.trials)
    assert 0.7 * limit_s < cluster.now < 1.1 * limit_s
    assert sum(count > 5 for count in trials.values()) > 0.7 * geometries
    assert len(cluster.winners) == geometries


def test_a_geometry_that_no_solver_applies_to_does_not_end_a_guided_run():
    cluster = Cluster(Toy(300), [0, 1], strategy="auto", budget=5, deadline=100)
    cluster.add_rank(FAST)
    cluster.run()

    assert [n for _, n, _ in cluster.winners] == [1]


def test_inputs_that_can_never_be_fetched_end_their_geometry():
    cluster = Cluster(Toy(3), [1])
    cluster.reports = lambda rank, batch: iter([(0.1, Report(last=True, lost_dataset=0))])
    cluster.add_rank(FAST)
    cluster.run()

    assert "cannot fetch" in cluster.scheduler.plans[0].states[0].failure.reason


@pytest.mark.slow
def test_a_broken_rank_blames_no_config_even_while_the_others_meet_real_failures():
    for seed in range(300):
        rng = random.Random(seed)
        world = Toy(rng.randint(12, 24), rng.choice([0.002, 0.3]), rng.choice([0, 0.01, 0.3]), traps=True)
        cluster = Cluster(world, range(1, rng.randint(3, 6)), compilers=rng.randint(1, 4), strategy="random", seed=seed)
        world.broken_ranks = {rng.choice([cluster.add_rank(FAST) for _ in range(rng.randint(2, 4))])}
        cluster.run()
        assert_exact(cluster)


def test_a_simulation_stores_trials_that_have_sections():
    class Program(Toy):
        def trial(self, problem, job, rank):
            outcome, seconds = super().trial(problem, job, rank)
            return outcome._replace(sections=(Section(rank=0, name="halo", seconds=1.0),)), seconds

    cluster = Cluster(Program(5), [1, 2])
    cluster.add_rank(FAST)
    cluster.run()
    assert_exact(cluster)


def test_a_problem_refuses_a_transition_that_its_phase_does_not_have():
    (state,) = Cluster(Toy(3), [1]).scheduler.states.values()
    with pytest.raises(AssertionError, match="from searching to draining"):
        state.cancel_final()
    state.end()
    with pytest.raises(AssertionError, match="from done to parked"):
        state.park()


def test_model_workers_start_only_once_a_strategy_has_a_job():
    started = []
    pool = mock.Mock(workers=[], count=lambda _: 0, add=started.append)
    with contextlib.closing(ModelJobs(pool, mock.Mock())) as jobs:
        jobs.allow_workers(1, mock.Mock(), (0,))
        jobs.allow_workers(3, mock.Mock(), (1,))
        assert started == []
        jobs.start(None, int)
        jobs.start(None, int)
    assert sorted(worker.cpus for worker in started) == [(0,), (1,), (1,)]
