import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.search_harness import Problem, drive
from warptune.orchestrator.search.guided.strategy import Guided
from warptune.orchestrator.search.protocol import Candidate, Hint
from warptune.tasks.spec.space import Space

SPACE = Space({"x": range(1, 17), "y": range(1, 17), "mode": ["a", "b", "c"], "flag": [False, True], "f": [0.1, 0.5]})


def bowl(number=0, x=11, solvers=(0,), slowdowns=(1,), fails=lambda _: False):
    """Takes 1 at its optimum, where no whole number is a power of two."""

    def time_us(candidate):
        c = SPACE.values(candidate.config)
        if fails(c):
            return None
        excess = math.log(c.x / x) ** 2 + math.log(c.y / 6) ** 2 + 0.3 * (c.mode != "b") + 0.2 * c.flag + c.f - 0.1
        return (1 + excess) * slowdowns[candidate.solver]

    return Problem(number, {"n": 2**x, "dtype": "f32"}, time_us, lambda _: True, solvers)


def test_it_finds_the_optimum_in_a_small_share_of_the_space():
    drive(Guided, [SPACE], [problem := bowl()], 60)
    assert problem.best_us() < 1.01


class Shipped(Guided):
    def next_job(self):
        job = super().next_job()
        return job and (lambda: pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(job))())))


def test_the_same_seed_gives_the_same_trials_wherever_jobs_run():
    runs = [bowl(), bowl(), bowl()]
    for problem, strategy, seed in zip(runs, [Guided, Shipped, Guided], [1, 1, 2], strict=True):
        drive(strategy, [SPACE], [problem], 25, seed)
    assert list(runs[0].tried) == list(runs[1].tried) != list(runs[2].tried)


@pytest.mark.parametrize("window", [None, 2])
def test_geometries_learn_from_each_other(window):
    together, alone = [bowl(n, 7 + n) for n in range(8)], [bowl(0, 7 + n) for n in range(8)]
    drive(Guided, [SPACE], together, 16, window=window)
    for seed, problem in enumerate(alone):
        drive(Guided, [SPACE], [problem], 16, seed)
    assert sum(p.best_us() - 1 for p in together) < 0.6 * sum(p.best_us() - 1 for p in alone)


@pytest.mark.parametrize(("origin", "every"), [("", 1), ("older build", 37)])
@pytest.mark.slow
def test_hints_give_a_head_start(origin, every):
    candidates = [Candidate(0, n) for n in range(0, SPACE.size, every)]
    hints = [Hint(p.geometry, c, 50 * p.time_us(c), origin) for p in [bowl(x=9), bowl(x=13)] for c in candidates]
    drive(Guided, [SPACE], [problem := bowl()], 8, hints=hints)
    assert problem.best_us() < 1.05


def test_failures_are_avoided():
    drive(Guided, [SPACE], [problem := bowl(fails=lambda c: c.mode != "b")], 60)
    assert problem.results[20:].count(None) < 40 / 3  # half as many as by chance


def test_the_better_solver_gets_most_trials():
    drive(Guided, [SPACE, SPACE], [problem := bowl(solvers=(0, 1), slowdowns=(3, 1))], 80)
    assert 4 <= sum(candidate.solver == 0 for candidate in problem.tried) <= 20
    assert problem.best_us() < 1.02


@pytest.mark.slow
def test_costly_compiles_are_shared():
    def binaries(compile_s):
        problems = [bowl(n, x) for n, x in enumerate(range(6, 14))]
        for problem in problems:
            problem.compile_s = compile_s
        drive(Guided, [SPACE], problems, 20)
        return len(problems[0].compiled)

    assert binaries(100) < 0.8 * binaries(0)


def test_without_a_budget_it_stops_near_the_optimum():
    strategy = drive(Guided, [SPACE], [problem := bowl()], None)
    assert len(problem.results) < 300
    assert problem.best_us() < 1.01
    assert strategy.expected_gain(problem) < 0.01 < strategy.expected_gain(bowl(1))


@pytest.mark.parametrize("parameters", [12, 24])
def test_a_huge_tight_space_is_searched_from_an_invalid_default(parameters):
    space = Space({f"p{n}": range(1, 11) for n in range(parameters)})

    def total(candidate):
        return sum(space.config(candidate.config).values())

    problem = Problem(0, {}, lambda c: 1 / total(c), lambda c: total(c) <= 2 * parameters)
    drive(Guided, [space], [problem], 30, defaults=[Candidate(0, space.size - 1)])
    assert len(problem.results) == 30
    assert problem.best_us() == 1 / (2 * parameters)


values = st.lists(st.sampled_from([0, 1, 3, -2, 0.5, True, "a", "b"]), min_size=1, max_size=4, unique_by=repr)
spaces = st.dictionaries(st.sampled_from("pqr"), values).map(Space)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(spaces, min_size=1, max_size=2),
    st.integers(1, 3),
    st.integers(1, 5),
    st.integers(1, 20),
    st.integers(0, 9),
)
def test_an_ample_budget_tries_every_valid_config_once(spaces, geometries, modulus, outstanding, lag):
    def time_us(candidate):
        return None if candidate.config % modulus == 0 else float(candidate.config % 3)

    solvers = range(len(spaces))
    problems = [
        Problem(n, {"n": n}, time_us, lambda c, n=n: (c.config + n) % 4 > 0, solvers) for n in range(geometries)
    ]
    drive(Guided, spaces, problems, 1000, outstanding=outstanding, lag=lag, defaults=[Candidate(n, 0) for n in solvers])
    everything = [Candidate(n, config) for n in solvers for config in range(spaces[n].size)]
    for problem in problems:
        assert sorted(problem.tried) == list(filter(problem.is_valid, everything))
