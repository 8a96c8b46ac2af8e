import json
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from support.projects import Project
from support.recorded_spaces import bowl_rows, bowl_us, configs, write_run, write_space
from warptune.orchestrator.model.options import STRATEGIES, Options
from warptune.orchestrator.simulation.replay import SimulatedMachine, replay
from warptune.storage.replay_spaces import read_space
from warptune.tasks.core.errors import WarptuneError
from warptune.tasks.core.values import as_key


@pytest.fixture(scope="module")
def bowls(tmp_path_factory):
    return write_space(tmp_path_factory.mktemp("spaces") / "bowls.parquet", bowl_rows((5, 7, 11)))


def tried(result):
    return [(step.trial.geometry, step.trial.solver, step.trial.config) for step in result.steps]


@pytest.mark.slow
def test_the_command_prints_the_document_and_the_fraction(bowls, tmp_path):
    document = Project(tmp_path).json("replay", bowls, "--budget", 40, "--seed", 1)
    assert document["measured"] == 120
    for entry, n in zip(document["selected"], (5, 7, 11), strict=True):
        assert (entry["operation"], entry["device"], entry["geometry"]) == ("bowls", "Card", {"n": n})
        assert entry["time_us"] == bowl_us(n, entry["config"]) < 1.05 * n
        assert list(map(type, entry["config"].values())) == [int, int, str, bool, float]
    assert Project(tmp_path).json("replay", bowls, "--budget", 40, "--seed", 1) == document
    text, _ = Project(tmp_path).run("replay", bowls, "--budget", 1)
    fractions = [n / bowl_us(n, configs()[0]) for n in (5, 7, 11)]
    assert f"after 3 trials: {sum(fractions) / 3:.3f} on average, {min(fractions):.3f} at worst" in text
    assert text.index("n=5") < text.index("n=7") < text.index("n=11")


def test_it_needs_no_ray():
    code = "import sys, warptune.cli.handlers.measuring.replay; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("machine", [SimulatedMachine(), SimulatedMachine(ranks=3, compilers=8)])
def test_the_budget_is_kept_and_the_seed_decides(bowls, strategy, machine):
    space = read_space(bowls)
    first, again, other = (replay(space, Options(strategy=strategy, budget=12, seed=s), machine) for s in (1, 1, 2))
    assert set(Counter(geometry for geometry, _, _ in set(tried(first))).values()) == {12}
    assert len(first.steps) == 36
    assert tried(first) == tried(again)
    assert (tried(first) == tried(other)) == (strategy == "exhaustive")


def test_times_that_were_not_asked_for_change_nothing(bowls):
    space, options = read_space(bowls), Options(budget=20)
    first, (solver,) = replay(space, options), space.solvers
    asked = {(geometry, solver.space.index_of_key(config)) for geometry, _, config in tried(first)}
    lures = {
        key: {c: one if (key, c) in asked else one._replace(time_us=0.01) for c, one in readings.items()}
        for key, readings in solver.readings.items()
    }
    second = replay(replace(space, solvers=[replace(solver, readings=lures)]), options)
    assert (tried(second), second.selected) == (tried(first), first.selected)
    assert max(second.fractions.values()) < 0.01


def test_failures_cost_a_trial_and_steer_the_search(tmp_path):
    path = write_space(tmp_path / "s.parquet", bowl_rows(fails=lambda c: c["mode"] != "b"))
    result = replay(read_space(path), Options(budget=60))
    assert len(result.steps) == 60
    assert sum(step.trial.status == "launch_error" for step in result.steps[20:]) < 40 / 3  # half of chance
    assert min(result.fractions.values()) > 0.98


def test_a_geometry_where_all_fails_gives_status_1(tmp_path):
    write_space(tmp_path / "s.parquet", bowl_rows((3,)) + bowl_rows((5,), fails=lambda _: True))
    document = Project(tmp_path).json("replay", "s.parquet", "--budget", 15, status=1)
    assert [entry["geometry"] for entry in document["selected"]] == [{"n": 3}]


