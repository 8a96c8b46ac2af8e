import json
import shutil
from dataclasses import asdict

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.perfdb_records import contestant, everything, final, one_of_each, operation, start, trial, write_run, wrong
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.storage.merge import merge
from warptune.storage.queries.selection import select
from warptune.tasks.core.errors import StorageError


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Independent dbs, and copies and snapshots of one run at several stages, which overlap in part."""
    root = tmp_path_factory.mktemp("sources")
    write_run(root / "other", start(), trial(5), final(contestant(5, 0.5)))
    write_run(root / "edited", start(operation("b2")), final(contestant(6, 3.0, build="b2")))
    writer = RunWriter(PerfDb.create(root / "whole"))
    writer.add(start())
    views = [root / "other", root / "edited", root / "whole"]
    for stage in range(2):
        for record in (trial(stage), wrong(5 * stage), trial(9), final(contestant(stage, 1.0))):
            writer.add(record)
        writer.flush()
        views.append(shutil.copytree(root / "whole", root / f"stage{stage}"))
        views.append(f"{root / 'whole'}@{RunWriter(PerfDb.open(root / 'whole')).close()}")
    writer.add(trial(7))
    writer.close()
    return views


def state(path):
    db = PerfDb.open(path)
    return everything(db), select(db), db.damage


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(data=st.data())
def test_merging_is_set_union_in_any_order_and_grouping(sources, tmp_path_factory, data):
    chosen = data.draw(st.lists(st.sampled_from(sources), min_size=2, max_size=4))
    shuffled = data.draw(st.permutations(chosen))
    cut = data.draw(st.integers(1, len(chosen) - 1))
    root = tmp_path_factory.mktemp("merged")
    offered = [trial for source in chosen for trial in PerfDb.open(source).trials()]

    flat = merge(chosen, root / "flat")
    merge(shuffled[:cut], root / "left")
    merge(shuffled[cut:], root / "right")
    nested = merge([root / "right", root / "left"], root / "left")
    files = sorted(root.glob("flat/*/*"))
    again = merge(chosen, root / "flat")

    assert state(root / "flat") == state(root / "left") == state(f"{root / 'flat'}@{flat.snapshot}")
    assert set(PerfDb.open(root / "flat").trials()) == set(offered)
    assert (flat.new_trials, flat.duplicate_trials) == (len(set(offered)), len(offered) - len(set(offered)))
    assert sum(pq.read_metadata(path).num_rows for path in root.glob("flat/trials/*")) == flat.new_trials
    assert flat.snapshot == nested.snapshot == again.snapshot
    assert (again.new_trials, again.new_runs, again.new_finals, sorted(root.glob("flat/*/*"))) == (0, 0, 0, files)


def test_the_report_counts_and_snapshots_come_along(tmp_path):
    write_run(tmp_path / "a", *one_of_each())
    merge([tmp_path / "a"], tmp_path / "b")
    write_run(tmp_path / "b", start(), trial())

    report = json.loads(json.dumps(asdict(merge([tmp_path / "a", tmp_path / "b"], tmp_path / "c"))))

    assert report.pop("snapshot") == PerfDb.open(tmp_path / "c").snapshots()[-1]
    assert report == {
        "new_trials": 4,
        "duplicate_trials": 3,
        "new_runs": 2,
        "duplicate_runs": 1,
        "new_finals": 1,
        "duplicate_finals": 1,
        "stale_trials": 0,
        "stale_finals": 0,
        "conflicts": [],
        "import_conflicts": [],
        "notes": [],
        "problems": [],
    }
    [name] = PerfDb.open(tmp_path / "a").snapshots()
    assert state(f"{tmp_path / 'c'}@{name}") == state(tmp_path / "a")


def test_one_tag_for_different_rows_is_reported(tmp_path):
    for name in "ab":
        write_run(tmp_path / name, start())
        PerfDb.open(tmp_path / name).tag("v1")

    [problem] = merge([tmp_path / "a", tmp_path / "b"], tmp_path / "c").problems

    assert "different snapshots named 'v1'" in problem


def test_a_bad_source_leaves_the_target_untouched(tmp_path):
    write_run(tmp_path / "a", start())

    with pytest.raises(StorageError, match="no perf-db at"):
        merge([tmp_path / "a", tmp_path / "missing"], tmp_path / "target")
    assert not (tmp_path / "target").exists()


def test_damage_is_named_and_not_copied_and_a_good_copy_mends_it(tmp_path):
    write_run(tmp_path / "good", *one_of_each())
    damaged = next(shutil.copytree(tmp_path / "good", tmp_path / "bad").glob("trials/trials.*"))
    data = bytearray(damaged.read_bytes())
    data[30] ^= 1
    damaged.write_bytes(data)

    report = merge([tmp_path / "bad"], tmp_path / "target")
    assert (report.new_trials, len(report.problems)) == (1, 1)
    assert str(damaged) in report.problems[0]
    assert state(tmp_path / "target")[2] == []

    report = merge([tmp_path / "good"], tmp_path / "bad")
    assert (report.new_trials, report.problems) == (2, ())
    assert state(tmp_path / "bad") == state(tmp_path / "good")
