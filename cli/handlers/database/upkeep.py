"""Runs `merge` and the commands under `db`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from warptune.cli.handlers.database.opening import collect_rarely, on_perf_dbs, opened
from warptune.cli.terminal.layout import INDENT, columns
from warptune.cli.terminal.output import Exit, Output, warn_of
from warptune.database.merging import merge
from warptune.storage.db.compaction import compact
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.snapshots import describe_snapshots
from warptune.storage.db.verify import verify
from warptune.storage.merge import MergeResult
from warptune.storage.pruning import PruneReport, prune
from warptune.storage.queries.conflicts import Conflict
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.formatting import MISSING, choice, count, microjoules, microseconds
from warptune.tasks.core.values import as_text

_CONFLICTS_LISTED, _TAGS_LISTED = 20, 5


def run_merge(sources: Sequence[str], target: str, *, as_json: bool) -> None:
    output = Output(as_json)
    with on_perf_dbs():
        report = merge(sources, target)
    lines = [f"Merged {count(len(sources), 'source')} into {target}.", *_merge_lines(report, target)]
    output.result(asdict(report), lines)


def _merge_lines(report: MergeResult, target: str) -> Iterator[str]:
    yield f"  runs:   {report.new_runs:,} new, {report.duplicate_runs:,} already there"
    yield f"  trials: {report.new_trials:,} new, {report.duplicate_trials:,} already there"
    yield f"  finals: {report.new_finals:,} new, {report.duplicate_finals:,} already there"
    yield f"Stale in {target}: {count(report.stale_trials, 'trial')} and {count(report.stale_finals, 'final')}."
    listed = [*map(_conflict, report.conflicts), *([f"  {line}"] for line in report.import_conflicts)]
    yield f"In conflict: {len(listed):,}."
    for lines in listed[:_CONFLICTS_LISTED]:
        yield from lines
    if len(listed) > _CONFLICTS_LISTED:
        yield f"  ... and {len(listed) - _CONFLICTS_LISTED:,} more, which --json lists"
    yield f"Snapshot: {target}@{report.snapshot}"


def _conflict(conflict: Conflict) -> list[str]:
    selected = choice(conflict.solver, conflict.config or {}) if conflict.solver else "nothing"
    lines = [f"  {conflict.operation} on {conflict.device}, {as_text(conflict.geometry)}: selected {selected}"]
    for one in conflict.winners:
        origin = f"run {one.run}" + (f" on {one.host}" if one.host else "")
        wrong = ", but proved wrong" if one.wrong else ""
        score = microjoules(one.energy_uj) if one.energy_uj else microseconds(one.time_us)
        lines.append(f"{INDENT}{choice(one.solver, one.config)} won at {score} in {origin}{wrong}")
    return lines


def run_snapshots(name: str, *, as_json: bool) -> None:
    output = Output(as_json)
    with opened(name) as db:
        found = [one for one in describe_snapshots(db.path, db.scanner) if db.snapshot in (None, one.name)]
    if as_json:
        output.array(one._asdict() for one in found)
    else:
        rows = [[one.name, one.taken_at, MISSING if one.runs is None else f"{one.runs:,}"] for one in found]
        output.lines(columns(["snapshot", "taken", ">runs"], rows))


def run_tag(name: str, label: str, *, as_json: bool) -> None:
    output = Output(as_json)
    with opened(name) as db:
        db.tag(label)
    output.result({"snapshot": label, "problems": db.damage}, [f"Snapshot: {db.path}@{label}"])


def run_untag(name: str, label: str, *, as_json: bool) -> None:
    output = Output(as_json)
    with opened(name) as db:
        _whole(db, "untag").untag(label)
    output.result({"snapshot": label, "problems": db.damage}, [f"Removed the tag {label} from {db.path}."])


def run_verify(name: str, *, as_json: bool) -> Exit:
    output = Output(as_json)
    report = verify(_whole(PerfDb.open(name), "verify"))
    rows = ", ".join(f"{amount:,} in {table}" for table, amount in report.rows.items())
    lines = [f"Read {count(report.files, 'file')} and {count(report.snapshots, 'snapshot')}. Rows: {rows}."]
    if report.unfinished_writes:
        lines.append(f"Ignored {count(report.unfinished_writes, 'unfinished write')}.")
    verdict = f"Found {count(len(report.problems), 'problem')}." if report.problems else "No damage found."
    output.result(asdict(report), [*lines, *report.problems, verdict])
    return Exit.FAILED if report.problems else Exit.DONE


def run_compact(name: str, *, as_json: bool) -> None:
    output = Output(as_json)
    with opened(name) as db:
        report = compact(_whole(db, "compact"))
    dropped = f"{count(report.repeated_rows, 'repeated row')} and {count(report.unfinished_writes, 'unfinished write')}"
    line = f"{count(report.files_before, 'file')} became {report.files_after:,}. Dropped {dropped}."
    output.result(asdict(report) | {"problems": db.damage}, [line])


def run_prune(name: str, keep: int, *, dry_run: bool, as_json: bool) -> None:
    from warptune.orchestrator.monitoring.liveness import LivenessTracker

    output, db = Output(as_json), _whole(PerfDb.open(name), "prune")
    if keep < 1:
        raise OptionError(f"--keep must be 1 or more, not {keep}.")
    collect_rarely()
    tracker = LivenessTracker(db.path)

    def running() -> list[str | None]:
        return [one.status.run for one in tracker.settle(lambda _: None) if one.may_be_running]

    report = prune(db, keep, dry_run=dry_run, running=running)
    warn_of(db.damage)
    output.result(asdict(report) | {"problems": db.damage}, _prune_lines(report, db, dry_run))


def _prune_lines(report: PruneReport, db: PerfDb, dry_run: bool) -> Iterator[str]:
    rows = f"{count(report.runs, 'run')}, {count(report.trials, 'trial')}, {count(report.finals, 'final')}"
    drop, keep = ("Would drop", "keep") if dry_run else ("Dropped", "kept")
    snapshots = count(report.snapshots, "untagged snapshot")
    yield f"{drop} {rows} and {snapshots}, and {keep} {count(report.runs_kept, 'run')}."
    if report.tags:
        names = ", ".join(report.tags[:_TAGS_LISTED]) + ", ..." * (len(report.tags) > _TAGS_LISTED)
        yield f"Rows stay on disk for {count(len(report.tags), 'tag')} ({names}), until `db untag` and a prune."
    if not (report.deleted or dry_run):
        yield "A run is going on, so the next prune frees the space."
    if report.snapshot:
        yield f"Snapshot: {db.path}@{report.snapshot}"


def _whole(db: PerfDb, command: str) -> PerfDb:
    if db.snapshot is not None:
        raise OptionError(f"`db {command}` works on a whole perf-db, not on a snapshot. Give {db.path}.")
    return db
