import shutil
import sys
from dataclasses import asdict, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import warptune as wt
from support.perfdb_records import CPU, GPU, contestant, final, one_of_each, operation, start, trial, write_run, wrong
from support.projects import ROOT
from warptune.database import tables
from warptune.storage.db import scanner
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.schema import TRIALS
from warptune.storage.queries.selection import select
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Trial
from warptune.tasks.core.values import as_key

SHIFT = {"operation": "shift", "device": CPU, "geometry": as_key({"tile": 5})}
BLOCKS = {"solver": "blocks", "config": as_key({"shape": (2, 4)})}


@pytest.fixture
def db(tmp_path):
    """`scale` before and after an edit, with a tag between, and `shift`, whose field is a parameter of `scale`."""
    path = tmp_path / "db"
    write_run(path, start(), trial(1), final(contestant(1, 9.0)))
    PerfDb.open(path).tag("v1")
    new, scale = {"build": "b2"}, operation("b2")
    shift = operation(name="shift", device=CPU, fields={"tile": Field(int)}, solvers=("blocks",))
    shift = replace(shift, builds={"blocks": "b1"})
    rivals = contestant(1, 4.0, **new), contestant(2, 2.0, **new)
    records = [trial(1, **new), wrong(3, **new), trial(2, n=8, **new), final(*rivals, winner=1, default=0, flops=4e3)]
    write_run(
        path, start(scale, shift), *records, trial(**SHIFT, **BLOCKS), final(contestant(0, 1.0, **BLOCKS), **SHIFT)
    )
    return wt.open(path)


def rows(table, *names):
    return [tuple(row.values()) for row in table.select(names).to_pylist()]


def test_entries_of_several_operations_share_one_table(db):
    found = rows(db.entries(), "operation", "n", "tile", "config.tile", "shape", "speedup", "gflops")

    assert found == [("scale", 64, None, 2, None, 2.0, 2.0), ("shift", None, 5, None, [2, 4], None, None)]
    assert rows(db.entries(operation="scale"), "n", "tile") == [(64, 2)]


def test_trials_come_in_order_with_the_wrong_and_the_stale(db):
    found = rows(db.trials(operation="scale"), "n", "tile", "status", "stale")

    assert found == [(64, 1, "ok", True), (64, 1, "ok", False), (64, 3, "wrong_result", False), (8, 2, "ok", False)]


@pytest.mark.parametrize("status", [None, "wrong_result"])
def test_wrong_trials_keep_their_places_among_many_parts(tmp_path, monkeypatch, status):
    monkeypatch.setattr(scanner, "_BATCH_ROWS", 1)
    for kinds in ([wrong], [wrong, trial, wrong, trial, wrong], [trial], [trial, wrong], [wrong, wrong]):
        write_run(tmp_path, start(), *(kind(tile) for tile, kind in enumerate(kinds)))
    expected = [(one.run, one.seq) for one in PerfDb.open(tmp_path).trials() if status in (None, one.status)]

    assert rows(wt.open(tmp_path).trials(status=status), "run", "seq") == expected


def test_finals_have_a_row_for_each_contestant(db):
    found = rows(db.finals(device="h100"), "tile", "time_us", "winner", "default", "selected", "stale")

    assert found == [
        (1, 9.0, True, False, False, True),
        (1, 4.0, False, True, False, False),
        (2, 2.0, True, False, True, False),
    ]


@pytest.mark.parametrize(
    ("filters", "amount"),
    [
        ({"device": "xeon"}, 1),
        ({"where": {"n": 8}}, 1),
        ({"where": {"n": [8, 64], "dtype": "float32"}}, 4),
        ({"where": "n=64"}, 3),
        ({"where": {"dtype": np.float32}}, 4),
        ({"where": "dtype=torch.float32"}, 4),
        ({"where": {"n": []}}, 0),
        ({"solver": "blocks"}, 1),
        ({"status": ["wrong_result", "crashed"]}, 1),
        ({"status": "ok", "stale": False, "operation": "scale"}, 2),
        ({"stale": True}, 1),
    ],
)
def test_filters(db, filters, amount):
    assert len(db.trials(**filters)) == amount


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"operation": "scal"}, "Did you mean 'scale'"),
        ({"device": "MI300"}, "no device"),
        ({"device": 0}, "must be a name"),
        ({"where": {"m": 1}}, "no field 'm'"),
        ({"where": {"n": "big"}}, "must be a whole number"),
        ({"solver": "tile"}, "Did you mean 'tiled'"),
        ({"stale": "no"}, "must be True, False or None"),
        ({"solver": [3]}, "no solver 3"),
        ({"status": "okay"}, "Did you mean 'ok'"),
    ],
)
def test_a_typo_is_an_error_and_no_empty_table(db, filters, message):
    with pytest.raises(wt.WarptuneError, match=message):
        db.trials(**filters)


