"""`wt.merge`, `wt.diff`, `wt.publish`, and `wt.load` of a perf-db."""

import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import warptune as wt
from support.perfdb_records import CPU, GPU, contestant, final, operation, start, trial, write_run, wrong
from warptune.cli.commands import database as commands
from warptune.storage.db.perfdb import PerfDb

SIZES = (16, 64, 256, 1024)


@pytest.fixture(autouse=True)
def dbs(tmp_path, monkeypatch):
    """`old` has four sizes, and `new` only one, which is twice as slow."""
    monkeypatch.chdir(tmp_path)
    results = [(trial(tile, n), final(contestant(tile, 10.0), n=n)) for tile, n in enumerate(SIZES, 1)]
    write_run("old", start(), *(record for pair in results for record in pair))
    write_run("new", start(), trial(9), final(contestant(9, 20.0)))


def damage(db):
    next(Path(db).glob("finals/*")).with_name("finals.junk.parquet").write_bytes(b"junk")


@pytest.mark.parametrize("name", ["merge", "diff", "publish"])
def test_every_flag_has_a_keyword(name):
    flags = inspect.signature(getattr(commands, name)).parameters.keys() - {"as_json", "path", "target", "format"}

    assert flags <= inspect.signature(getattr(wt, name)).parameters.keys()


def test_merge_takes_one_source_or_any_iterable_of_them():
    first = wt.merge(Path("old"), Path("all"))
    second = wt.merge((one for one in [wt.open("old"), "new"]), "all")

    assert [(one.new_finals, one.duplicate_finals, len(one.conflicts)) for one in (first, second)] == [
        (4, 0, 0),
        (1, 4, 1),
    ]
    assert len(wt.open(f"all@{first.snapshot}").entries()) == 4
    assert repr(second).splitlines()[-1].strip() == "In conflict: 1."


def test_diff_passes_or_says_why_not():
    wt.publish("old", "old.json")

    loose, tight = (wt.diff(Path("old.json"), wt.open("new"), fail_slower=limit) for limit in (100, 5))

    assert (loose.passes, loose.mean_ratio, loose.counts["removed"]) == (True, pytest.approx(2), 3)
    assert (tight.passes, tight.failure) == (False, "1 geometry slower by more than 5%")
    assert [change.new.config for change in tight.failed] == [{"tile": 9}]
    assert repr(tight).splitlines()[2].split()[:3] == ["scale", "n=64", "slower"]


def test_diff_compares_other_devices_only_if_asked():
    write_run("cpu", start(operation(device=CPU)), final(contestant(2, 5.0), device=CPU))

    apart = wt.diff("old", "cpu", fail_slower=5)

    assert ("nothing could be compared" in apart.failure, "across_devices=True" in apart.notes[0]) == (True, True)
    assert wt.diff("old", "cpu", fail_slower=5, across_devices=True).mean_ratio == pytest.approx(0.5)


def test_the_gate_raises_and_leaves_the_file():
    assert repr(wt.publish("old", Path("tuned.json"))) == "Published 4 configs to tuned.json."
    before = Path("tuned.json").read_bytes()

    dry = wt.publish("new", "tuned.json", dry_run=True)
    with pytest.raises(wt.GateError, match="covers 3 geometries") as caught:
        wt.publish("new", "tuned.json")

    assert Path("tuned.json").read_bytes() == before
    assert (dry.passes, dry.written, len(dry.objections)) == (False, False, 4)
    assert pickle.loads(pickle.dumps(caught.value)).result == dry
    assert caught.value.__notes__ == ["In Python, --force is force=True"]
    assert wt.publish("new", "tuned.json", force=True).written
    assert len(json.loads(Path("tuned.json").read_text())["entries"]) == 1


@pytest.mark.parametrize(("build", "advice", "other"), [("b1", "Merge in", "revert"), ("b2", "revert", "Merge in")])
def test_the_gates_advice_fits_the_cause(build, advice, other):
    wt.publish("new", "tuned.json")
    write_run("slower", start(operation(build)), final(contestant(2, 40.0, build=build)))

    with pytest.raises(wt.GateError, match=advice) as caught:
        wt.publish("slower", "tuned.json")

    assert other not in str(caught.value)


