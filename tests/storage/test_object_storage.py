"""Perf-dbs at addresses. Those tests that need a server run under tests/support/with-s3, as .ci/s3 does."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import warptune as wt
from support.perfdb_records import GPU, contestant, end, everything, final, one_of_each, start, trial, write_run
from support.projects import ROOT, Project, finish, wait_until
from warptune.cli.handlers import programs
from warptune.misses import MissLog
from warptune.storage.db import writer
from warptune.storage.db.locations import ObjectPath, locate, names_in
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.verify import verify
from warptune.storage.lookup import dispatch_file
from warptune.storage.lookup.published import read_published
from warptune.storage.merge import merge
from warptune.storage.queries.selection import select
from warptune.tasks.core.errors import StorageError


@pytest.fixture
def prefix(request):
    if "WARPTUNE_TEST_BUCKET" not in os.environ:
        pytest.skip("needs an S3 server")
    return f"{os.environ['WARPTUNE_TEST_BUCKET']}/{request.node.name}"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gs://bucket/db", "gs:// addresses are not supported"),
        ("file:///tmp/db", "file:// addresses are not supported"),
        ("s3://", "s3://BUCKET/PREFIX"),
        ("s3://key:hunter2@bucket/db", "no credentials"),
        ("s3://bucket/db?secret=hunter2", "no credentials"),
        ("s3://bucket/a/../db", "s3://BUCKET/PREFIX"),
        (Path("s3://bucket/db"), "not as a Path"),
    ],
)
@pytest.mark.parametrize("use", [PerfDb.create, wt.open])
def test_an_address_that_cannot_be_served_never_becomes_a_folder(use, name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(StorageError, match=message) as refusal:
        use(name)

    assert "hunter2" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["s3://bucket/name", "gs://bucket/name", Path("s3://bucket/name")], ids=repr)
@pytest.mark.parametrize(
    "use",
    [
        read_published,
        lambda name: MissLog(name, ["scale"], print),
        lambda name: dispatch_file.save(name, []),
        lambda name: dispatch_file.read_winners(name, "scale"),
        lambda name: programs.record(["true"], name, False, "auto"),
    ],
    ids=["run", "misses", "save", "hints", "record"],
)
def test_what_needs_a_local_path_refuses_an_address(use, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(programs, "become", None)  # it would replace this process

    with pytest.raises(StorageError, match="Download it first"):
        use(name)

    assert not list(tmp_path.iterdir())


@pytest.fixture
def uploads(monkeypatch):
    """Uploads fail while its `are_failing` is set."""
    uploads, upload = SimpleNamespace(are_failing=False), ObjectPath.upload

    def maybe(path, source):
        if uploads.are_failing:
            raise OSError("no route to host")
        upload(path, source)

    monkeypatch.setattr(ObjectPath, "upload", maybe)
    return uploads


def test_a_run_outlasts_an_outage_that_goes_on_past_its_last_trial(prefix, tmp_path, uploads):
    class Observer:
        savings = 0

        def note(self, text):
            pass

        def progress(self, progress):
            self.savings += progress.phase == "saving"
            uploads.are_failing = progress.phase != "starting" and self.savings < 3

    project = Project(tmp_path).with_naps(2, 3)

    result = wt.tune(project.folder / "spec.py", db=prefix, observer=Observer())

    assert (result.state, result.measured, len(list(PerfDb.open(prefix).trials()))) == ("finished", 6, 6)
    assert ["no route to host" in note for note in result.notes if "wait in memory" in note] == [True]


def test_an_outage_that_lasts_too_long_is_an_error(prefix, uploads, monkeypatch):
    run = writer.RunWriter(PerfDb.create(prefix))
    uploads.are_failing = True
    run.add(trial(1))
    run.try_flush()
    run.add(trial(2))
    monkeypatch.setattr(writer, "LONGEST_OUTAGE_S", 0)
    run.try_flush()

    with pytest.raises(StorageError, match="no route to host"):
        run.add(trial(3))
    uploads.are_failing = False
    run.close()
    assert len(list(PerfDb.open(prefix).trials())) == 2


def test_rows_and_tags_survive_a_merge_up_and_down(prefix, tmp_path):
    write_run(tmp_path / "here", *one_of_each())
    PerfDb.open(tmp_path / "here").tag("v1")
    first = everything(PerfDb.open(tmp_path / "here"))
    merge([tmp_path / "here"], f"{prefix}/a b/")
    write_run(f"{prefix}/a b", start(), trial(), final(contestant(1, 1.0), n=8), end())

    assert merge([f"{prefix}/a b", tmp_path / "here"], f"{prefix}/copy").new_runs == 2
    assert merge([f"{prefix}/copy"], f"{prefix}/copy").new_runs == 0
    assert merge([f"{prefix}/copy"], tmp_path / "here").new_runs == 1

    assert everything(PerfDb.open(f"{prefix}/copy")) == everything(PerfDb.open(tmp_path / "here"))
    assert everything(PerfDb.open(f"{prefix}/copy@v1")) == first
    assert not verify(PerfDb.open(f"{prefix}/copy")).problems


def test_a_damaged_object_is_named_and_a_merge_repairs_it(prefix, tmp_path):
    write_run(tmp_path, start(), final(contestant(1, 1.0)), end())
    merge([tmp_path], prefix)
    (name,) = names_in(locate(prefix) / "finals")
    damaged = locate(prefix) / "finals" / name
    damaged.write_bytes(b"x" + damaged.read_bytes()[1:])

    assert str(damaged) in verify(PerfDb.open(prefix)).problems[0]
    merge([tmp_path], prefix)
    assert not verify(PerfDb.open(prefix)).problems
    assert select(PerfDb.open(prefix)) == select(PerfDb.open(tmp_path))


def test_a_missing_bucket_or_a_wrong_key_is_an_error_with_a_remedy(prefix, tmp_path):
    project = Project(tmp_path)
    write_run(tmp_path / "here", start(), end())

    assert "there is no perf-db at s3://no-such-bucket/db" in project.run("show", "s3://no-such-bucket/db", status=2)[1]
    project.environment["AWS_SECRET_ACCESS_KEY"] = "wrong"
    assert "AWS_SECRET_ACCESS_KEY" in finish(project.start("merge", "here", "-o", prefix), 2)[1]
    assert os.listdir(tmp_path) == ["here"]


def test_a_table_loads_from_the_address_of_a_perf_db_a_tag_or_a_published_file(prefix):
    db, file = f"{prefix}/db", f"{prefix}/tuned.json"
    write_run(db, start(), final(contestant(3, 1.0)), end())
    PerfDb.open(db).tag("v1")
    wt.publish(db, file)

    for name in (db, f"{db}@v1", wt.open(db), file):
        assert wt.load(name, device=GPU).select("scale", n=64).config == {"tile": 3}
    with pytest.raises(StorageError, match="there is no perf-db at"):
        wt.load(f"{prefix}/nothing")


def test_every_command_takes_an_address(prefix, tmp_path):
    project, db, file = Project(tmp_path).with_naps(3, 3), f"{prefix}/db", f"{prefix}/tuned.json"

    tuned = project.tune("--db", db, "--label", "c0ffee")
    assert (tuned["measured"], project.tune("--db", db)["measured"]) == (9, 0)
    project.run("db", "tag", db, "v1")
    assert project.json("publish", f"{db}@v1", "-o", file)["written"]
    project.run("publish", db, "-o", "tuned.json")
    assert locate(file).read_bytes() == (tmp_path / "tuned.json").read_bytes()
    assert len(project.json("show", db)) == 3
    assert [run["label"] for run in project.json("show", db, "--runs")] == ["c0ffee", None]
    project.run("diff", file, f"{db}@v1", "--fail-slower", "1")
    project.run("publish", db, "-o", f"{prefix}/tuned.py", "--format", "python")
    project.run("replay", db)
    project.run("report", db, "-o", f"{prefix}/report.html")
    assert b"<html" in locate(f"{prefix}/report.html").read_bytes()
    assert "opens and can be written" in project.run("doctor", "--db", db)[0]
    merge([db], f"{prefix}/benched")
    benched = project.json("bench", "spec.py", "--db", f"{prefix}/benched", "--against", "v1", "--fail-slower", 10_000)
    assert sum(benched["counts"].values()) == 3
    write_run(f"{prefix}/other", start(), final(contestant(1, 1.0)), end())
    assert "It covers 3 geometries" in project.run("publish", f"{prefix}/other", "-o", file, status=1)[1]

    project.with_naps(2000, 3)
    assert project.json("tune", "spec.py", "--db", db, "--detach")["log"].startswith("warptune-logs/")
    try:
        wait_until(lambda: project.json("watch", db)["runs"][0]["state"] == "running")
    finally:
        stopped = project.json("stop", db)
    assert [run["state"] for run in stopped["runs"]] == ["interrupted"]
    project.run("db", "compact", db)
    project.run("db", "prune", db, "--keep", 1)
    project.run("db", "verify", db)
    assert json.loads(project.run("show", f"{db}@v1", "--json")[0]) == project.json("show", f"{db}@{tuned['snapshot']}")
    assert not list(tmp_path.glob("s3*"))


def test_kills_and_concurrent_writers_lose_nothing(prefix):
    script = ROOT / "benchmarks/durability.py"
    counts = ["--kills", "4", "--writers", "3", "--runs", "1", "--faults", "2"]

    done = subprocess.run([sys.executable, script, "--at", prefix, *counts], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert [line.split()[:2] for line in done.stdout.splitlines()[:2]] == [["4", "kills"], ["3", "writers"]]