@pytest.mark.parametrize("name", ["entries", "trials", "finals"])
def test_a_table_with_no_rows_keeps_its_columns(db, tmp_path, name):
    full, none = (getattr(db, name)(operation="scale", where={"n": n}) for n in (64, 7))
    empty = getattr(wt.open(PerfDb.create(tmp_path / "empty").path), name)()

    assert (len(none), none.schema) == (0, full.drop_columns("tile").schema)
    assert (len(empty), empty.schema) == (0, none.drop_columns(["n", "dtype"]).schema)


def test_it_sees_later_runs_from_any_folder_unless_it_is_a_snapshot(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, tagged = wt.open("db"), wt.open("db@v1")
    monkeypatch.chdir("/")

    write_run(tmp_path / "db", start(operation("b2")), trial(9, build="b2"))

    assert (len(whole.trials()), rows(tagged.entries(), "time_us")) == (6, [(9.0,)])
    assert "v1" in whole.snapshots()


def test_every_column_of_a_trial_arrives(tmp_path):
    write_run(tmp_path, *one_of_each())

    found = wt.open(tmp_path).trials().select(TRIALS.schema.names).to_pylist()

    assert found == [asdict(one) | {"samples_us": list(one.samples_us)} for one in PerfDb.open(tmp_path).trials()]


def test_format_1_reads_with_defaults_for_the_columns_that_it_lacks(tmp_path):
    path = shutil.copytree(ROOT / "tests/storage/format-1/perfdb", tmp_path / "db")
    db, opened = wt.open(path), PerfDb.open(path)
    old = pq.read_table(next(path.glob("trials/trials.*"))).drop_columns("objective")

    assert rows(db.trials(), "run", "seq", "time_us") == [(one.run, one.seq, one.time_us) for one in opened.trials()]
    assert db.entries()["time_us"].to_pylist() == [entry.time_us for entry in select(opened)]
    assert sum(db.finals()["selected"].to_pylist()) == len(select(opened))
    assert set(tables._complete(old, TRIALS.schema, Trial)["objective"].to_pylist()) == {"time"}


def test_another_tools_results_have_columns_too(tmp_path):
    file = tmp_path / "gfx90a68.HIP.fdb.txt"
    file.write_text("6-4-4-1x1-8-4-4-2-0x0-1x1-1x1-0-NCHW-FP32-F=Naive:1.5,0,miopenConvolutionFwdAlgoDirect\n")
    wt.merge(file, tmp_path / "db")
    db = wt.open(tmp_path / "db")

    assert rows(db.trials(), "solver", "time_us", "checked", "stale") == [("Naive", 1500.0, False, False)]
    assert set(select(PerfDb.open(db))[0].geometry) < set(db.entries().column_names)


def test_damage_is_a_warning_at_the_users_line(db, tmp_path):
    next((tmp_path / "db").glob("trials/wrong.*")).write_bytes(b"junk")

    with pytest.warns(wt.StorageWarning, match="wrong") as caught:
        assert len(db.trials()) == 4

    assert caught[0].filename == __file__


@pytest.mark.parametrize(("name", "message"), [("nowhere", "no perf-db at"), (None, "must be a path"), (3, "a path")])
def test_what_is_no_perf_db_is_refused(name, message):
    with pytest.raises(wt.WarptuneError, match=message):
        wt.open(name)


def test_a_frame_keeps_integers_with_gaps_and_can_group_by_tuples(db):
    frame = db.frame("trials", status="ok")

    assert (str(frame["n"].dtype), str(frame["seq"].dtype)) == ("Int64", "int64")
    assert frame.groupby("shape").size().to_dict() == {(2, 4): 1}
    assert list(frame.columns) == db.trials().column_names


def test_only_a_frame_needs_pandas(db, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)

    assert isinstance(db.entries(), pa.Table)
    with pytest.raises(wt.WarptuneError, match=r"needs pandas.*warptune\[pandas\]"):
        db.frame()


def test_it_prints_short(db, tmp_path):
    assert [line.split()[0] for line in repr(db).splitlines()] == ["perf-db", "operation", "scale", "shift"]
    assert GPU in db._repr_html_()

    shutil.rmtree(tmp_path / "db")
    assert "there is no perf-db" in repr(db)
