"""The union of perf-dbs. Ids say what the target lacks, so most files are copied without being decoded."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from warptune.storage.files import copy_file, write_pieces
from warptune.storage.perfdb import PerfDb
from warptune.storage.scanning import held_by
from warptune.storage.snapshots import FOLDER, Contents, flatten, list_snapshots, write_snapshot
from warptune.storage.spans import Spans
from warptune.storage.tables import FINALS, RUNS, STREAMS, TRIALS, WRONG, Stream
from warptune.tasks.errors import StorageError
from warptune.tasks.values import digest


@dataclass(frozen=True, slots=True, kw_only=True)
class MergeReport:
    """A duplicate is one that the target, or an earlier source, already had."""

    new_trials: int
    duplicate_trials: int
    new_runs: int
    duplicate_runs: int
    new_finals: int
    duplicate_finals: int
    snapshot: str
    problems: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"problems": list(self.problems)}


@dataclass(frozen=True, slots=True)
class _Source:
    db: PerfDb
    readable: Contents
    rows: Counter[Stream]


def merge(sources: Sequence[str | os.PathLike[str]], target: str | os.PathLike[str]) -> MergeReport:
    """Adds to `target` every row of `sources` that it lacks. If it is cut short, running it again finishes it."""
    if not sources:
        raise StorageError("there is nothing to merge. Give at least one perf-db.")
    checked = [_check(db) for db in [PerfDb.open(source) for source in sources]]
    db = PerfDb.create(target)
    others = [source for source in checked if not source.db.path.samefile(db.path)]
    held = {stream: _whole_part(db, stream, others) for stream in STREAMS}
    known_runs = held[RUNS].runs
    offered, new = Counter[Stream](), Counter[Stream]()
    for source in others:
        offered += source.rows
        for stream in STREAMS:
            added, rows = _transfer(source.db, db, stream, source.readable[stream] - held[stream])
            held[stream] |= added
            new[stream] += rows
        _copy_snapshots(source.db, db)
    if db.problems:  # the sources may have replaced files that were found damaged
        db = PerfDb(db.path)
        for stream in STREAMS:
            _whole_part(db, stream, others)
    new_runs = len(held[RUNS].runs - known_runs)
    return MergeReport(
        new_trials=new[TRIALS] + new[WRONG],
        duplicate_trials=offered[TRIALS] + offered[WRONG] - new[TRIALS] - new[WRONG],
        new_runs=new_runs,
        duplicate_runs=sum(len(source.readable[RUNS].runs) for source in others) - new_runs,
        new_finals=new[FINALS],
        duplicate_finals=offered[FINALS] - new[FINALS],
        snapshot=_snapshot(db),
        problems=tuple(dict.fromkeys(problem for one in (*(s.db for s in checked), db) for problem in one.problems)),
    )


def _check(db: PerfDb) -> _Source:
    """Verifies every file, and counts the rows."""
    readable, rows = {}, Counter[Stream]()
    for stream in reversed(STREAMS):
        spans = []
        for span, table in db.scan(stream, columns=()):
            spans.append(span)
            rows[stream] += len(table)
        readable[stream] = Spans(spans)
    return _Source(db, readable, rows)


def _whole_part(db: PerfDb, stream: Stream, sources: list[_Source]) -> Spans:
    """The ids that the target holds. Where a source could replace a file, that file must prove to be whole."""
    offered = Spans(span for source in sources for span in source.readable[stream])
    files = db.scanner.files(stream)
    return held_by([file for file in files if not file.spans & offered or db.scanner.is_whole(stream, file)])


def _transfer(source: PerfDb, target: PerfDb, stream: Stream, wanted: Spans) -> tuple[Spans, int]:
    files = source.scanner.files(stream)
    added, rest = [], wanted
    for file in sorted(files, key=lambda file: -file.rows):
        if not file.spans - rest and copy_file(file.path, target.path / stream.table):
            added.append(file)
            rest -= file.spans
    pieces = source.scanner.scan(stream, files, rest)
    for _, alike in groupby(pieces, key=lambda piece: (piece.span.run, piece.table.schema)):
        if written := write_pieces(target.path, stream, alike):
            added.append(written)
    if lost := wanted - held_by(added):
        source.scanner.report(
            f"rows of run {min(lost.runs)} went missing from {source.path / stream.table} during the merge. "
            "Run it again."
        )
    return held_by(added), sum(file.rows for file in added)


def _copy_snapshots(source: PerfDb, target: PerfDb) -> None:
    present = set(target.scanner.names(FOLDER))
    for name, paths in list_snapshots(source.path, source.scanner).items():
        for path in paths:
            wanted = source.snapshot in (None, name) and path.name not in present
            if wanted and not copy_file(path, target.path / FOLDER):
                source.scanner.report(f"{path} is damaged or unreadable, so snapshot {name} was not copied.")


def _snapshot(db: PerfDb) -> str:
    """Named after its contents, so that the same union has the same name however it was reached."""
    contents = db.contents()
    name = f"merge-{digest(json.dumps(flatten(contents)))}"
    if name not in db.snapshots():
        write_snapshot(db.path, name, contents)
    return name