def test_where_may_be_a_dict():
    wt.publish("old", "cache.json", format="kernel-tuner", where={"n": 256})

    assert [one["tile"] for one in json.loads(Path("cache.json").read_text())["cache"].values()] == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wt.merge([], "all"), "nothing to merge"),
        (lambda: wt.merge(3, "all"), "a source must be a path"),
        (lambda: wt.diff("old", "nowhere"), "no perf-db or published file"),
        (lambda: wt.diff("old", "new", fail_slower="5%"), "not a percentage"),
        (lambda: wt.publish("old", None), "output must be a path"),
        (lambda: wt.publish("old", "out", format="c"), "unknown value 'c'"),
        (lambda: wt.publish("old", "out", max_configs=1.5), "a whole number of at least 1"),
        (lambda: wt.publish("old", "out", rule=3), "must be a name"),
        (lambda: wt.publish("old", "out", where={"n": 64}), "not for json"),
        (lambda: wt.publish("old", "out", format="kernel-tuner", where={"n": [16, 64]}), "holds one"),
        (lambda: wt.load(None), "takes the path"),
        (lambda: wt.load("old@v9"), "no snapshot 'v9'"),
        (lambda: wt.load("."), "is not a perf-db"),
        (lambda: wt.load(PerfDb.create("empty").path), "holds no runs"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(wt.WarptuneError, match=message):
        call()

    assert not Path("out").exists()


def test_users_text_stays_text():
    name = "<script>\x1b[2J"
    write_run("odd", start(operation(name=name)), final(contestant(1, 1.0), operation=name))
    wt.publish("old", "tuned.json")

    for result in (wt.open("odd"), wt.diff("new", "odd"), wt.publish("odd", "tuned.json", dry_run=True)):
        assert "&lt;script&gt;" in result._repr_html_()
        assert "<script>\\x1b" in repr(result)


@pytest.mark.parametrize("db", ["old", Path("old"), "old@v1"], ids=repr)
def test_a_perf_db_answers_as_its_published_file_does(db):
    PerfDb.open("old").tag("v1")
    wt.publish(db, "tuned.json")

    direct, file = ([wt.load(one, device=GPU).select("scale", n=n) for n in (64, 300)] for one in (db, "tuned.json"))

    assert [answer.to_json() for answer in direct] == [answer.to_json() for answer in file]
    assert [(answer.match, answer.config) for answer in direct] == [("exact", {"tile": 2}), ("predicted", {"tile": 3})]


def test_loading_holds_back_what_publishing_does():
    write_run("old", start(), final(contestant(7, 1.0), n=4, flops=1e18))

    with pytest.warns(wt.StorageWarning) as caught:
        table = wt.load("old", device=GPU)

    assert "held back" in str(caught[0].message)
    assert table.select("scale", n=4).config != {"tile": 7}


def test_a_winner_that_has_since_been_wrong_is_not_loaded_even_from_a_tag():
    PerfDb.open("old").tag("v1")
    write_run("old", start(), wrong(2, n=64))

    assert wt.load("old", device=GPU).select("scale", n=64).config != {"tile": 2}
    with pytest.raises(wt.WarptuneError, match=r"^no table was loaded: 1 of .* in v1 .* `warptune publish --force`"):
        wt.load("old@v1")


@pytest.mark.parametrize("use", [wt.load, lambda db: wt.publish(db, "tuned.json")], ids=["load", "publish"])
def test_a_damaged_perf_db_is_refused(use):
    damage("old")

    with pytest.warns(wt.StorageWarning, match="junk"), pytest.raises(wt.WarptuneError, match="old is damaged"):
        use("old")


def test_published_files_are_loaded_and_compared_without_arrow():
    wt.publish("old", "a@b.json")
    code = (
        "import sys, warptune as wt; wt.load('a@b.json'); wt.diff(*['a@b.json'] * 2); print('pyarrow' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
