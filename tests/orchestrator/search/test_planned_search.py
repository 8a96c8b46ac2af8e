"""What the search promises, through the real planner, scheduler and perf-db."""

import re
from collections import Counter

import pytest

import warptune as wt
from support.planned import OTHER_CARD, Tuning, solver
from support.projects import ROOT, Project
from support.recorded_spaces import PARAMS, bowl_rows, bowl_us, write_space
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.search.registry import load_strategy
from warptune.orchestrator.search.sampling import Exhaustive
from warptune.orchestrator.simulation.replay import replay
from warptune.storage.replay_spaces import read_space
from warptune.tasks.core.values import from_key

HUGE = {f"p{n}": range(10, 0, -1) for n in range(12)}
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/search.md").read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("sizes", [(1,), range(8)])
def test_a_huge_space_is_sampled_and_never_listed(sizes):
    calls = []

    def valid(g, c):
        calls.append(None)
        return sum(c.values()) <= 20 + g.n % 3

    run = Tuning([solver(params=HUGE, valid=valid)], sizes, time_us=lambda n, job: 99 - job.config["p3"], budget=6)
    assert len(run.trials) == 6 * len(sizes)
    assert all(sum(from_key(trial.config).values()) <= 22 for trial in run.trials)
    assert len(calls) < 20_000 * len(sizes)


@pytest.mark.parametrize(("params", "why"), [(PARAMS, "refuses all 1,152 configs"), (HUGE, "give a valid default")])
def test_a_space_with_no_valid_config_is_an_error(params, why):
    with pytest.raises(wt.WarptuneError, match=f"'bowl' has no valid config: .*{why}"):
        Tuning([solver(params=params, valid=lambda g, c: False)])


def test_a_geometry_with_no_valid_config_fails_alone():
    run = Tuning([solver(valid=lambda g, c: g.n > 3)], (3, 11), budget=5)
    assert run.states[0].failure.reason == "`valid` allows no config for it"
    assert len(run.trials) == 5


@pytest.mark.parametrize(
    "earlier",
    [{"sizes": (9, 12)}, {"offered": [solver(call=repr)]}, {"device": OTHER_CARD}],
    ids=["neighbours", "older build", "another device"],
)
def test_the_perf_db_gives_a_head_start(tmp_path, earlier):
    Tuning(**{"offered": [solver()]} | earlier, db=tmp_path, time_us=lambda n, j: 7 * bowl_us(n, j.config), budget=60)
    warm, cold = (Tuning([solver()], db=db, budget=8) for db in (tmp_path, None))
    assert len(warm.trials) == 8
    assert sum(trial.time_us < 11 * 1.15 for trial in warm.trials) >= 4
    assert 11 <= warm.best_us[0] < 11 * 1.04 < cold.best_us[0]


def test_solvers_share_the_budget_by_promise():
    def time_us(n, job):
        return bowl_us(n, job.config) * {"slow": 3, "fast": 1, "library": 9}[job.solver] if job.config else 99

    run = Tuning([solver("slow"), solver("fast"), solver("library", params={})], time_us=time_us, budget=80)
    shares = Counter(trial.solver for trial in run.trials)
    assert (shares.total(), shares["library"]) == (80, 1)
    assert 4 <= shares["slow"] <= 20


def test_with_no_budget_it_stops_and_stays_stopped_until_the_space_grows(tmp_path):
    narrow = [solver(params=PARAMS | {"y": [1, 2, 3, 4]})]
    first = Tuning(narrow, (7, 11), tmp_path)
    assert len(first.trials) < 2 * 576 / 3
    assert Tuning(narrow, (7, 11), tmp_path).trials == []
    grown = Tuning([solver(params=PARAMS | {"y": [1, 2, 3, 4, 6]})], (7, 11), tmp_path)
    assert grown.best_us == pytest.approx([7, 11], rel=0.02)
    assert not {(t.geometry, t.config) for t in grown.trials} & {(t.geometry, t.config) for t in first.trials}


@pytest.mark.parametrize(("budget", "is_exhaustive"), [(96, True), (95, False)])
def test_auto_is_exhaustive_where_the_budget_allows(budget, is_exhaustive):
    run = Tuning([solver(valid=lambda g, c: c.x == 1)], budget=budget)
    assert (run.plan.ignores_results, len(run.trials)) == (is_exhaustive, budget)


def test_the_documented_strategy_replays(tmp_path):
    project = Project(tmp_path)
    project.write("climber.py", EXAMPLE)
    write_space(tmp_path / "s.parquet", bowl_rows((7, 11)))
    document = project.json("replay", "s.parquet", "--budget", 60, "--strategy", "climber.py:Climber")
    assert document["measured"] == 120
    assert all(entry["time_us"] < 1.1 * entry["geometry"]["n"] for entry in document["selected"])


