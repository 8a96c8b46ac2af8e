import pytest

from support.perfdb_records import CPU, GPU, geometry, start, trial, write_run, wrong
from warptune.storage.db import files
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.storage.queries.history import History
from warptune.tasks.core.errors import StorageError


def test_past_is_one_slice_oldest_first(tmp_path):
    later = RunWriter(PerfDb.create(tmp_path))  # the smaller run id, but the later start
    others = trial(7, cache="cold"), trial(8, device=CPU), trial(9, operation="other"), trial(6, n=8)
    write_run(tmp_path, start(), trial(1), wrong(2), *others, trial(3, status="timeout", time_us=None, timeout_s=5.0))
    later.add(start())
    later.add(trial(0, executable="e"))
    later.close()

    history = History(PerfDb.open(tmp_path), "scale", GPU, "warm")

    assert [past[2:7] for past in history.past(geometry())] == [
        ('{"tile":1}', "ok", 2.5, "", None),
        ('{"tile":2}', "wrong_result", None, "", None),
        ('{"tile":3}', "timeout", None, "", 5.0),
        ('{"tile":0}', "ok", 1.5, "e", None),
    ]
    assert history.geometries() == [geometry(64), geometry(8)]
    assert history.past(geometry(1)) == []


def test_whole_records_survive_the_joining_of_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_GROUP_ROWS", 7)
    db = PerfDb.create(tmp_path)
    writer = RunWriter(db)
    for tile in range(40):
        make = trial if tile % 7 else wrong
        writer.add(make(tile, n=1 + tile % 3, rank=tile, cache="warm" if tile % 5 else "cold"))
        if tile % 4 == 3:
            writer.flush()
    before = History(db, "scale", GPU, "warm")
    expected = sorted((trial for trial in db.trials() if trial.cache == "warm"), key=lambda trial: trial.geometry)

    writer.add(trial(99, n=9, cache="cold"))
    writer.close()

    assert len(expected) == 32
    for history in (before, History(db, "scale", GPU, "warm")):
        assert [history.trial(past.row) for key in history.geometries() for past in history.past(key)] == expected


def test_a_file_deleted_meanwhile_is_a_clear_error(tmp_path):
    write_run(tmp_path, start(), trial())
    history = History(PerfDb.open(tmp_path), "scale", GPU, "warm")
    next(tmp_path.glob("trials/*")).unlink()

    with pytest.raises(StorageError, match="went missing"):
        history.trial(history.past(geometry())[0].row)
