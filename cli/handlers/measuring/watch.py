"""Runs `watch`, `stop` and `show --runs`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from warptune.cli.terminal.layout import Row, crop, styled, table
from warptune.cli.terminal.output import Exit, Output, PipeClosed, warn, warn_of
from warptune.cli.views import dashboard
from warptune.cli.views.dashboard import LiveDashboard, PlainLines, observe
from warptune.orchestrator.monitoring.liveness import (
    DEAD,
    DEAD_AFTER_S,
    POLL_S,
    RUNNING,
    LivenessTracker,
    RunLiveness,
    request_stop,
)
from warptune.orchestrator.monitoring.run_list import RunReport, list_runs, rank_lines
from warptune.storage.db.locations import Location, locate
from warptune.storage.db.perfdb import PerfDb
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.formatting import MISSING, clock, count
from warptune.tasks.core.records import RunState

_START_WAIT_S = 5.0
_NOTABLE_SILENCE_S = 4.0
_LEAST_LINES = 5  # of the screen, for one run

_VERBS: dict[str, str] = {
    RunState.FINISHED: "finished",
    RunState.PARTIAL: "ran out of --time",
    RunState.INTERRUPTED: "was interrupted",
    RunState.FAILED: "failed",
    DEAD: "died",
    RUNNING: "is not responding",
}


def watch(name: str, *, as_json: bool) -> Exit:
    output = Output(as_json)
    if not as_json:
        _await_start(name)
    db = _open(name)
    tracker = LivenessTracker(db.path)
    if as_json:
        reports = list_runs(db, tracker.settle(_say_waiting))
        reports = [report for report in reports if report.state == RUNNING] or reports[-1:]
    else:
        followed = _follow(tracker)
        everything = list_runs(db, tracker.look())
        reports = _among(everything, followed) or everything[-1:]
    warn_of([*tracker.damaged.values(), *db.damage])
    _tell(output, db, reports, f"Nothing is running in {name}, and it has no runs.")
    return Exit.FAILED if any(report.state in (DEAD, RunState.FAILED) for report in reports) else Exit.DONE


def stop(name: str, *, as_json: bool) -> Exit:
    output, db = Output(as_json), _open(name)
    tracker = LivenessTracker(db.path)
    asked = {liveness.path: liveness for liveness in tracker.look() if liveness.may_be_running}
    for liveness in asked.values():
        request_stop(liveness)
    if asked:
        warn(f"Asked {count(len(asked), 'run')} to save and stop. Waiting.")
    while waiting := [s for s in tracker.look() if s.path in asked and s.may_be_running and s.silent_s <= DEAD_AFTER_S]:
        asked |= {liveness.path: liveness for liveness in waiting}
        time.sleep(POLL_S)
    reports = _among(list_runs(db, tracker.look()), list(asked.values()))
    warn_of([*tracker.damaged.values(), *db.damage])
    _tell(output, db, reports, f"Nothing is running in {name}.")
    if any(report.state == RUNNING for report in reports):
        warn("note: the request stays, so a run that is only suspended will stop when it goes on.")
    return Exit.FAILED if any(report.state in (RUNNING, DEAD, RunState.FAILED) for report in reports) else Exit.DONE


def _open(name: str) -> PerfDb:
    db = PerfDb.open(name)
    if db.snapshot is not None:
        raise OptionError(f"{name} names a snapshot, in which nothing runs. Give {db.path}.")
    return db


def _await_start(name: str) -> None:
    """Waits briefly for a run, so that `tune ... & watch DB` works even before the folder is there."""
    tracker, deadline = LivenessTracker(locate(name)), time.monotonic() + _START_WAIT_S
    is_first = True
    while not any(liveness.may_be_running for liveness in tracker.look()) and time.monotonic() < deadline:
        if is_first:
            warn(f"Nothing is running in {name}. Waiting {_START_WAIT_S:g} s for a run to start.")
        is_first = False
        time.sleep(POLL_S)


def _follow(tracker: LivenessTracker) -> list[RunLiveness]:
    """Shows the runs until none is left, and gives the last status of each that was alive."""
    followed: dict[Location, RunLiveness] = {}
    plain: dict[Location, PlainLines] = {}
    noted: set[str] = set()
    with observe() as view:
        while live_runs := [liveness for liveness in tracker.look() if liveness.may_be_running]:
            followed |= {liveness.path: liveness for liveness in live_runs if liveness.state == RUNNING}
            for note in (note for liveness in live_runs for note in liveness.status.notes if note not in noted):
                noted.add(note)
                view.note(note)
            if isinstance(view, LiveDashboard):
                view.draw(screen(live_runs, *view.size))
            else:
                for liveness in live_runs:
                    status = liveness.status
                    lines = plain.setdefault(liveness.path, PlainLines(f"{status.host}:{status.pid} "))
                    lines.progress(status.progress)
            time.sleep(POLL_S)
    return list(followed.values())


def screen(live_runs: Sequence[RunLiveness], width: int, height: int) -> list[str]:
    """Draws the runs' dashboards, sharing the height. Where there are too many, each gets one line."""
    each, lines = (height + 1) // len(live_runs), list[str]()
    if each > _LEAST_LINES:
        for liveness in live_runs:
            lines += [_title(liveness, width), *dashboard.screen(liveness.status.progress, width, each - 2), ""]
        return lines[:-1]
    shown = live_runs if len(live_runs) <= height else live_runs[: max(0, height - 1)]
    lines = [f"{one.status.host}{_silence(one)} {dashboard.one_line(one.status.progress)}" for one in shown]
    lines += [f"and {count(len(live_runs) - len(shown), 'more run')}"] if len(shown) < len(live_runs) else []
    return [crop(line, width) for line in lines[:height]]


