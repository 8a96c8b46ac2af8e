import random
import shutil

import pytest

from support.perfdb_records import (
    GPU,
    contestant,
    end,
    everything,
    final,
    geometry,
    operation,
    start,
    trial,
    write_run,
    wrong,
)
from support.projects import Project
from warptune.storage import pruning
from warptune.storage.db import perfdb, snapshots
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.verify import verify
from warptune.storage.db.writer import RunWriter
from warptune.storage.merge import merge
from warptune.storage.pruning import prune
from warptune.storage.queries.selection import Contest, Selection, current_operations, select
from warptune.tasks.core.errors import StorageError


def held(path, n, tile, time_us, build="b1"):
    """A final that supersedes those that stand, as a run's does."""
    selection = Selection(PerfDb.create(path), [operation(build)])
    older = tuple(one.final.id for one in selection.verdicts(Contest("scale", GPU, geometry(n), "warm", "time")))
    return final(contestant(tile, time_us, build=build), contestant(9, 99.0, build=build), n=n, supersedes=older)


def nights(path, count, first=0):
    """Each winner is slower than the last, so that one which came to stand again would be selected."""
    for night in range(first, first + count):
        write_run(path, start(), trial(), held(path, 64, night, 1.0 + night), end())


def answers(name):
    db = PerfDb.open(name)
    found = select(db), current_operations(db)
    assert not db.damage
    return found