def test_names_need_not_be_identifiers(tmp_path):
    rows = [{"a b": 1, "items": x, "x-y": x % 2, "time_us": 9 - x} for x in range(5)]
    space = read_space(write_space(tmp_path / "s.parquet", rows, ["a b"], ["items", "x-y"]))
    (entry,) = replay(space, Options()).selected.values()
    assert (entry.geometry, entry.config) == ({"a b": 1}, {"items": 4, "x-y": 0})


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("budget", [1, 20, 500])
def test_a_perf_db_with_a_sprinkle_of_a_huge_space(tmp_path, strategy, budget):
    rng = random.Random(0)
    sprinkle = [(n, {f"p{i}": rng.randrange(10) for i in range(14)}) for n in (1, 2) for _ in range(40)]
    rows = [(n, "tuned", config, 10.0 + sum(config.values())) for n, config in sprinkle]
    space = read_space(write_run(tmp_path / "db", [*rows, (1, "library", {}, 2.0), (3, "library", {}, 2.0)]))
    result = replay(space, Options(strategy=strategy, budget=budget))
    spent = Counter(geometry for geometry, _, _ in tried(result))
    assert spent == {as_key({"n": n}): min(budget, held) for n, held in ((1, 41), (2, 40), (3, 1))}
    assert budget < 500 or set(result.fractions.values()) == {1.0}


def test_a_perf_db_gives_todays_build_and_never_a_wrong_result(tmp_path):
    write_run(tmp_path / "db", [(1, "s", {"x": 0}, 1.0)], build="old")
    write_run(tmp_path / "db", [(1, "s", {"x": 1}, "wrong_result"), (1, "s", {"x": 2}, 3.0)])
    write_run(tmp_path / "db", [(1, "s", {"x": 3}, 9.0), (1, "s", {"x": 1}, 2.0), (1, "s", {"x": 2}, 5.0)])
    (entry,) = replay(read_space(tmp_path / "db"), Options()).selected.values()
    assert (entry.config, entry.time_us, entry.default_time_us, entry.build) == ({"x": 2}, 5.0, 9.0, "b1")


def test_a_perf_db_of_several_asks_which(tmp_path):
    for operation, device in (("a", "Big Card"), ("b", "Big Card"), ("b", "Small Card")):
        write_run(tmp_path / "db", [(1, "s", {"x": 0}, 1.0)], operation, device)
    for choice, message in (((), "--operation with one of: a; b"), (("b",), "--device"), (("c",), "no operation 'c'")):
        with pytest.raises(WarptuneError, match=message):
            read_space(tmp_path / "db", *choice)
    assert read_space(tmp_path / "db", "a").device == "Big Card"
    assert read_space(tmp_path / "db", "b", "small").device == "Small Card"


def test_a_kernel_tuner_cache(tmp_path):
    times = {1: 0.5, 2: "InvalidConfig", 3: "RuntimeFailedConfig", 4: 0.25}
    header = {"device_name": "Card", "kernel_name": "k", "problem_size": [8, 8], "tune_params_keys": ["x"]}
    entries = {str(x): {"x": x, "time": time} for x, time in times.items()}
    (tmp_path / "c.json").write_text(json.dumps(header | {"tune_params": {"x": [*times]}, "cache": entries}))
    result = replay(read_space(tmp_path / "c.json"), Options(budget=9))
    assert len(result.steps) == 3
    assert [(entry.config, entry.time_us) for entry in result.selected.values()] == [({"x": 4}, 250.0)]


@pytest.mark.parametrize(
    ("rows", "params", "message"),
    [
        ([{"x": 1}], ["x"], "needs one column named time_us"),
        ([{"x": 1, "time_us": "fast"}], ["x"], "'time_us' holds string"),
        ([{"x": 1, "time_us": 1}], ["y"], "`params` names 'y'"),
        ([{"x": 1, "time_us": 1}], "x", "a JSON list of column names"),
        ([{"x": [1], "time_us": 1}], ["x"], "column 'x' holds list"),
        ([{"x": 1, "time_us": 1}, {"x": None, "time_us": 1}], ["x"], "row 2: 'x' is None"),
        ([], [], "has 0 rows"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, rows, params, message):
    with pytest.raises(WarptuneError, match=message):
        read_space(write_space(tmp_path / "s.parquet", rows, [], params))


def test_other_things_are_refused(bowls, tmp_path):
    (tmp_path / "cut").write_bytes(bowls.read_bytes()[:900])
    (tmp_path / "text").write_text("m,n\n")
    for name, message in (("cut", "as Parquet"), ("text", "also takes"), ("gone", "cannot read"), (".", "not a perf")):
        with pytest.raises(WarptuneError, match=message):
            read_space(tmp_path / name)
