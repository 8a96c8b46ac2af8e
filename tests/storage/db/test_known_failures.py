"""Ways in which other tools' tuning databases have failed their users, as far as storage has a part in them."""

import fcntl
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from support.perfdb_records import (
    FIELDS,
    GPU,
    contestant,
    everything,
    final,
    geometry,
    operation,
    start,
    trial,
    write_run,
    wrong,
)
from warptune.storage.db.compaction import compact
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.storage.formats.exporting import prepare_export
from warptune.storage.lookup.published import read_published
from warptune.storage.merge import merge
from warptune.storage.publish.gate import prepare
from warptune.storage.queries.history import History
from warptune.storage.queries.selection import last_finals, select
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Run
from warptune.tasks.core.values import as_key

SMALL_GPU = Device("cuda", "NVIDIA H100", "sm_90", 114).id
FIND_KEY = "64-56-56-3x3-64-56-56-{}-1x1-1x1-1x1-0-NCHW-FP32-F"
FIND_ITEM = "ConvAsm3x3U:{},0,miopenConvolutionFwdAlgoDirect"


def picks(path):
    return [(entry.config["tile"], entry.confirmed) for entry in select(PerfDb.open(path))]


def published(path):
    release = prepare(PerfDb.open(path), path.with_suffix(".json"))
    release.write()
    return read_published(release.path)


def find_db(folder, text):
    folder.mkdir()
    (folder / "gfx90a68.HIP.fdb.txt").write_text(text)
    return folder / "gfx90a68.HIP.fdb.txt"


def test_jobs_that_start_at_once_do_not_corrupt_a_shared_db(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: write_run(tmp_path / "db", start(), final(contestant(n, 1.0), n=n)), range(1, 7)))

    assert picks(tmp_path / "db") == [(n, True) for n in range(1, 7)]


def test_a_lock_held_by_another_program_stops_no_reader_or_writer(tmp_path):
    write_run(tmp_path, start(), final(contestant(1, 1.0)))
    held = [os.open(path, os.O_RDONLY) for path in (tmp_path, *tmp_path.rglob("*"))]
    for descriptor in held:
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    write_run(tmp_path, start(), final(contestant(2, 1.0), n=100))
    compact(PerfDb.open(tmp_path))

    assert picks(tmp_path) == [(1, True), (2, True)]
    for descriptor in held:
        os.close(descriptor)


def test_a_shared_file_is_never_missing_or_half_written_while_it_is_replaced(tmp_path):
    releases = []
    for tile in (1, 2):
        write_run(tmp_path / str(tile), start(), final(contestant(tile, 1.0)))
        releases.append(prepare(PerfDb.open(tmp_path / str(tile)), tmp_path / "tuned.json"))
    releases[1].write()
    seen = set()

    with ThreadPoolExecutor(1) as pool, (tmp_path / "tuned.json").open("rb") as early_reader:
        writing = pool.submit(lambda: [release.write() for release in [*releases * 20, releases[0]]])
        while not writing.done():
            seen.add((tmp_path / "tuned.json").read_bytes())
        writing.result()
        assert early_reader.read() == releases[1].data

    assert seen <= {release.data for release in releases}


def test_a_db_in_a_containers_read_only_image_is_read_without_a_write(tmp_path):
    write_run(tmp_path / "db", start(), trial(), final(contestant(1, 1.0)))
    paths = [tmp_path / "db", *(tmp_path / "db").rglob("*")]
    for path in paths:
        os.utime(path, (0, 0))

    merge([tmp_path / "db"], tmp_path / "copy")

    assert len(published(tmp_path / "db").entries) == 1
    assert {path.stat().st_mtime for path in paths} == {0}


def test_a_folder_that_cannot_be_written_is_named_before_any_work(tmp_path):
    (PerfDb.create(tmp_path).path / "finals").rmdir()
    (tmp_path / "finals").touch()

    with pytest.raises(StorageError, match=f"cannot write a perf-db at {tmp_path}.*Choose a folder"):
        PerfDb.create(tmp_path)


def test_malformed_lines_are_reported_once_and_a_clean_copy_can_be_written(tmp_path):
    good = f"{FIND_KEY.format(1)}={FIND_ITEM.format(0.5)}\n"
    source = find_db(tmp_path / "user", good + "garbage\n" * 500)

    [note] = merge([source], tmp_path / "db").notes

    assert str(source) in note and "500" in note
    assert prepare_export(PerfDb.open(tmp_path / "db"), source, "miopen-finddb").data.decode() == good


