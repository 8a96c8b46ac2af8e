import os
import random
import shutil
from dataclasses import fields, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.perfdb_records import CPU, GPU, everything, one_of_each, start, trial, write_run, wrong
from warptune.storage.db import files
from warptune.storage.db.files import Piece, write_pieces
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import held_by
from warptune.storage.db.schema import FINALS, STREAMS, TRIALS, to_row, to_table
from warptune.storage.db.spans import Span
from warptune.storage.db.writer import RunWriter
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Contestant, Run


def unnumbered(db):
    records = sorted((record for table in everything(db) for record in table), key=lambda record: record.seq)
    return [replace(r, run="", seq=0, **({"at_us": 0} if isinstance(r, Run) else {})) for r in records]


def test_every_field_of_every_record_has_a_column():
    for stream in STREAMS:
        assert stream.schema.names == [field.name for field in fields(stream.record)]
    contestant = FINALS.schema.field("contestants").type.value_type
    assert [field.name for field in contestant] == [field.name for field in fields(Contestant)]


def test_records_come_back_equal_and_numbered_across_tables(tmp_path):
    ids = write_run(tmp_path, *one_of_each())

    db = PerfDb.open(tmp_path)
    assert unnumbered(db) == one_of_each()
    assert [trial.seq for trial in db.trials()] == [2, 3, 4]
    assert db.finals()[0].id == ids[4]
    assert db.damage == []


def test_missing_columns_take_defaults_and_unknown_ones_are_ignored(tmp_path):
    db = PerfDb.create(tmp_path)
    table = to_table(TRIALS, [(*to_row(TRIALS, trial(throttle="power")), "r", 1)])
    write_pieces(tmp_path, TRIALS, [Piece(Span("r", 1, 1), table.drop(["throttle"]).append_column("watts", [[7]]))])

    assert list(db.trials()) == [trial(run="r", seq=1)]


def test_trials_filter_by_operation_and_device(tmp_path):
    write_run(tmp_path, start(), trial(1), wrong(2, device=CPU), trial(3, device=CPU), trial(4, operation="other"))
    db = PerfDb.open(tmp_path)

    assert [trial.seq for trial in db.trials("scale")] == [2, 3, 4]
    assert [trial.seq for trial in db.trials(device=GPU)] == [2, 5]
    assert [trial.seq for trial in db.trials("scale", CPU)] == [3, 4]
    assert list(db.trials("other", CPU)) == []


def test_a_snapshot_ignores_what_a_running_writer_adds_and_joins_later(tmp_path):
    running = RunWriter(PerfDb.create(tmp_path))
    running.add(start())
    running.add(trial(1))
    running.flush()
    name = RunWriter(PerfDb.open(tmp_path)).close()
    before = everything(PerfDb.open(f"{tmp_path}@{name}"))

    running.add(trial(2))
    running.close()

    assert everything(PerfDb.open(f"{tmp_path}@{name}")) == before
    assert len(before[1]) == 1
    assert PerfDb.open(tmp_path).snapshots() == [name, running.run_id]


def test_a_snapshot_names_a_run_whose_file_was_deleted(tmp_path):
    run = write_run(tmp_path, start(), trial())[0].partition(":")[0]
    next(tmp_path.glob("trials/*.parquet")).unlink()

    db = PerfDb.open(f"{tmp_path}@{run}")

    assert list(db.trials()) == []
    assert f"lacks rows of run {run}" in db.damage[0]


def test_files_of_many_runs_leave_the_answers_as_they_were(tmp_path):
    for _ in range(3):
        write_run(tmp_path, *one_of_each())
    db = PerfDb.open(tmp_path)
    views = [str(tmp_path), *(f"{tmp_path}@{name}" for name in db.snapshots())]
    before = [everything(PerfDb.open(view)) for view in views]

    for stream in STREAMS:
        old = db.scanner.files(stream)
        write_pieces(tmp_path, stream, db.scanner.scan(stream, old, held_by(old)))
        assert [everything(PerfDb.open(view)) for view in views] == before
        for file in old:
            file.path.unlink()

    assert [everything(PerfDb.open(view)) for view in views] == before


def test_a_reader_survives_files_being_joined_under_it(tmp_path):
    writer = RunWriter(PerfDb.create(tmp_path))
    for tile in range(10):
        writer.add(trial(tile))
        writer.flush()
    db = PerfDb.open(tmp_path)
    trials = db.trials()
    first = next(trials)

    writer.close()

    assert len(list(tmp_path.glob("trials/*"))) == 1
    assert [trial.seq for trial in (first, *trials)] == list(range(1, 11))
    assert db.damage == []


