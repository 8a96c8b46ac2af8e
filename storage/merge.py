"""The union of perf-dbs. Ids say what the target lacks, so most files are copied without being decoded."""

import json
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from warptune.storage.db.compaction import tidy, write_files
from warptune.storage.db.files import DataFile, Piece, copy_file
from warptune.storage.db.locations import Location, ObjectPath, is_same
from warptune.storage.db.perfdb import Name, PerfDb
from warptune.storage.db.scanner import held_by
from warptune.storage.db.schema import FINALS, RUNS, STREAMS, TRIALS, WRONG, Stream, stream_of, to_row, to_table
from warptune.storage.db.snapshots import (
    FOLDER,
    Contents,
    ambiguity,
    flatten,
    is_tag,
    list_snapshots,
    overlaps,
    readable_snapshots,
    union,
    write_snapshot,
)
from warptune.storage.db.spans import Span, Spans
from warptune.storage.formats.imported import Imported
from warptune.storage.formats.registry import list_conflicts, read_foreign
from warptune.storage.queries.conflicts import Conflict, conflicts, stale_finals, stale_trials
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.display import Summarised, Summary
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Record
from warptune.tasks.core.values import digest

_PIECE_ROWS = 32_768


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class MergeResult(Summarised):
    """What a merge added. A duplicate is a row that the target, or an earlier source, already had.

    What is stale or in conflict is that of the whole target afterwards, since a source can make the target's rows so.
    """

    new_trials: int
    duplicate_trials: int
    stale_trials: int
    new_runs: int
    duplicate_runs: int
    new_finals: int
    duplicate_finals: int
    stale_finals: int
    conflicts: tuple[Conflict, ...]  # geometries whose winners never met in one final
    import_conflicts: tuple[str, ...]  # results on which other tools' files disagree
    snapshot: str  # of the target afterwards
    notes: tuple[str, ...]
    problems: tuple[str, ...]  # damage, in a source or the target

    def _summary(self) -> Summary:
        rows = [
            [name, *(f"{getattr(self, f'{kind}_{name}'):,}" for kind in ("new", "duplicate"))]
            for name in ("runs", "trials", "finals")
        ]
        amount = len(self.conflicts) + len(self.import_conflicts)
        notes = [f"In conflict: {amount:,}."] * bool(amount)
        return Summary(f"Merged as snapshot {self.snapshot}", ["", ">new", ">already there"], rows, notes=notes)


class _DbSource:
    """A perf-db to merge from. Its files are verified, and its rows counted, when this is made."""

    def __init__(self, db: PerfDb) -> None:
        self.db, self.rows = db, Counter[Stream]()
        self.readable: dict[Stream, Spans] = {}
        # Listed first: one that a live run adds later could name rows that are not copied.
        self._snapshots = list_snapshots(db.path, db.scanner)
        for stream in reversed(STREAMS):
            files, wanted = db.listing(stream)
            if db.pruned[stream] and db.snapshot is None:
                wanted |= held_by(files) & self.tagged[stream]
            spans = []
            for span, table in db.scanner.scan(stream, files, wanted, ()):
                spans.append(span)
                self.rows[stream] += len(table)
            self.readable[stream] = Spans(spans)
        db.report_lost(STREAMS)
        if db.refresh():
            raise StorageError(f"{db.path} was pruned while it was being read. Run the command again.")

    @cached_property
    def tagged(self) -> Contents:
        """The rows of the tags that are copied, which must arrive even if either side has pruned them."""
        tags = [name for name in self._snapshots if is_tag(name) and self.db.snapshot in (None, name)]
        return union(readable_snapshots(path for name in tags for path in self._snapshots[name]))

    def transfer(self, target: PerfDb, stream: Stream, wanted: Spans) -> list[DataFile]:
        files, folder = self.db.scanner.files(stream), target.path / stream.table
        added, rest = [], wanted
        for file in sorted(files, key=lambda file: -file.rows):
            if not file.spans - rest and copy_file(file.path, folder):
                target.scanner.trust(folder / file.path.name)
                added.append(file)
                rest -= file.spans
        added += write_files(target.path, stream, self.db.scanner.scan(stream, files, rest))
        if lost := wanted - held_by(added):
            self.db.scanner.report(
                f"rows of run {min(lost.runs)} went missing from {self.db.path / stream.table} during the merge. "
                "Run it again."
            )
        return added

    def copy_snapshots(self, target: PerfDb) -> None:
        present = list_snapshots(target.path, target.scanner)
        pruned = union([self.db.pruned, target.pruned])
        for name, paths in self._snapshots.items():
            if any(pruned.values()) and not is_tag(name):
                paths = [path for path in paths if not any(overlaps(one, pruned) for one in readable_snapshots([path]))]
            known = present.get(name, [])
            for path in paths if self.db.snapshot in (None, name) else ():
                copy = target.path / FOLDER / path.name
                if copy in known and _readable_contents([copy]):
                    continue
                if not copy_file(path, copy.parent):
                    self.db.scanner.report(f"{path} is damaged or unreadable, so snapshot {name} was not copied.")
                elif known and len(_readable_contents([*known, copy])) > 1:
                    self.db.scanner.report(ambiguity(target.path, name, [*known, copy]))