def test_a_run_shorter_than_a_batch_is_still_saved(tmp_path):
    writer = RunWriter(PerfDb.create(tmp_path))
    writer.add(trial())
    deadline = time.monotonic() + 60

    while not History(PerfDb.open(tmp_path), "scale", GPU, "warm").past(geometry()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    writer.close()


def test_a_crash_that_cuts_the_last_write_keeps_the_trials_before_it(tmp_path):
    writer = RunWriter(PerfDb.create(tmp_path / "live"))
    for record in (start(), *map(trial, range(5))):
        writer.add(record)
    writer.flush()
    crashed = shutil.copytree(tmp_path / "live", tmp_path / "crashed", ignore=shutil.ignore_patterns(".*"))
    (crashed / "trials/.0123.tmp").write_bytes(next(crashed.glob("trials/*")).read_bytes()[:200])
    writer.close()

    db = PerfDb.open(crashed)
    assert (len(History(db, "scale", GPU, "warm").past(geometry())), db.damage) == (5, [])


def test_a_compiler_upgrade_makes_only_its_own_results_stale_and_not_missing(tmp_path):
    def both(build):
        return start(operation(solvers=("tiled", "library"), builds={"tiled": build, "library": "b1"}))

    library = final(contestant(7, 1.0, solver="library"), n=8)
    write_run(
        tmp_path / "old", both("b1"), trial(3), wrong(4), trial(solver="library"), final(contestant(3, 1.0)), library
    )
    write_run(tmp_path / "new", both("b2"), trial(build="b2"))

    report = merge([tmp_path / "new"], tmp_path / "old")

    assert (report.stale_trials, report.stale_finals, picks(tmp_path / "old")) == (2, 1, [(7, True)])
    old_final = last_finals(PerfDb.open(tmp_path / "old"))["scale", GPU, geometry(), "warm", "time"]
    old_winner = old_final.record().contestants[0]
    assert old_winner.config == as_key({"tile": 3})


def test_entries_that_a_code_change_broke_on_one_device_stop_the_release(tmp_path):
    for device in (GPU, SMALL_GPU):
        write_run(tmp_path / "db", start(operation(device=device)), final(contestant(1, 1.0), device=device))
    published(tmp_path / "db")
    write_run(tmp_path / "db", start(operation("b2", device=SMALL_GPU)), wrong(build="b2", device=SMALL_GPU))

    release = prepare(PerfDb.open(tmp_path / "db"), tmp_path / "db.json")

    assert (release.passes, [change.entry.device for change in release.objections]) == (False, [SMALL_GPU])


def test_every_published_entry_is_found_by_the_consumers_look_up(tmp_path):
    fields = FIELDS | {"alpha": Field(float, 1.0), "flip": Field(bool, False)}
    shapes = [{"n": 2**53 + 1, "dtype": text, "alpha": 2.0, "flip": True} for text in ("8", 'é",', "")]
    finals = [final(contestant(tile, 1.0), geometry=as_key(shape)) for tile, shape in enumerate(shapes)]
    write_run(tmp_path / "db", start(operation(fields=fields)), *finals)

    table = published(tmp_path / "db")

    assert [table.lookup("scale", shape, GPU).entry.config["tile"] for shape in shapes] == [0, 1, 2]


def test_rows_of_a_gpu_with_other_compute_units_are_not_used_and_the_miss_is_explained(tmp_path):
    write_run(tmp_path / "db", start(), final(contestant(2, 1.0)))
    table = published(tmp_path / "db")

    miss = table.lookup("scale", {"n": 64}, SMALL_GPU)

    assert (miss.match, miss.config, GPU in miss.why) == ("default", {"tile": 1}, True)
    assert table.lookup("scale", {"n": 64}, Device("cuda", "NVIDIA H100", "sm_90", 132).id).match == "exact"


def test_a_faster_record_from_other_hardware_is_not_returned_after_a_merge(tmp_path):
    write_run(tmp_path / "a", start(), final(contestant(2, 1.0)))
    write_run(tmp_path / "b", start(operation(device=SMALL_GPU)), final(contestant(3, 2.0), device=SMALL_GPU))

    assert merge([tmp_path / "a", tmp_path / "b"], tmp_path / "db").conflicts == ()
    assert published(tmp_path / "db").lookup("scale", {"n": 64}, SMALL_GPU).config == {"tile": 3}


def test_overlapping_shapes_merge_alike_in_any_order_and_the_conflicts_are_listed(tmp_path):
    write_run(tmp_path / "a", start(), final(contestant(1, 2.0), host="one"), final(contestant(5, 1.0), n=8))
    write_run(tmp_path / "b", start(), final(contestant(2, 1.0), host="two"), final(contestant(5, 2.0), n=8))

    for first, second in permutations("ab"):
        [conflict] = merge([tmp_path / first, tmp_path / second], tmp_path / f"{first}{second}").conflicts
        assert (conflict.geometry["n"], conflict.config) == (64, {"tile": 2})
        assert [(one.host, one.time_us) for one in conflict.winners] == [("two", 1.0), ("one", 2.0)]
        assert picks(tmp_path / f"{first}{second}") == [(5, True), (2, False)]


def test_a_size_far_from_any_tuned_one_does_not_snap_to_the_nearest(tmp_path):
    write_run(tmp_path / "db", start(), final(contestant(2, 1.0), contestant(1, 3.0), n=8, default=1))
    table = published(tmp_path / "db")

    assert table.lookup("scale", {"n": 8}, GPU).entry.default_time_us == 3.0
    assert table.lookup("scale", {"n": 100_000}, GPU).match != "exact"


def test_a_winner_that_failed_validation_elsewhere_is_dropped_and_reported(tmp_path):
    write_run(tmp_path / "a", start(), final(contestant(2, 1.0), contestant(1, 3.0)))
    write_run(tmp_path / "b", start(), wrong(2))

    [conflict] = merge([tmp_path / "a", tmp_path / "b"], tmp_path / "db").conflicts

    assert (conflict.winners[0].wrong, picks(tmp_path / "db")) == (True, [(1, False)])


def test_noise_does_not_unseat_the_published_winner(tmp_path):
    first = write_run(tmp_path / "db", start(), final(contestant(1, 10.0), noise=0.02))[-1]
    published(tmp_path / "db")
    again = final(contestant(1, 10.02), contestant(2, 10.0, tied=True), noise=0.02, supersedes=(first,))
    write_run(tmp_path / "db", start(), again)

    [change] = prepare(PerfDb.open(tmp_path / "db"), tmp_path / "db.json").diff.changes

    assert (change.kind, change.is_new_winner, change.entry.ties) == ("within_noise", False, 1)


def test_geometries_that_differ_only_in_a_layout_flag_keep_their_own_results(tmp_path):
    shapes = [{"n": 64, "dtype": "float32", "layout": layout} for layout in "ab"]
    finals = [final(contestant(tile, 1.0 + tile), geometry=as_key(shape)) for tile, shape in enumerate(shapes)]
    write_run(tmp_path, start(operation(fields=FIELDS | {"layout": Field(str)})), *finals)

    assert picks(tmp_path) == [(0, True), (1, True)]


def test_result_files_merge_in_any_order_and_keep_each_measurements_origin(tmp_path):
    caches = []
    for name, times in {"old": {1: 2.0, 2: "CompilationFailedConfig"}, "new": {1: 1.0, 3: 4.0}}.items():
        cache = {"device_name": "A", "kernel_name": "k", "problem_size": [8], "objective": "time"}
        cache |= {"tune_params_keys": ["tile"], "tune_params": {"tile": [1, 2, 3]}}
        cache["cache"] = {str(tile): {"tile": tile, "time": time} for tile, time in times.items()}
        caches.append(tmp_path / f"{name}.json")
        caches[-1].write_text(json.dumps(cache))

    merge(caches, tmp_path / "a")
    merge(caches[::-1], tmp_path / "b")

    db = PerfDb.open(tmp_path / "a")
    assert everything(db) == everything(PerfDb.open(tmp_path / "b"))
    assert len({trial.run for trial in db.trials() if trial.config == as_key({"tile": 1})}) == 2
    assert [(entry.time_us, entry.checked, entry.confirmed) for entry in select(db)] == [(1000.0, False, False)]
    again = merge(caches, tmp_path / "a")
    assert (again.new_trials, again.duplicate_trials, again.stale_trials, again.conflicts) == (0, 4, 0, ())


def test_a_run_that_a_job_limit_stopped_can_still_be_published(tmp_path):
    write_run(tmp_path / "db", start(), final(contestant(2, 1.0)), trial(n=8), Run(state="partial"))

    assert [entry.geometry["n"] for entry in published(tmp_path / "db").entries] == [64]
    assert PerfDb.open(tmp_path / "db").runs()[-1].state == "partial"