@pytest.mark.slow
def test_the_documented_strategy_tunes(tmp_path):
    project = Project(tmp_path).with_naps(1, 50)
    project.write(
        "climber.py", EXAMPLE.replace("self.rng.randrange(self.spaces[solver].size)", "self.rng.choice([7, 8])")
    )
    assert project.tune("--strategy", "climber.py:Climber")["measured"] == 3
    assert {from_key(trial.config)["step"] for trial in project.trials()} == {1, 7, 8}


def test_a_strategy_gets_hints_as_it_is_made_and_only_the_documented_view_of_a_problem(tmp_path):
    seen = {}

    def factory(search):
        seen.update(hints=search.hints(), names={name for name in dir(search.problems[0]) if name[0] != "_"})
        return Exhaustive(search)

    Tuning([solver()], (9,), tmp_path, budget=5)
    Tuning([solver()], (11,), tmp_path, strategy=factory, budget=2)
    assert [hint.geometry for hint in seen["hints"]] == [{"n": 9}] * 5
    assert seen["names"] == {"number", "geometry", "weight", "solvers", "is_valid", "is_tried", "cost_s"}


def test_a_strategy_may_wait_for_its_own_jobs():
    class Thinker:
        def __init__(self, search):
            self.jobs, self.picks = [lambda: [wt.Candidate(0, 5), wt.Candidate(0, 5)]], []

        def ask(self, problem, limit):
            picks, self.picks = self.picks, None if self.picks else self.picks
            return picks

        def tell(self, problem, candidate, time_us):
            pass

        def next_job(self):
            return self.jobs.pop() if self.jobs else None

        def job_done(self, result):
            self.picks = result

    run = Tuning([solver()], strategy=Thinker)
    assert [run.device_op.builds[0].space.index_of_key(trial.config) for trial in run.trials] == [0, 5]


@pytest.mark.parametrize(
    ("ask", "tell", "message"),
    [
        ("1 / 0", "None", "ask failed: .*mine.py, line 3: ZeroDivisionError"),
        ("None", "1 / 0", "tell failed: .*mine.py, line 4: ZeroDivisionError"),
        ("[(0, 0)]", "None", "not a valid, untried config"),
        ("[(3, 1)]", "None", "not a valid, untried config"),
        ("[7]", "None", "what the strategy's ask returned"),
    ],
)
def test_a_strategys_mistake_is_a_message(tmp_path, ask, tell, message):
    methods = f"  def __init__(s, search): pass\n  def ask(s, *_): return {ask}\n  def tell(s, *_): {tell}\n"
    (tmp_path / "mine.py").write_text(f"class Mine:\n{methods}")
    space = read_space(write_space(tmp_path / "s.parquet", bowl_rows()))
    with pytest.raises(wt.WarptuneError, match=message):
        replay(space, Options(strategy=load_strategy(f"{tmp_path}/mine.py:Mine"), budget=5))


@pytest.mark.parametrize(
    ("extra", "message"), [("next_job", "needs job_done"), ("expected_gain", "expected_gain failed: .*TypeError")]
)
def test_a_mistake_in_an_optional_method_is_a_message(tmp_path, extra, message):
    mine = type("Mine", (Exhaustive,), {extra: lambda *_: None})
    space = read_space(write_space(tmp_path / "s.parquet", bowl_rows()))
    with pytest.raises(wt.WarptuneError, match=message):
        replay(space, Options(strategy=mine, time_s=5))


@pytest.mark.parametrize(
    ("name", "message"),
    [("mine.py", "FILE.py:NAME"), ("gone.py:A", "cannot read"), ("mine.py:Climbr", "Did you mean 'Climber'")],
)
def test_a_strategy_that_is_not_there(tmp_path, name, message):
    (tmp_path / "mine.py").write_text(EXAMPLE)
    with pytest.raises(wt.WarptuneError, match=message):
        load_strategy(f"{tmp_path}/{name}")


def test_geometries_move_on_together():
    run, counts = Tuning([solver()], range(3, 11), budget=10), Counter()
    for trial in run.trials:
        counts[trial.geometry] += 1
        assert max(counts.values()) <= 3 or (len(counts) == 8 and max(counts.values()) - min(counts.values()) <= 3)


def test_a_solver_that_is_catching_up_with_a_library_is_not_given_up():
    def time_us(n, job):
        return bowl_us(n, job.config) if job.config else 1.1 * n

    run = Tuning([solver("library", params={}), solver()], time_us=time_us, trial_s=2)
    assert run.best_us[0] < 1.05 * 11