def stored_finals(path):
    return verify(PerfDb.open(path)).rows["finals"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_history_of_edits_reverts_and_failures_lets_a_prune_change_an_answer(seed, tmp_path):
    rng, path, tags, dropped, build = random.Random(seed), tmp_path / "db", {}, 0, "b1"
    for step in range(18):
        build = rng.choice(["b1", "b2", build, build, build])
        rows = [held(path, n, rng.randrange(4), 1 + rng.random(), build) for n in (8, 16, 32) if rng.random() < 0.6]
        rows += [trial(rng.randrange(2), build=build), wrong(rng.randrange(12), n=8, build=build)][: rng.randrange(3)]
        rows = rows if rng.random() < 0.8 else []
        write_run(path, start(operation(build)), *rows, end(rng.choice(["finished", "finished", "failed"])))
        if rng.random() < 0.15:
            PerfDb.open(path).tag(f"v{step}")
            tags[f"v{step}"] = everything(PerfDb.open(path)), answers(path)
        if step % 6 == 2:
            copy = shutil.copytree(path, tmp_path / f"copy{step}")
        if step % 6 == 5:
            before = answers(path)
            dropped += prune(PerfDb.open(path), rng.randint(1, 2)).finals
            assert answers(path) == before
            merge([path], copy)
            merge([copy], path)
            assert answers(path) == before
            for db in (path, copy):
                assert {tag: (everything(PerfDb.open(f"{db}@{tag}")), answers(f"{db}@{tag}")) for tag in tags} == tags
                assert not verify(PerfDb.open(db)).problems
    assert dropped


def test_a_backup_that_missed_the_pruned_links_selects_the_same_and_loses_nothing(tmp_path):
    nights(tmp_path / "db", 1)
    merge([tmp_path / "db"], tmp_path / "backup")
    nights(tmp_path / "db", 3, first=1)
    prune(PerfDb.open(tmp_path / "db"), 1)

    merge([tmp_path / "db"], tmp_path / "backup")

    assert answers(tmp_path / "backup") == answers(tmp_path / "db")
    assert len(PerfDb.open(tmp_path / "backup").finals()) == 2
    assert merge([tmp_path / "backup"], tmp_path / "db").new_finals == 0


def test_a_revert_outlasts_a_prune_in_a_copy_that_has_the_edit(tmp_path):
    nights(tmp_path / "db", 1)
    write_run(tmp_path / "db", start(operation("b2")), held(tmp_path / "db", 64, 7, 1.0, "b2"), end())
    merge([tmp_path / "db"], tmp_path / "backup")
    write_run(tmp_path / "db", start(operation("b4")), trial(build="b4"), end())
    write_run(tmp_path / "db", start(), end())
    write_run(tmp_path / "db", start(operation("b3")), end("failed"))  # it never started, so it says nothing

    assert prune(PerfDb.open(tmp_path / "db"), 1).finals == 1
    merge([tmp_path / "db"], tmp_path / "backup")

    assert [[entry.build for entry in answers(tmp_path / name)[0]] for name in ("db", "backup")] == [["b1"], ["b1"]]


def test_what_a_search_needs_stays(tmp_path):
    write_run(tmp_path, start(operation("b0")), trial(5, build="b0"), wrong(6, build="b0"), end())
    write_run(tmp_path, start(), trial(2), held(tmp_path, 64, 2, 1.0), end())
    nights(tmp_path, 3)

    report = prune(PerfDb.open(tmp_path), 1)

    assert (report.runs, report.trials, report.finals, report.runs_kept) == (3, 3, 3, 2)
    assert [one.config for one in PerfDb.open(tmp_path).trials()] == [trial(tile).config for tile in (6, 2, 1)]


def test_rows_stay_for_a_run_that_is_going_on(tmp_path):
    nights(tmp_path, 1)
    db = PerfDb.open(tmp_path)
    late, writer = held(tmp_path, 64, 8, 50.0), RunWriter(db)
    writer.add(start())
    writer.flush()
    nights(tmp_path, 3, first=1)

    assert not prune(PerfDb.open(tmp_path), 1, running=lambda: [writer.run_id]).deleted
    assert (stored_finals(tmp_path), len(PerfDb.open(tmp_path).finals())) == (4, 1)
    writer.add(late), writer.add(end())
    snapshot = writer.close()
    assert prune(PerfDb.open(tmp_path), 1).deleted
    assert stored_finals(tmp_path) == 2
    assert answers(f"{tmp_path}@{snapshot}") == answers(tmp_path)


def test_a_reader_and_a_tag_notice_a_prune_that_overtakes_them(tmp_path, monkeypatch):
    nights(tmp_path, 3)
    before, reader = answers(tmp_path)[0], PerfDb.open(tmp_path)
    reader.final_summaries()

    def prune_first(*arguments):
        prune(PerfDb.open(tmp_path), 1)
        return snapshots.write_snapshot(*arguments)

    monkeypatch.setattr(perfdb, "write_snapshot", prune_first)
    with pytest.raises(StorageError, match="pruned while"):
        PerfDb.open(tmp_path).tag("v1")

    assert (select(reader), reader.damage, len(reader.finals())) == (before, [], 1)
    assert "v1" not in reader.snapshots()


def test_runs_are_put_back_if_the_selection_would_differ(tmp_path, monkeypatch):
    nights(tmp_path, 2)
    write_run(tmp_path, start(operation("b2")), trial(build="b2"), end())
    write_run(tmp_path, start(operation("b3")), end("failed"))
    before = answers(tmp_path)
    monkeypatch.setattr(pruning, "deciding_runs", lambda *_: set())
    monkeypatch.setattr(pruning, "_with_newest_trials", lambda *_: set())

    assert prune(PerfDb.open(tmp_path), 1).runs == 2
    assert answers(tmp_path) == before


def test_a_damaged_perf_db_is_not_pruned(tmp_path):
    nights(tmp_path, 3)
    max(tmp_path.glob("finals/*")).write_bytes(b"")

    with pytest.raises(StorageError, match="was not pruned"):
        prune(PerfDb.open(tmp_path), 1)


def test_the_command_counts_first_and_frees_a_tags_rows_once_it_is_removed(tmp_path):
    project, path = Project(tmp_path), tmp_path / "perfdb"
    nights(path, 2)
    PerfDb.open(path).tag("v1")
    nights(path, 2, first=2)
    files = sorted(path.rglob("*"))

    said = project.run("db", "prune", "--keep", 1, "--dry-run")[0]
    assert "Would drop 3 runs, 3 trials, 3 finals and 4 untagged snapshots, and keep 1 run." in said
    assert sorted(path.rglob("*")) == files
    assert project.json("db", "prune", "--keep", 1)["tags"] == ["v1"]
    assert (stored_finals(path), len(project.json("show", "--runs"))) == (3, 1)
    project.run("db", "untag", "perfdb", "v1")
    assert project.json("db", "prune", "--keep", 1)["snapshot"] is None
    assert stored_finals(path) == 1
    assert "--keep must be" in project.run("db", "prune", "--keep", 0, status=2)[1]


def test_snapshots_stay_in_order_when_the_clock_is_set_back(tmp_path, monkeypatch):
    nights(tmp_path, 1)
    monkeypatch.setattr(snapshots, "timestamp", lambda: "20010101-000000-000000")

    PerfDb.open(tmp_path).tag("later")

    assert PerfDb.open(tmp_path).snapshots()[-1] == "later"


def test_rows_that_a_merge_adds_during_a_prune_are_not_dropped_unseen(tmp_path, monkeypatch):
    shard, path, newest_trials = tmp_path / "shard", tmp_path / "db", pruning._with_newest_trials
    write_run(shard, start(), held(shard, 8, 1, 1.0), end())
    nights(path, 3)
    shutil.copytree(shard / "runs", path / "runs", dirs_exist_ok=True)  # which a merge copies first

    def merge_first(*arguments):
        merge([shard], path)
        return newest_trials(*arguments)

    monkeypatch.setattr(pruning, "_with_newest_trials", merge_first)
    prune(PerfDb.open(path), 1)

    assert [entry.geometry["n"] for entry in answers(path)[0]] == [8, 64]
