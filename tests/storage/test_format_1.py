"""Every file that the first release wrote must open, whole, in every later one. Never write format-1/ again."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import warptune as wt
from support.format_1 import CPU, DISPATCHED, FIELDS, GPU, RUNS, TIMES_US, WRONG, geometry
from support.perfdb_records import holds, rows, start, write_run
from warptune.storage.db.compaction import compact
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.verify import verify
from warptune.storage.formats.registry import read_foreign
from warptune.storage.lookup import dispatch_file
from warptune.storage.lookup.published import read_published
from warptune.storage.merge import merge
from warptune.storage.publish.gate import prepare
from warptune.storage.queries.history import History
from warptune.storage.queries.selection import select
from warptune.storage.queries.timelines import timelines
from warptune.tasks.core.records import Run

FOLDER = Path(__file__).with_name("format-1")
DB = FOLDER / "perfdb"
RUN_IDS = ["20261225-145704-779317-062cf3e4", "20261225-145705-530934-a1a0cc38", "20261225-145705-619301-fbef3799"]
TIMES_OF_RUNS_US = [1798210624784167, 1798210624784561, 1798210625532715, 1798210625533009, 1798210625621734]


def expected(runs=3):
    times_us = iter(TIMES_OF_RUNS_US)
    return [
        replace(record, run=run, seq=seq, **({"at_us": next(times_us)} if isinstance(record, Run) else {}))
        for run, records in zip(RUN_IDS, RUNS[:runs], strict=False)
        for seq, record in enumerate(records, 1)
    ]


def test_every_record_of_the_db_comes_back():
    db = PerfDb.open(DB)

    assert rows(db) == expected()
    assert verify(db).problems == ()


def test_every_column_reaches_a_record():
    """Against the files themselves, since a column that is renamed would quietly read as its default."""
    records = {(record.run, record.seq): record for record in rows(PerfDb.open(DB))}
    files = [path for path in DB.glob("*/*.parquet") if path.parent.name != "snapshots"]

    for row in (row for path in files for row in pq.ParquetFile(path).read().to_pylist()):
        record = records.pop((row["run"], row["seq"]))
        if isinstance(record, Run):
            row |= {name: json.loads(row[name]) for name in ("options", "operations", "totals")}
            for operation in row["operations"]:
                del operation["fields"]  # they are compared above, as `Field`s
        assert holds(asdict(record), row)
    assert not records


def test_snapshots_and_the_tag_name_their_rows():
    assert PerfDb.open(DB).snapshots() == [RUN_IDS[0], "v1", *RUN_IDS[1:]]
    for name, runs in {"v1": 1, RUN_IDS[0]: 1, RUN_IDS[1]: 2, RUN_IDS[2]: 3}.items():
        assert rows(PerfDb.open(f"{DB}@{name}")) == expected(runs)


def test_the_readers_that_go_by_column_see_the_same():
    db = PerfDb.open(DB)
    history = History(db, "shift", GPU, "cold", "energy")

    assert [history.trial(one.row) for one in history.past(*history.geometries())] == list(db.trials("shift"))
    assert list(db.wrong_results().values()) == [{(WRONG[0], "b1", WRONG[1])}]
    assert [(one.run, one.spans) for one in timelines(db, RUN_IDS)] == [(RUN_IDS[1], {2: [(0.5, 1.5, "search")]})]


def test_the_db_can_be_added_to_merged_compacted_and_published_again(tmp_path):
    shutil.copytree(DB, tmp_path / "copy")
    write_run(tmp_path / "copy", replace(start(), operations=()))
    merge([tmp_path / "copy", DB], tmp_path / "db")
    compact(db := PerfDb.open(tmp_path / "db"))

    assert [row for row in rows(db) if row.run in RUN_IDS] == expected()
    release = prepare(db, FOLDER / "tree.json")
    assert [change.kind for change in release.diff.changes] == ["within_noise"] * 6


def test_trials_with_later_columns_merge_with_those_that_lack_them(tmp_path):
    old = next(one for one in PerfDb.open(DB).trials("shift"))
    write_run(tmp_path / "new", start(), new := replace(old, registers=40, spill_bytes=8, shared_bytes=2**33))
    merge([tmp_path / "new", DB], tmp_path / "db")
    compact(db := PerfDb.open(tmp_path / "db"))
    history = History(db, "shift", GPU, "cold", "energy")

    for trials in (db.trials("shift"), (history.trial(one.row) for one in history.past(old.geometry))):
        assert [replace(one, run=old.run, seq=old.seq) for one in trials if one.registers] == [new]
    assert [row for row in rows(db) if row.run in RUN_IDS] == expected()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("method", ["interpolation", "tree"])
def test_every_value_of_a_published_file_comes_back(lazy, method):
    published = read_published(FOLDER / f"{method}.json", lazy=lazy)
    stored = json.loads((FOLDER / f"{method}.json").read_text())

    assert published.entries == select(PerfDb.open(DB))
    assert holds([entry.to_json() for entry in published.entries], stored["entries"])
    assert [(entry.objective, entry.score) for entry in published.entries] == [
        ("time", 7.0),
        *(("time", min(times.values())) for times in TIMES_US.values()),
        ("energy", 900.0),
    ]
    assert holds([published.rule("scale", GPU, geometry(1)).to_json()], stored["rules"])
    for name, device, conditional in [("scale", GPU, ["short"]), ("scale", CPU, []), ("shift", GPU, [])]:
        assert published.operations[name].devices[device][:4] == (FIELDS, "tiled", {"tile": 1}, conditional)


@pytest.mark.filterwarnings("ignore:.*without the spec")
@pytest.mark.parametrize("method", ["interpolation", "tree"])
def test_a_published_file_gives_the_answers_that_it_gave(method):
    short, wide = ("short", {"fast": True, "mode": "é", "x": 0.25}), ("tiled", {"tile": 8})
    blind, checked = (wt.load(FOLDER / f"{method}.json", device=GPU, legal=one) for one in (None, lambda *_: True))

    assert [checked.select("scale", n=n)[:3] for n in (64, 100, 10_000)] == [
        (*short, "exact"),
        (*short, "predicted"),
        (*wide, "predicted"),
    ]
    assert [blind.select("scale", n=n)[:2] for n in (32, 100)] == [short, wide]
    assert blind.select("scale", n=64, dtype="float16")[:3] == ("tiled", {"tile": 1}, "default")


def test_every_value_of_a_dispatch_file_comes_back(tmp_path):
    file = Path(shutil.copy(FOLDER / "dispatch.json", tmp_path))
    imported = read_foreign(file)
    run, (_, *records) = imported.run_id, imported.records

    assert run == "dispatch-5f95ddd9f5deefec56243a79"  # or merging it again would repeat its rows
    for final, result in zip(records, DISPATCHED, strict=False):
        assert (final.operation, final.device, json.loads(final.geometry)) == ("blur", result.device, result.geometry)
        assert [(one.solver, one.samples_us) for one in final.contestants] == list(result.samples_us.items())
        assert final.contestants[final.default].solver == result.default
        assert final.supersedes == (f"dispatch-05f424ecf77e26cbcc8d9666:{final.seq}",)
    assert list(dispatch_file.read_winners(file, "blur").values()) == [{CPU: "loop"}, {GPU: "fft"}]
    dispatch_file.save(file, DISPATCHED)
    assert file.read_bytes() == (FOLDER / "dispatch.json").read_bytes()
