import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.perfdb_records import contestant, final, one_of_each, start, trial, write_run
from warptune.storage.db import compaction
from warptune.storage.db import writer as writer_module
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Run

PRELUDE = """
import sys
from support.perfdb_records import *
from warptune.storage.db import writer as module
from warptune.tasks.core.errors import StorageError
module.FLUSH_EVERY_S = 0.005
writer = RunWriter(PerfDb.create(sys.argv[1]))
writer.add(start())
"""


def launch(script, db):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-u", "-c", PRELUDE + script, str(db)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_rows_are_saved_without_being_asked(tmp_path):
    db = PerfDb.create(tmp_path)
    writer = RunWriter(db)
    writer.add(trial())

    wait_until(lambda: list(PerfDb.open(tmp_path).trials()))

    assert writer.close() == writer.close()
    assert len(list(tmp_path.glob("snapshots/*"))) == 1
    with pytest.raises(StorageError, match="closed"):
        writer.add(trial())


def test_a_run_is_newest_even_if_its_clock_is_behind(tmp_path, monkeypatch):
    write_run(tmp_path, start())
    monkeypatch.setattr(time, "time_ns", lambda: 1000)
    write_run(tmp_path, Run(state="started", host="behind"), Run(state="finished", host="behind"))

    runs = PerfDb.open(tmp_path).runs()
    assert [run.at_us - runs[0].at_us for run in runs] == [0, 1, 2]
    assert [run.host for run in runs] == ["", "behind", "behind"]


def test_odd_text_and_values_are_stored(tmp_path):
    write_run(
        tmp_path,
        Run(state="started", host="h\udcff", options={"spec": Path("a\udcff.py"), "seed": np.int64(3)}),
        trial(detail="bad \udc80 \ud800 \0 é", time_us=np.float32(0.5), rank=np.int64(1)),
        final(contestant(1, 1.0, solver="\udc80")),
    )

    db = PerfDb.open(tmp_path)
    assert [(t.detail, t.time_us, t.rank) for t in db.trials()] == [("bad \\udc80 \\ud800 \0 é", 0.5, 1)]
    assert db.runs()[0].options == {"spec": "a\udcff.py", "seed": 3}
    assert db.finals()[0].contestants[0].solver == "\\udc80"


def test_a_long_run_joins_its_files_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "FLUSH_EVERY_S", 0.01)
    monkeypatch.setattr(compaction, "FAN_IN", 3)
    monkeypatch.setattr(compaction, "FULL_ROWS", 20)
    writer = RunWriter(PerfDb.create(tmp_path))
    for tile in range(57):
        writer.add(trial(tile))
        writer.flush()

    wait_until(lambda: len(list(tmp_path.glob("trials/*.parquet"))) <= 7)
    writer.close()

    assert len(list(tmp_path.glob("trials/*"))) == 3
    assert [trial.seq for trial in PerfDb.open(tmp_path).trials()] == list(range(1, 58))


def test_joining_keeps_a_damaged_file_and_the_rows_around_it(tmp_path):
    writer = RunWriter(PerfDb.create(tmp_path))
    for tile in range(3):
        writer.add(trial(tile))
        writer.flush()
    damaged = next(tmp_path.glob("trials/*.2-2.*"))
    damaged.write_bytes(b"")
    writer.close()

    db = PerfDb.open(tmp_path)
    assert [trial.seq for trial in db.trials()] == [1, 3]
    assert str(damaged) in db.damage[0]


def test_tables_appear_after_those_that_they_rest_on(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "FLUSH_EVERY_S", 600)
    writer = RunWriter(PerfDb.create(tmp_path))
    for record in one_of_each():
        writer.add(record)
    appeared, rename = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: (appeared.append(new.name.split(".")[0]), rename(old, new)))

    writer.flush()

    assert appeared == ["runs", "wrong", "trials", "finals", "ranks", "sections", "runs"]
    writer.close()


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    script = """
import resource, time
writer.flush()
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, most))
added = 0
try:
    while True:
        writer.add(trial())
        added += 1
        time.sleep(0.01)
except StorageError as error:
    print(error)
try:
    writer.close()
except StorageError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
writer.close()
print(added)
"""
    from_add, from_close, added = launch(script, tmp_path).communicate(timeout=120)[0].splitlines()

    assert from_add == from_close
    assert from_add.startswith(f"cannot write to {tmp_path / 'trials'}: file too large")
    db = PerfDb.open(tmp_path)
    assert (len(list(db.trials())), db.damage) == (int(added), [])
    assert list(tmp_path.glob("*/*.tmp")) == []


@pytest.mark.slow
def test_killed_writers_lose_no_acknowledged_row(tmp_path):
    script = """
while True:
    writer.add(trial())
    last = writer.add(final(contestant(1, 1.0)))
    writer.flush()
    print(last)
"""
    rng = random.Random(2)
    processes = [launch(script, tmp_path) for _ in range(4)]
    acknowledged = []
    try:
        for process in processes:
            acknowledged += [process.stdout.readline().strip() for _ in range(rng.randrange(17, 40))]
            time.sleep(rng.random() / 50)
            process.kill()
    finally:
        for process in processes:
            process.kill()
            acknowledged += process.communicate()[0].split()

    db = PerfDb.open(tmp_path)
    trials = [(trial.run, trial.seq) for trial in db.trials()]
    assert set(acknowledged) <= {final.id for final in db.finals()}
    assert {(final.run, final.seq - 1) for final in db.finals()} <= set(trials)
    assert len(trials) == len(set(trials))
    assert (len(db.runs()), db.damage) == (4, [])


@pytest.mark.slow
def test_readers_see_every_saved_row_once_among_busy_writers(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "FLUSH_EVERY_S", 0.005)
    monkeypatch.setattr(compaction, "FAN_IN", 2)
    PerfDb.create(tmp_path)
    saved = []

    def write():
        writer = RunWriter(PerfDb.create(tmp_path))
        for tile in range(20):
            row = writer.add(trial(tile))
            writer.flush()
            saved.append(row)
        writer.close()

    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(write) for _ in range(8)]
        done = False
        while not done:
            done, expected, db = all(writer.done() for writer in writers), set(saved), PerfDb.open(tmp_path)
            seen = [f"{trial.run}:{trial.seq}" for trial in db.trials()]
            assert expected <= set(seen)
            assert (len(seen), db.damage) == (len(set(seen)), [])
    assert [writer.result() for writer in writers] == [None] * 8
    assert len(seen) == 160
