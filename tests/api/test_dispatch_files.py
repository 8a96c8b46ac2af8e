import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from support.dispatching import Race
from support.projects import COMMAND
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.registry import read_foreign
from warptune.storage.lookup import dispatch_file
from warptune.storage.merge import merge
from warptune.storage.queries.selection import select
from warptune.tasks.core.records import Final
from warptune.tasks.core.values import from_key

COSTS = {"small": lambda n: n, "large": lambda n: 50 + n / 10}


def command(*arguments):
    finished = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def saved(path, costs=COSTS, sizes=(10, 1000), **options):
    race = Race(costs, **options)
    for n in sizes:
        race.settled(n)
    race.run.save(path)
    return path


@pytest.mark.slow
def test_save_merge_publish_and_warm_start(tmp_path):
    command("merge", saved(tmp_path / "learnt.json"), "-o", tmp_path / "db")
    command("publish", tmp_path / "db", "-o", tmp_path / "tuned.json")
    entries = json.loads((tmp_path / "tuned.json").read_text())["entries"]
    assert [(one["geometry"], one["solver"], one["checked"], one["confirmed"]) for one in entries] == [
        ({"n": 10}, "small", False, False),
        ({"n": 1000}, "large", False, False),
    ]
    assert (entries[1]["time_us"], entries[1]["default_time_us"]) == pytest.approx((150, 1000))

    race = Race(COSTS)
    race.run.load(tmp_path / "tuned.json")
    assert (set(race.repeat(20, 10)), set(race.repeat(20, 1000)), race.clock.readings) == ({"small"}, {"large"}, 0)
    assert race.settled(2000) == {"large"}


@pytest.mark.parametrize("order", [(0, 2), (2, 0), (0, 1, 2, 2)])
def test_later_save_supersedes_a_faster_earlier_one(tmp_path, order):
    for number, costs in enumerate([{"a": 1, "b": 5}, {"a": 2, "b": 5}, {"a": 9, "b": 5}]):
        (tmp_path / f"{number}.json").write_bytes(saved(tmp_path / "learnt.json", costs, [1]).read_bytes())
    for number in order:
        merge([tmp_path / f"{number}.json"], tmp_path / "db")
    assert [entry.solver for entry in select(PerfDb.open(tmp_path / "db"))] == ["b"]


def test_saving_or_merging_again_adds_nothing(tmp_path):
    path = saved(tmp_path / "learnt.json")
    before = path.read_bytes()
    assert merge([path], tmp_path / "db").new_trials == 4
    assert saved(path).read_bytes() == before
    path.write_text(json.dumps(json.loads(before), indent=1, sort_keys=True), encoding="utf-16")
    assert merge([path], tmp_path / "db").new_trials == 0


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: saved(tmp_path / "learnt.json", sizes=[n + 1], name=f"race{n % 2}"), range(8)))
    assert [len(dispatch_file.read_winners(tmp_path / "learnt.json", name)) for name in ("race0", "race1")] == [4, 4]


def test_warm_start_is_no_reason_to_call_what_is_incompatible_or_gone(tmp_path):
    path = saved(tmp_path / "learnt.json", {"a": 5, "b": 1}, [1], geometry=lambda n: 0)
    race = Race({"a": 5, "b": 1, "c": 3}, {"b": lambda n: n > 0}, geometry=lambda n: 0)
    renamed = Race({"a": 5, "c": 3}, geometry=lambda n: 0)
    for one in (race, renamed):
        one.run.load(path)
    assert race.run(1) == "b"
    assert "b" not in race.repeat(30, 0)
    assert (race.settled(0), race.settled(1), renamed.settled()) == ({"c"}, {"b"}, {"c"})


def test_warm_start_yields_to_exploring_and_ignores_other_devices(tmp_path, monkeypatch):
    path = saved(tmp_path / "learnt.json", {"a": 5, "b": 1}, [1])
    race, elsewhere = Race({"a": 1, "b": 5}, explore_every=20), Race({"a": 1, "b": 5})
    race.run.load(path)
    assert (set(race.repeat(20)), race.repeat(20)[-1]) == ({"b"}, "a")
    monkeypatch.setenv("WARPTUNE_DEVICE_LABEL", "capped")
    elsewhere.run.load(path)
    assert elsewhere.settled() == {"a"}


def test_another_cpus_winners_do_not_start_the_gpus_driver(tmp_path, monkeypatch):
    race = Race({"a": 1, "b": 5})
    race.run.load(saved(tmp_path / "learnt.json", {"a": 5, "b": 1}, [1]))
    monkeypatch.setenv("WARPTUNE_DEVICE_LABEL", "capped")
    monkeypatch.setattr("warptune.dispatch.dispatcher.gpu_ids", lambda: pytest.fail("the driver was asked"))
    assert race.settled() == {"a"}


def test_merge_names_saved_files_among_those_that_it_takes(tmp_path):
    (path := tmp_path / "other.json").write_text('{"results": []}')
    with pytest.raises(wt.WarptuneError, match="a file that perf_dispatch saved"):
        merge([path], tmp_path / "db")


VALUES = st.one_of(st.integers(-9, 9), st.booleans(), st.sampled_from([2.0, 0.5, "", "x\n", "2"]))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from("mnk"), VALUES), min_size=1, max_size=6))
def test_geometries_of_any_fields_are_known_again_after_a_merge(tmp_path_factory, geometries):
    path = tmp_path_factory.mktemp("saved") / "learnt.json"
    dispatch_file.save(path, [dispatch_file.DispatchResult("op", "cpu", one, {"a": (1.0,)}, "a") for one in geometries])
    run, *records = read_foreign(path).records
    stored = [from_key(one.geometry) for one in records if isinstance(one, Final)]
    types = {name: field.type for name, field in run.operations[0].fields.items()}
    assert all({name: type(value) for name, value in one.items()} == types for one in stored)
    assert set(map(dispatch_file.geometry_key, stored)) == set(map(dispatch_file.geometry_key, geometries))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"warptune_dispatch": 1', '"warptune_dispatch": 2', "Upgrade warptune"),
        ('"number": 2', '"number": 1', 'result 2: "number"'),
        ('{"n": 10}', '{"n": NaN}', 'result 1: "geometry"'),
        ('["small", [', '["small", [-1, ', 'result 1: "samples_us"'),
        ("\n  ]\n}", "", "JSON"),
    ],
)
def test_damaged_file_is_named_and_left_alone(tmp_path, old, new, message):
    path = saved(tmp_path / "learnt.json")
    path.write_text(damaged := path.read_text().replace(old, new))
    for action in (Race({}).run.load, saved, lambda path: merge([path], tmp_path / "db")):
        with pytest.raises(wt.WarptuneError, match=f"learnt.json.*{message}"):
            action(path)
    assert path.read_text() == damaged


def test_dispatch_imports_nothing_heavy(tmp_path):
    program = """
import sys, warptune as wt
run = wt.perf_dispatch(geometry=lambda: 0, name="run")(lambda: None)
for name in "ab":
    run.register(lambda: 0, name=name)
[run() for _ in range(20)], run.save(sys.argv[1]), run.load(sys.argv[1])
heavy = {"ray", "pyarrow", "typer", "rich", "cupy", "torch"}
assert not (heavy | {"numpy"}) & sys.modules.keys()
from warptune.kernels import bind
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.core.devices import cpu_device
bind(gemm, "blocked", gemm.solvers[1].default, {"m": 4, "n": 4, "k": 4}, cpu_device())
assert not heavy & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "learnt.json"], check=True)
