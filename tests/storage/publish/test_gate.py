import json
from dataclasses import replace

import pytest

from support.perfdb_records import CPU, contestant, final, operation, start, trial, write_run, wrong
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.exporting import prepare_export
from warptune.storage.merge import merge
from warptune.storage.publish.codegen import prepare_code
from warptune.storage.publish.gate import prepare
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.values import as_key, from_key


@pytest.fixture
def file(tmp_path):
    """Published from `old`, where tile 1 won at 10 us."""
    write_run(tmp_path / "old", start(), final(contestant(1, 10.0)))
    prepare(PerfDb.open(tmp_path / "old"), tmp_path / "tuned.json").write()
    return tmp_path / "tuned.json"


@pytest.mark.parametrize(
    ("records", "objections"),
    [
        ([start(), final(contestant(2, 5.0))], []),
        ([start(), final(contestant(2, 20.0))], ["slower"]),
        ([start(), final(contestant(2, 10.5), noise=0.1)], []),
        ([start(), final(contestant(1, 20.0))], []),  # the same winner, on a slower day
        ([start(), final(contestant(2, 20.0), contestant(1, 21.0))], []),
        ([start(), final(contestant(2, 20.0)), final(contestant(2, 1.0), contestant(1, 2.0), n=8)], ["slower"]),
        ([start(), final(contestant(2, 20.0)), wrong(1)], []),
        ([start(operation("b2")), final(contestant(1, 20.0, build="b2"))], ["slower"]),
        ([start(), final(contestant(1, 1.0), n=8)], ["removed"]),
        ([start(operation(device=CPU)), final(contestant(1, 1.0), device=CPU)], ["removed"]),
    ],
)
def test_what_the_gate_objects_to(file, tmp_path, records, objections):
    write_run(tmp_path / "new", *records)

    release = prepare(PerfDb.open(tmp_path / "new"), file)

    assert ([change.kind for change in release.objections], release.passes) == (objections, not objections)


@pytest.mark.parametrize(
    ("failure", "warns"),
    [
        (wrong(1, build="b2"), True),
        (wrong(3, build="b2"), False),
        (wrong(1, n=8, build="b2"), False),
        (wrong(1), False),
    ],
)
@pytest.mark.parametrize("time_us", [5.0, 20.0])
def test_it_warns_if_an_edit_made_a_published_config_wrong(file, tmp_path, failure, warns, time_us):
    write_run(tmp_path / "old", start(operation("b2")), failure, final(contestant(2, time_us, build="b2")))

    warnings = prepare(PerfDb.open(tmp_path / "old"), file).warnings

    assert ["wrong result" in text and "tiled tile=1" in text for text in warnings] == [True] * warns


def test_a_snapshot_is_a_rollback_only_over_later_results_of_its_own_db(file, tmp_path):
    write_run(tmp_path / "new", start(), final(contestant(2, 20.0)))
    PerfDb.open(tmp_path / "new").tag("v1")
    write_run(tmp_path / "new", start(), final(contestant(3, 1.0), contestant(1, 11.0)))
    assert not prepare(PerfDb.open(f"{tmp_path}/new@v1"), file).passes

    prepare(PerfDb.open(tmp_path / "new"), file).write()
    release = prepare(PerfDb.open(f"{tmp_path}/new@v1"), file)
    assert (release.passes, release.is_rollback, len(release.objections)) == (True, True, 1)


def test_a_later_run_does_not_let_a_worse_snapshot_past_the_gate(file, tmp_path):
    write_run(tmp_path / "old", start(operation("b2")), final(contestant(1, 20.0, build="b2")))
    PerfDb.open(tmp_path / "old").tag("worse")
    write_run(tmp_path / "old", start(operation("b2")), final(contestant(1, 1.0, build="b2"), n=8))

    assert not prepare(PerfDb.open(f"{tmp_path}/old@worse"), file).passes


def test_an_exported_snapshot_may_drop_only_what_its_db_gained_later(tmp_path):
    def find_db(*batches):
        keys = (f"6-4-4-1x1-8-4-4-{n}-0x0-1x1-1x1-0-NCHW-FP32-F" for n in batches)
        file.write_text("".join(f"{key}=Naive:1.5,0,miopenConvolutionFwdAlgoDirect\n" for key in keys))
        return file

    file, db = tmp_path / "gfx90a68.HIP.fdb.txt", tmp_path / "db"
    merge([find_db(1)], db)
    PerfDb.open(db).tag("v1")
    merge([find_db(2)], db)

    releases = [prepare_export(PerfDb.open(f"{db}@v1"), find_db(1, n), "miopen-finddb") for n in (2, 3)]
    assert [(len(one.objections), one.passes) for one in releases] == [(1, True), (1, False)]


def test_a_file_that_is_not_ours_is_replaced_only_by_force(file, tmp_path):
    db, published = PerfDb.open(tmp_path / "old"), file.read_bytes()
    file.write_text("my notes")

    with pytest.raises(StorageError, match=r"tuned\.json was not replaced.*not JSON.*--force"):
        prepare(db, file)
    prepare(db, file, force=True).write()
    assert file.read_bytes() == published


def test_a_rollback_neither_brings_back_a_wrong_config_nor_replaces_a_strangers_file(file, tmp_path):
    PerfDb.open(tmp_path / "old").tag("v1")
    write_run(tmp_path / "old", start(), final(contestant(2, 5.0)))
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(StorageError, match="notes was not replaced"):
        prepare(PerfDb.open(f"{tmp_path}/old@v1"), notes)

    write_run(tmp_path / "old", start(), wrong(1))
    with pytest.raises(StorageError, match="have since given a wrong result"):
        prepare(PerfDb.open(f"{tmp_path}/old@v1"), file)
    with pytest.raises(StorageError, match="have since given a wrong result"):
        prepare_code(PerfDb.open(f"{tmp_path}/old@v1"), tmp_path / "tuned.py", "python")


def test_a_snapshots_cache_for_kernel_tuner_has_no_time_for_what_has_since_been_wrong(tmp_path):
    write_run(tmp_path / "db", start(), trial(1), trial(2))
    PerfDb.open(tmp_path / "db").tag("v1")
    write_run(tmp_path / "db", start(), wrong(1), wrong(2, n=128))  # at a size that the snapshot lacks

    release = prepare_export(PerfDb.open(f"{tmp_path}/db@v1"), tmp_path / "cache.json", "kernel-tuner")

    times = {key: entry.get("time") for key, entry in json.loads(release.data)["cache"].items()}
    assert [key for key, time in times.items() if isinstance(time, float)] == ["2"]


def test_a_cache_for_kernel_tuner_has_no_time_for_what_crashed_after_its_trial(tmp_path):
    write_run(tmp_path / "db", start(), trial(1), trial(2), trial(1, status="crashed", time_us=None))

    release = prepare_export(PerfDb.open(tmp_path / "db"), tmp_path / "cache.json", "kernel-tuner")

    assert [key for key, entry in json.loads(release.data)["cache"].items() if "time" in entry] == ["2"]


def test_a_new_field_with_a_default_removes_no_geometry(file, tmp_path):
    wider = operation(fields=dict(operation().fields) | {"batch": Field(int, 1)})
    result = final(contestant(1, 10.0))
    write_run(
        tmp_path / "new", start(wider), replace(result, geometry=as_key(from_key(result.geometry) | {"batch": 1}))
    )

    assert prepare(PerfDb.open(tmp_path / "new"), file).objections == ()