def test_an_open_db_sees_later_runs_once(tmp_path):
    db = PerfDb.create(tmp_path)
    for count in (1, 2):
        write_run(tmp_path, *one_of_each())
        assert (len(db.runs()), len(db.finals())) == (2 * count, count)


@pytest.mark.slow
def test_flipped_bits_and_truncations_are_named_and_spare_the_rest(tmp_path):
    write_run(tmp_path, *one_of_each())
    write_run(tmp_path, *one_of_each())
    whole = [record for table in everything(PerfDb.open(tmp_path)) for record in table]
    paths = sorted(path for path in tmp_path.glob("*/*.parquet") if path.parent.name != "snapshots")
    rng = random.Random(1)
    for attempt in range(120):
        path = rng.choice(paths)
        data = path.read_bytes()
        held = set(pq.ParquetFile(path).read()["seq"].to_pylist())
        at = rng.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        path.write_bytes(flipped if attempt % 4 else data[:at])

        db = PerfDb.open(tmp_path)
        read = [record for table in everything(db) for record in table]

        assert read == [record for record in whole if not (record.run in path.name and record.seq in held)]
        assert len(db.damage) == 1 and str(path) in db.damage[0]
        path.write_bytes(data)


def test_a_damaged_snapshot_is_refused(tmp_path):
    name = RunWriter(PerfDb.create(tmp_path)).close()
    next(tmp_path.glob("snapshots/*")).write_bytes(b"")

    with pytest.raises(StorageError, match="is damaged"):
        PerfDb.open(f"{tmp_path}@{name}")


def test_foreign_files_are_named_and_hidden_ones_ignored(tmp_path):
    write_run(tmp_path, start(), trial())
    pq.write_table(pa.table({"a": [1]}), tmp_path / "trials" / "mine.parquet")
    (tmp_path / "trials" / f"trials.link.{'0' * 16}.parquet").symlink_to("nowhere")
    (tmp_path / "trials" / "._resource-fork.parquet").write_text("x")
    shutil.rmtree(tmp_path / "finals")
    db = PerfDb.open(tmp_path)

    assert (len(list(db.trials())), db.finals()) == (1, [])
    assert [Path(problem.split()[0]).name[:11] for problem in db.damage] == ["mine.parque", "trials.link"]


@pytest.mark.parametrize("name", ["me@home", "sp ace %20 #é", os.fsdecode(b"latin\xe9"), "s3:"])
def test_any_folder_name_works(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    run = write_run(name, start(), trial())[0].partition(":")[0]

    assert len(list(PerfDb.open(name).trials())) == len(list(PerfDb.open(f"{name}@{run}").trials())) == 1


@pytest.mark.parametrize(
    ("how", "path", "message"),
    [
        (PerfDb.open, "missing", "there is no perf-db at missing"),
        (PerfDb.open, "empty", "empty is not a perf-db"),
        (PerfDb.open, "file", "file is a file"),
        (PerfDb.open, "db@nope", "no snapshot 'nope'"),
        (PerfDb.open, "newer", "format 2.*Upgrade"),
        (PerfDb.create, "", "cannot be the path"),
        (PerfDb.create, "file", "file is a file"),
        (PerfDb.create, "file/db", "cannot write a perf-db at file/db.*Choose a folder"),
        (PerfDb.create, "db@nope", "names a snapshot"),
        (PerfDb.create, "newer", "format 2.*Upgrade"),
    ],
)
def test_bad_paths_get_a_clear_error(tmp_path, monkeypatch, how, path, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("file").touch()
    PerfDb.create("db")
    (PerfDb.create("newer").path / "warptune-format-2").touch()

    with pytest.raises(StorageError, match=message):
        how(path)


def test_a_file_in_a_newer_format_is_refused(tmp_path, monkeypatch):
    db = PerfDb.create(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", 2)
        write_run(tmp_path, trial())

    with pytest.raises(StorageError, match=r"format 2.*Upgrade"):
        list(db.trials())


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_db_can_be_read_but_not_created(tmp_path):
    write_run(tmp_path, start(), trial())
    (tmp_path / "trials").chmod(0o555)

    assert len(list(PerfDb.open(tmp_path).trials())) == 1
    with pytest.raises(StorageError, match="permission denied"):
        PerfDb.create(tmp_path)
