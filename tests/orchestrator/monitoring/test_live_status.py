import json
import runpy
import threading
import time
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.perfdb_records import start, trial, write_run, wrong
from support.projects import ROOT, Project, wait_until
from warptune.cli.handlers.measuring import watch
from warptune.cli.terminal.layout import width_of
from warptune.orchestrator.monitoring.heartbeat import Heartbeat
from warptune.orchestrator.monitoring.liveness import (
    DEAD_AFTER_S,
    RUNNING,
    LivenessTracker,
    RunLiveness,
    birth_of,
    request_stop,
    this_machine,
)
from warptune.orchestrator.monitoring.monitor import Counts, RateEstimator
from warptune.orchestrator.monitoring.run_list import list_runs
from warptune.orchestrator.monitoring.status import LiveStatus, encode, read_status
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import OperationRecord, Run

staged = runpy.run_path(str(ROOT / "tests/cli/views/staged_run.py"))
ELSEWHERE = LiveStatus(host="far", pid=1, machine="other", born="1", started_us=1, progress=staged["progress"](2, 2, 0))


def leave(db, status, name="a"):
    (db / "live").mkdir(exist_ok=True)
    (db / "live" / f"{name}.json").write_text(encode(status))
    return db / "live" / f"{name}.json"


def states(tracker):
    return [liveness.state for liveness in tracker.look()]


def test_a_status_reads_back_as_written(tmp_path):
    assert read_status(leave(tmp_path, ELSEWHERE)) == ELSEWHERE


@pytest.mark.parametrize("started_us", [0, 10**16])
def test_another_machines_run_lives_while_its_file_changes_whatever_its_clock_says(tmp_path, started_us):
    now, status = 0, replace(ELSEWHERE, started_us=started_us)
    tracker = LivenessTracker(tmp_path, lambda: now)
    path = leave(tmp_path, status)
    assert states(tracker) == ["unsure"]
    now += 5 * DEAD_AFTER_S
    leave(tmp_path, replace(status, beat=1))
    assert states(tracker) == ["running"]
    path.write_text("{")
    now += DEAD_AFTER_S - 1
    assert states(tracker) == ["running"]
    now += 2
    assert states(tracker) == ["dead"]


def test_a_local_run_whose_pid_was_reused_is_dead_and_a_later_run_clears_it_away(tmp_path):
    assert birth_of(1)
    gone = leave(tmp_path, replace(ELSEWHERE, machine=this_machine(), born=birth_of(1) + "0"))
    far = leave(tmp_path, replace(ELSEWHERE, started_us=2), "b")
    assert states(LivenessTracker(tmp_path)) == ["dead", "unsure"]
    with Heartbeat(tmp_path, [], threading.Event(), time.monotonic()):
        assert (gone.exists(), far.exists()) == (False, True)


def test_a_busy_run_keeps_beating_hears_a_stop_and_leaves_why_it_failed(tmp_path):
    stop, tracker = threading.Event(), LivenessTracker(tmp_path)
    with pytest.raises(StorageError), Heartbeat(tmp_path, ["op"], stop, time.monotonic()):
        (first,) = tracker.look()
        request_stop(first)
        assert stop.wait(30)
        wait_until(lambda: tracker.look()[0].status.progress.elapsed_s >= 1)
        raise StorageError("no space")
    (last,) = tracker.look()
    assert (first.state, last.state, last.status.error) == ("running", "failed", "no space")


def test_a_status_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "live").write_text("in the way")
    beacon = Heartbeat(tmp_path, [], threading.Event(), time.monotonic())
    with beacon:
        beacon.name_run("r")
    assert (tmp_path / "live").read_text() == "in the way"


def test_a_run_with_two_kinds_of_device_is_listed_once(tmp_path):
    db = PerfDb.create(tmp_path)
    writer = RunWriter(db)
    for device in ("cpu", "gpu"):
        operation = OperationRecord(
            name="op", device=device, fields={}, solvers=(), builds={}, default_solver="", default_config={}
        )
        writer.add(Run(state="started", operations=(operation,)))
    writer.flush()
    (report,) = list_runs(db, [])
    assert (report.state, report.operations, report.devices) == ("dead", ("op",), ("cpu", "gpu"))
    assert [
        r.state for r in list_runs(db, [RunLiveness(tmp_path, replace(ELSEWHERE, run=report.run), RUNNING, 0)])
    ] == [RUNNING]
    assert Project(tmp_path).json("watch", ".", status=1)["runs"][0]["state"] == "dead"
    writer.close()


@pytest.mark.slow
def test_damaged_files_are_named_and_never_a_traceback(tmp_path):
    PerfDb.create(tmp_path / "perfdb")
    contents = [b"", b"\xff\x00\xfe", b"[" * 10**5, b"{}", encode(replace(ELSEWHERE, pid=float("nan"))).encode()]
    for number, content in enumerate(contents):
        leave(tmp_path / "perfdb", ELSEWHERE, number).write_bytes(content)
    for command in (["watch", "--json"], ["stop"], ["show", "--runs"]):
        assert Project(tmp_path).run(*command)[1].count("warning: perfdb/live/") == len(contents)


def places(document):
    for key, value in document.items() if isinstance(document, dict) else enumerate(document):
        yield document, key
        if isinstance(value, dict | list):
            yield from places(value)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.integers(0, 999),
    st.none() | st.integers() | st.floats() | st.text() | st.lists(st.integers(), max_size=1),
    st.tuples(st.integers(1, 30), st.integers(1, 120), st.integers(0, 40)),
)
def test_any_value_in_a_status_is_refused_or_drawn_safely(tmp_path_factory, place, value, sizes):
    (runs, width, height), document = sizes, json.loads(encode(ELSEWHERE))
    holder, key = (found := list(places(document)))[place % len(found)]
    holder[key] = value
    path = tmp_path_factory.getbasetemp() / "status.json"
    path.write_text(json.dumps(document))
    try:
        status = read_status(path)
    except StorageError as error:
        assert str(path) in str(error)
        return
    lines = watch.screen([RunLiveness(path, status, RUNNING, 9.0)] * runs, width, height)
    assert len(lines) <= height
    assert all(line.isprintable() and width_of(line) <= width for line in lines)


def test_time_left_passes_over_a_slow_start_and_slow_trials_keep_a_rate():
    pace, slow = RateEstimator(), RateEstimator()
    for at in count(0, 0.25):
        done = int(max(0, at - 4) * 20)
        pace.add(Counts(at, done, done, 0))
        slow.add(Counts(at, int(at / 10), int(at / 10), 0))
        if at < 6:
            assert pace.left_s(2000 - done) is None
        elif at >= 8:
            assert pace.left_s(2000 - done) == pytest.approx(104 - at)
        if at == 99:
            break
    assert pace.left_s(0) is None
    assert slow.rate("measured") == pytest.approx(0.1, rel=0.25)


def test_a_killed_run_is_listed_with_its_label_and_the_trials_that_it_saved(tmp_path):
    write_run(tmp_path, replace(start(), options={"label": "c0ffee"}), trial(1), trial(2, copied=True), wrong(3))

    (report,) = list_runs(PerfDb.open(tmp_path), [])

    assert (report.state, report.label, report.counts["measured"]) == ("dead", "c0ffee", 2)
