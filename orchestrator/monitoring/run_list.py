"""Every run of a perf-db: what it stored about itself, joined with what its status file says."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from warptune.orchestrator.model.results import line_to_json
from warptune.orchestrator.monitoring.liveness import DEAD, RunLiveness
from warptune.orchestrator.monitoring.status import LiveStatus
from warptune.orchestrator.output.summary import rank_line
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.schema import TRIALS, WRONG, to_values
from warptune.storage.db.spans import Spans
from warptune.storage.queries import timelines
from warptune.storage.queries.selection import SUPERSEDED
from warptune.tasks.core.records import Run, RunState
from warptune.tasks.core.values import grouped

_COUNTS = ("measured", "reused", "compiled")


@dataclass(frozen=True, slots=True, kw_only=True)
class RunReport:
    """One run, as `show --runs` lists it."""

    run: str | None  # None if it has not written to the perf-db
    state: str
    started_us: int
    host: str
    operations: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    snapshot: str | None = None
    label: str | None = None
    totals: Mapping[str, Any] = field(default_factory=dict)  # as stored when it ended
    live: LiveStatus | None = None
    saved: int | None = None  # the measured trials that a dead run left in the perf-db

    @property
    def started(self) -> datetime | None:
        try:
            return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=self.started_us)
        except OverflowError:
            return None

    @property
    def seconds(self) -> float | None:
        return self._figure("wall_s", "elapsed_s")

    @property
    def counts(self) -> dict[str, float | None]:
        counts = {name: self._figure(name, name) for name in _COUNTS}
        return counts if self.saved is None else counts | {"measured": self.saved}

    def to_json(self) -> dict[str, Any]:
        return {
            "run": self.run,
            "state": self.state,
            "started": self.started and self.started.isoformat(timespec="seconds"),
            "seconds": self.seconds,
            "host": self.host,
            "pid": self.live and self.live.pid,
            "operations": list(self.operations),
            "devices": list(self.devices),
            **self.counts,
            "snapshot": self.snapshot,
            "label": self.label,
            "error": (self.live and self.live.error) or None,
            "notes": list(self.live.notes if self.live else ()),
            "progress": self.live and asdict(self.live.progress),
            "global": {name: value for name, value in self.totals.items() if name not in _COUNTS} or None,
        }

    def _figure(self, stored: str, live: str) -> float | None:
        figure = self.totals.get(stored, self.live and getattr(self.live.progress, live))
        return figure if isinstance(figure, int | float) and 0 <= figure < 1e18 else None


def list_runs(db: PerfDb, live_runs: Sequence[RunLiveness]) -> list[RunReport]:
    """Every run, oldest first. Take `live_runs` beforehand: a run stores its end before it removes its status file."""
    records = grouped((record for record in db.runs() if SUPERSEDED not in record.options), lambda record: record.run)
    snapshots = set(db.snapshots())
    reports = {run: _stored(its, run in snapshots, db.snapshot is not None) for run, its in records.items()}
    for liveness in live_runs:
        status = liveness.status
        key = status.run or liveness.path.name
        if key not in reports:
            reports[key] = RunReport(
                run=status.run, state=DEAD, started_us=status.started_us, host=status.host, operations=status.operations
            )
        report = reports[key]
        reports[key] = replace(report, state=liveness.state if report.state == DEAD else report.state, live=status)
    for run, measured in _measured(db, {run for run, one in reports.items() if one.state == DEAD}).items():
        reports[run] = replace(reports[run], saved=measured)
    return sorted(reports.values(), key=lambda report: report.started_us)


def _measured(db: PerfDb, runs: set[str]) -> Counter[str]:
    """How many of the trials that each run saved were measured, and not copied."""
    counts = Counter(dict.fromkeys(runs, 0))
    for stream in (TRIALS, WRONG) if runs else ():
        files, held = db.listing(stream)
        for span, table in db.scanner.scan(stream, files, Spans(one for one in held if one.run in runs), ["copied"]):
            counts[span.run] += to_values(table["copied"]).count(False)
    return counts


def rank_lines(db: PerfDb) -> Mapping[str, list[dict[str, Any]]]:
    """The ranks' lines by run, as `tune --json` gave them."""
    sections: defaultdict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for section in timelines.totals(db):
        if not section.trial:
            sections[section.run, section.rank][section.name] = section.seconds
    lines = defaultdict(list)
    for rank in db.ranks():
        lines[rank.run].append(line_to_json(rank_line(rank, sections[rank.run, rank.rank])))
    return lines


def _stored(records: Sequence[Run], has_snapshot: bool, is_past: bool) -> RunReport:
    """A run's report from its records. In a snapshot, one with no end may only have been running then."""
    first, last = records[0], records[-1]
    operations = [operation for record in records for operation in record.operations]
    return RunReport(
        run=first.run,
        state=DEAD if last.state == RunState.STARTED and not is_past else last.state,
        started_us=first.at_us,
        host=first.host,
        operations=tuple(dict.fromkeys(operation.name for operation in operations)),
        devices=tuple(dict.fromkeys(operation.device for operation in operations)),
        snapshot=first.run if has_snapshot else None,
        label=str(label) if (label := first.options.get("label")) else None,
        totals=last.totals,
    )
