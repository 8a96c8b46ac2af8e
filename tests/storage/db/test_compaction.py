import os
import shutil

import pytest

from support.perfdb_records import GPU, everything, geometry, one_of_each, start, trial, write_run
from warptune.storage.db import compaction, scanner
from warptune.storage.db.compaction import compact
from warptune.storage.db.files import Piece, write_pieces
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.schema import STREAMS, TRIALS, to_row, to_table
from warptune.storage.db.spans import Span
from warptune.storage.db.verify import verify
from warptune.storage.db.writer import RunWriter
from warptune.storage.queries.history import History
from warptune.tasks.core.errors import StorageError


def views(path):
    names = [str(path), *(f"{path}@{name}" for name in PerfDb.open(path).snapshots())]
    return [everything(PerfDb.open(name)) for name in names]


@pytest.fixture
def path(tmp_path):
    for _ in range(3):
        write_run(tmp_path / "db", *one_of_each())
    return tmp_path / "db"


def test_compacting_changes_no_snapshot_and_is_done_once(path):
    before = views(path)

    report = compact(PerfDb.open(path))
    files = sorted(path.glob("*/*"))
    compact(PerfDb.open(path))

    assert (report.files_before, report.files_after, report.repeated_rows) == (3 * len(STREAMS), len(STREAMS), 0)
    assert (views(path), sorted(path.glob("*/*"))) == (before, files)


@pytest.mark.parametrize("full_rows", [2, 1000])
def test_rows_that_a_kill_left_twice_are_dropped(path, tmp_path, monkeypatch, full_rows):
    before, old = views(path), shutil.copytree(path / "trials", tmp_path / "old")
    compact(PerfDb.open(path))
    shutil.copytree(old, path / "trials", dirs_exist_ok=True)
    monkeypatch.setattr(compaction, "FULL_ROWS", full_rows)

    assert compact(PerfDb.open(path)).repeated_rows == 9
    assert views(path) == before


def test_two_joins_of_the_same_rows_never_share_a_name(path):
    db = PerfDb.open(path)
    one, other = (write_pieces(path, TRIALS, db.scan(TRIALS)) for _ in range(2))

    assert one.path != other.path


def test_a_live_writer_and_a_reader_do_not_notice(path):
    writer = RunWriter(PerfDb.open(path))
    for tile in range(4):
        writer.add(trial(tile))
        writer.flush()
    reader = PerfDb.open(path)
    trials = reader.trials()
    first = next(trials)

    compact(PerfDb.open(path))
    writer.add(trial(9))
    writer.close()

    assert (len({first, *trials}), len(list(reader.trials())), reader.damage) == (13, 14, [])
    assert compact(PerfDb.open(path)).repeated_rows == 0


def test_a_damaged_file_stays_and_is_named(path):
    damaged = next(path.glob("trials/trials.*"))
    damaged.write_bytes(b"x" + damaged.read_bytes()[1:])
    db = PerfDb.open(path)

    compact(db)

    assert damaged.exists() and str(damaged) in db.damage[0]
    assert len(list(PerfDb.open(path).trials())) == 7


def test_columns_of_other_versions_survive(tmp_path):
    db = PerfDb.create(tmp_path)
    for run in "abcdef":
        table = to_table(TRIALS, [(*to_row(TRIALS, trial()), run, 1)])
        table = table.append_column("watts", [[7]]) if run in "ad" else table.drop("checked") if run in "be" else table
        write_pieces(tmp_path, TRIALS, [Piece(Span(run, 1, 1), table)])

    assert compact(db).files_after == 3
    assert [piece.span.run for piece in db.scan(TRIALS) if "watts" in piece.table.schema.names] == ["a", "d"]
    history = History(db, "scale", GPU, "warm")
    assert [history.trial(past.row) for past in history.past(geometry())] == [trial(run=run, seq=1) for run in "abcdef"]


def test_only_old_unfinished_writes_are_deleted(path):
    for name in ("old", "new"):
        (path / "trials" / f".{name}.tmp").touch()
    os.utime(path / "trials/.old.tmp", (0, 0))

    assert compact(PerfDb.open(path)).unfinished_writes == 1
    assert [file.name for file in path.glob("trials/.*")] == [".new.tmp"]


def test_months_of_runs_stay_in_few_files_that_are_each_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "FAN_IN", 4)
    for tile in range(14):
        write_run(tmp_path, start(), trial(tile))
    decoded, decode = [], scanner.GroupReader._open
    monkeypatch.setattr(scanner.GroupReader, "_open", lambda self, file: decoded.append(self) or decode(self, file))
    db = PerfDb.open(tmp_path)

    history = History(db, "scale", GPU, "warm")

    assert len(decoded) == len(list(tmp_path.glob("[rt]*/*"))) <= 6
    assert [history.trial(past.row) for past in history.past(geometry())] == list(db.trials())
    assert [len(view[1]) for view in views(tmp_path)] == [14, *range(1, 15)]


def test_verify_finds_deleted_files_and_damaged_snapshots_and_spare_copies(path):
    whole = verify(PerfDb.open(path))
    assert (whole.problems, whole.rows["trials"], whole.snapshots) == ((), 9, 3)
    db = PerfDb.open(path)
    write_pieces(path, TRIALS, db.scan(TRIALS))
    spare, deleted = min(path.glob("trials/trials.*")), min(path.glob("finals/*"))
    snapshot = max(path.glob("snapshots/*"))
    for file in (spare, snapshot):
        file.write_bytes(b"x" + file.read_bytes()[1:])
    deleted.unlink()

    first, second, third = verify(PerfDb.open(path)).problems

    assert str(snapshot) in first and str(spare) in second
    assert f"finals lacks rows of run {deleted.name.split('.')[1]}" in third


def test_a_tag_never_moves(path):
    db = PerfDb.open(path)
    first = PerfDb.open(f"{path}@{db.snapshots()[0]}")
    for _ in range(2):
        db.tag("v1.0")
    first.tag("first")
    before = everything(db)
    write_run(path, start())

    assert everything(PerfDb.open(f"{path}@v1.0")) == before
    assert everything(PerfDb.open(f"{path}@first")) == everything(first)
    with pytest.raises(StorageError, match="holds other rows"):
        db.tag("v1.0")


@pytest.mark.parametrize("name", ["", "a/b", "..", "a@b", "-x", "é", "a b", "a\n", "x" * 101])
def test_a_tag_is_a_plain_name(tmp_path, name):
    with pytest.raises(StorageError, match="cannot be a tag"):
        PerfDb.create(tmp_path).tag(name)
