"""Reads all of a perf-db, to find damage before anything depends on it."""

from dataclasses import dataclass

from warptune.storage.db.compaction import unfinished_writes
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import held_by
from warptune.storage.db.schema import STREAMS, Stream
from warptune.storage.db.snapshots import Contents, ambiguity, flatten, is_tag, list_snapshots, readable_snapshots
from warptune.storage.db.spans import Spans


@dataclass(frozen=True, slots=True, kw_only=True)
class VerifyReport:
    """What `verify` read, and the damage that it found."""

    files: int
    rows: dict[str, int]  # that can be read, by table
    snapshots: int
    unfinished_writes: int
    problems: tuple[str, ...]


def verify(db: PerfDb) -> VerifyReport:
    """Checks each file's hash, and that every snapshot's rows are still there. Writes nothing."""
    # Snapshots come first: one that a live run adds later could name rows that were not yet listed.
    snapshots = _read_snapshots(db)
    rows = dict.fromkeys(sorted({stream.table for stream in STREAMS}), 0)
    files = 0
    for stream in STREAMS:
        listed = db.scanner.files(stream)
        files += len(listed)
        for file in listed:
            db.scanner.is_whole(stream, file)
        listed, spans = db.scanner.files(stream), []
        for span, table in db.scanner.scan(stream, listed, held_by(listed)):
            spans.append(span)
            rows[stream.table] += len(table)
        db.refresh()
        _report_missing(db, stream, Spans(spans), snapshots)
    return VerifyReport(
        files=files,
        rows=rows,
        snapshots=len(snapshots),
        unfinished_writes=len(unfinished_writes(db)),
        problems=tuple(db.damage),
    )


def _read_snapshots(db: PerfDb) -> dict[str, Contents]:
    snapshots: dict[str, Contents] = {}
    for name, paths in list_snapshots(db.path, db.scanner).items():
        for contents in readable_snapshots(paths, db.scanner):
            if flatten(snapshots.setdefault(name, contents)) != flatten(contents):
                db.scanner.report(ambiguity(db.path, name, paths))
    return snapshots


def _report_missing(db: PerfDb, stream: Stream, held: Spans, snapshots: dict[str, Contents]) -> None:
    first_lacking: dict[str, str] = {}
    for name, contents in snapshots.items():
        lacking = contents[stream] - held
        for run in (lacking if is_tag(name) else lacking - db.pruned[stream]).runs:
            first_lacking.setdefault(run, name)
    for run, name in sorted(first_lacking.items()):
        db.scanner.report(
            f"{db.path / stream.table} lacks rows of run {run}, which snapshot {name} has: a file is missing or "
            "damaged. Merge a good copy into this perf-db."
        )