class _FileSource:
    """Another tool's file, as one run."""

    def __init__(self, imported: Imported) -> None:
        self.notes = imported.notes
        self._records: dict[Stream, list[Record]] = {stream: [] for stream in STREAMS}
        for record in imported.records:
            self._records[stream_of(record)].append(record)
        self.rows = Counter({stream: len(records) for stream, records in self._records.items()})
        self.readable = {
            stream: Spans(Span(imported.run_id, 1, last.seq) for last in records[-1:])
            for stream, records in self._records.items()
        }

    def transfer(self, target: PerfDb, stream: Stream, wanted: Spans) -> list[DataFile]:
        pieces = (piece for span in wanted for piece in _as_pieces(stream, self._records[stream], span))
        return write_files(target.path, stream, pieces)

    def release(self) -> None:
        """Frees the records once they are written, since reviewing the target needs the memory."""
        self._records.clear()


_Source = _DbSource | _FileSource


def merge(sources: Sequence[Name], target: Name) -> MergeResult:
    """Adds to `target` every row of `sources` that it lacks. If it is cut short, running it again finishes it.

    A source is a perf-db, a snapshot of one, or another tool's file.
    """
    if not sources:
        raise StorageError("there is nothing to merge. Give at least one perf-db.")
    checked = list(map(_source, sources))
    db = PerfDb.create(target)
    others = [source for source in checked if isinstance(source, _FileSource) or not is_same(source.db.path, db.path)]
    new, new_runs = _add(others, db)
    if db.damage:  # the sources may have replaced files that were found damaged
        db = PerfDb(db.path)
        for stream in STREAMS:
            _whole_part(db, stream, others)
    snapshot = _snapshot(db)
    tidy(db)
    offered, selection = sum((source.rows for source in others), Counter[Stream]()), Selection(db)
    dbs = [*(source.db for source in checked if isinstance(source, _DbSource)), db]
    skipped = [note for source in checked if isinstance(source, _FileSource) for note in source.notes]
    return MergeResult(
        new_trials=new[TRIALS] + new[WRONG],
        duplicate_trials=offered[TRIALS] + offered[WRONG] - new[TRIALS] - new[WRONG],
        stale_trials=stale_trials(db, selection.operations),
        new_runs=new_runs,
        duplicate_runs=sum(len(source.readable[RUNS].runs) for source in others) - new_runs,
        new_finals=new[FINALS],
        duplicate_finals=offered[FINALS] - new[FINALS],
        stale_finals=stale_finals(selection),
        conflicts=tuple(conflicts(selection)),
        import_conflicts=tuple(list_conflicts(db)),
        snapshot=snapshot,
        notes=(*skipped, *selection.set_aside()),
        problems=tuple(dict.fromkeys(message for one in dbs for message in one.damage)),
    )


def _source(name: Name) -> _Source:
    if not isinstance(name, ObjectPath) and os.path.exists(name) and not os.path.isdir(name):
        return _FileSource(read_foreign(name))
    return _DbSource(PerfDb.open(name))


def _add(sources: list[_Source], db: PerfDb) -> tuple[Counter[Stream], int]:
    """Copies what `db` lacks, and gives the numbers of new rows and of new runs."""
    held = {stream: _whole_part(db, stream, sources) for stream in STREAMS}
    known_runs, new = held[RUNS].runs, Counter[Stream]()
    for source in sources:
        for stream in STREAMS:
            unwanted = db.pruned[stream]
            if unwanted and isinstance(source, _DbSource):
                unwanted -= source.tagged[stream]
            added = source.transfer(db, stream, source.readable[stream] - held[stream] - unwanted)
            held[stream] |= held_by(added)
            new[stream] += sum(file.rows for file in added)
        if isinstance(source, _DbSource):
            source.copy_snapshots(db)
        else:
            source.release()
    return new, len(held[RUNS].runs - known_runs)


def _whole_part(db: PerfDb, stream: Stream, sources: list[_Source]) -> Spans:
    """The ids that the target holds. Where a source could replace a file, that file must prove to be whole."""
    offered = Spans(span for source in sources for span in source.readable[stream])
    files = db.scanner.files(stream)
    return held_by([file for file in files if not file.spans & offered or db.scanner.is_whole(stream, file)])


def _as_pieces(stream: Stream, records: list[Record], span: Span) -> Iterator[Piece]:
    """Turns records into tables, a few at a time, since a row takes several times more memory there."""
    first = span.first
    low, high = (bisect_left(records, seq, key=attrgetter("seq")) for seq in (first, span.last + 1))
    for start in range(low, high, _PIECE_ROWS) or [low]:
        stop = min(start + _PIECE_ROWS, high)
        last = span.last if stop == high else records[stop - 1].seq
        rows = [(*to_row(stream, record), record.run, record.seq) for record in records[start:stop]]
        yield Piece(Span(span.run, first, last), to_table(stream, rows))
        first = last + 1


def _readable_contents(snapshots: list[Location]) -> set[tuple[object, ...]]:
    return {tuple(flatten(contents)) for contents in readable_snapshots(snapshots)}


def _snapshot(db: PerfDb) -> str:
    """Takes a snapshot named by its contents, so that one union has one name however it was reached."""
    contents = db.contents()
    name = f"merge-{digest(json.dumps(flatten(contents)))}"
    if name not in db.snapshots():
        write_snapshot(db.path, name, contents)
    return name