def _title(liveness: RunLiveness, width: int) -> str:
    status, silence = liveness.status, _silence(liveness)
    title = crop(f"{', '.join(status.operations)} on {status.host}, process {status.pid}", max(1, width - len(silence)))
    return styled(crop(title + silence, width), "red" if silence else "cyan")


def _silence(liveness: RunLiveness) -> str:
    return f" (silent for {clock(liveness.silent_s)})" if liveness.silent_s > _NOTABLE_SILENCE_S else ""


def _among(reports: Sequence[RunReport], live_runs: Sequence[RunLiveness]) -> list[RunReport]:
    """The reports of the `live_runs`. One seen before it had an id is one that its host began afterwards."""

    def is_of(report: RunReport, liveness: RunLiveness) -> bool:
        status = liveness.status
        if status.run is not None:
            return report.run == status.run
        if report.live:
            return (report.live.pid, report.live.started_us) == (status.pid, status.started_us)
        return report.host == status.host and report.started_us >= status.started_us

    def with_last_status(report: RunReport, liveness: RunLiveness) -> RunReport:
        """Adds a dead run's last status, since another run may have removed its file."""
        return replace(report, live=liveness.status) if report.state == DEAD and not report.live else report

    seen = ((report, next((one for one in live_runs if is_of(report, one)), None)) for report in reports)
    return [with_last_status(report, liveness) for report, liveness in seen if liveness]


def _tell(output: Output, db: PerfDb, reports: Sequence[RunReport], nothing: str) -> None:
    with suppress(PipeClosed):  # the status must still tell how the runs went
        lines = [line for report in reports for line in _ending(report, db)] or [nothing]
        output.result({"db": str(db.path), "runs": [report.to_json() for report in reports]}, lines)


def _ending(report: RunReport, db: PerfDb) -> Iterator[str]:
    took = "" if report.seconds is None else f" after {clock(report.seconds)}"
    counts = ", ".join(f"{amount:,} {name}" for name, amount in report.counts.items() if amount is not None)
    verb = _VERBS.get(report.state, f"ended as {report.state}")
    text = f"The run on {report.host} {verb}{took}{': ' if counts else ''}{counts}."
    yield styled(text, "bold red" if report.state in (DEAD, RunState.FAILED) else "bold")
    if report.live:
        yield from report.live.error.splitlines()
    if report.snapshot:
        yield f"Snapshot: {db.path}@{report.snapshot}"
    if report.state in (DEAD, RunState.INTERRUPTED, RunState.PARTIAL):
        yield "Its saved trials are kept: the same `tune` command resumes from them."


def show_runs(name: str, *, as_json: bool) -> None:
    output, db = Output(as_json), PerfDb.open(name)
    tracker = LivenessTracker(db.path)
    reports = list_runs(db, [] if db.snapshot else tracker.settle(_say_waiting))
    if as_json:
        ranks = rank_lines(db)
        output.array(report.to_json() | {"ranks": ranks.get(report.run or "", [])} for report in reports)
    elif reports:
        headers = ["started", "state", ">time", ">measured", ">reused", ">compiled"]
        output.lines(table(headers, list(map(_row, reports)), output.width))
    else:
        warn(f"note: {name} has no runs.")
    warn_of([*tracker.damaged.values(), *db.damage])


def _say_waiting(liveness: RunLiveness) -> None:
    warn(f"note: the run on {liveness.status.host} is silent. Waiting up to {DEAD_AFTER_S:g} s for a sign of life.")


def _row(report: RunReport) -> Row:
    started = report.started
    cells = [
        f"{started.astimezone():%Y-%m-%d %H:%M:%S}" if started and 1 < started.year < 9999 else MISSING,
        report.state,
        MISSING if report.seconds is None else clock(report.seconds),
        *(MISSING if amount is None else f"{amount:,}" for amount in report.counts.values()),
    ]
    name = f"snapshot {report.snapshot}" if report.snapshot else f"run {report.run}" if report.run else ""
    what = f"{', '.join(report.operations)} on {report.host}".strip()
    label = f"label {report.label}" if report.label else ""
    return Row(
        cells, ["; ".join(filter(None, (what, label, name))), *(report.live.error.splitlines() if report.live else ())]
    )
