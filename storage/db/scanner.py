"""Reads each row of a perf-db's folder once, while writers add files and replace small ones by larger ones."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from warptune.storage.db.files import NAME, DataFile, FileDamaged, FileGone, Piece, describe, reading
from warptune.storage.db.row_groups import GroupReader
from warptune.storage.db.schema import STREAMS, Stream
from warptune.storage.db.spans import Span, Spans
from warptune.storage.fileio import reason
from warptune.tasks.core.errors import StorageError

_LISTING_TRIES = 20
_BATCH_ROWS = 16_384


def held_by(files: Sequence[DataFile]) -> Spans:
    return Spans(span for file in files for span in file.spans)


class Scanner:
    """Lists and reads a perf-db's files, and caches their footers, which never change. For one thread at a time."""

    def __init__(self, path: Path, damage: list[str]) -> None:
        self.path = path
        self._damage = damage
        self._described: dict[tuple[str, str], DataFile | None] = {}  # None if it is damaged
        self._verified: set[Path] = set()

    def report(self, message: str) -> None:
        if message not in self._damage:
            self._damage.append(message)

    def names(self, folder: str) -> list[str]:
        """Lists a folder until two listings agree: one can miss both a file that goes and its replacement."""
        seen = self._list(folder)
        for _ in range(_LISTING_TRIES):
            earlier, seen = seen, self._list(folder)
            if seen == earlier:
                break
        return sorted(seen | earlier)

    def files(self, stream: Stream) -> list[DataFile]:
        """A stream's files that are not known to be damaged. Several may hold the same row."""
        while True:
            try:
                found = [self._describe(stream, name) for name in self.names(stream.table)]
            except FileGone:
                continue
            return [file for file in found if file]

    def trust(self, path: Path) -> None:
        """Marks a file whose hash has just been checked as verified."""
        self._verified.add(path)

    def is_whole(self, stream: Stream, file: DataFile) -> bool:
        try:
            with reading(file.path, verify=file.path not in self._verified):
                self._verified.add(file.path)
        except FileDamaged as damage:
            self._mark_damaged(stream, file, damage)
            return False
        except FileGone:
            return False
        return True

    def scan(
        self,
        stream: Stream,
        files: Sequence[DataFile],
        wanted: Spans,
        columns: Sequence[str] | None = None,
        coded: Sequence[str] = (),
    ) -> Iterator[Piece]:
        """The readable part of `wanted`, in order of id. Columns in `coded` stay dictionary-encoded."""
        holders = _by_run(files)
        readers: dict[DataFile, GroupReader] = {}
        for run, first, last in wanted:
            while holder := _next_holder(holders[run], first, last):
                span, file = holder
                readers = {held: one for held, one in readers.items() if held is file or one.last_run > run}
                try:
                    if file not in readers:
                        readers[file] = GroupReader(file, columns, coded, verify=file.path not in self._verified)
                        self._verified.add(file.path)
                    for piece in readers[file].pieces(span):
                        yield piece
                        first = piece.span.last + 1
                except FileGone:
                    holders = _by_run(self.files(stream))
                except FileDamaged as damage:
                    self._mark_damaged(stream, file, damage)
                    holders[run] = [other for other in holders[run] if other[1] is not file]

    def _list(self, folder: str) -> set[str]:
        try:
            names = os.listdir(self.path / folder)
        except FileNotFoundError:  # git and some archivers drop empty folders
            return set()
        except OSError as error:
            raise StorageError(f"cannot read {self.path / folder}: {reason(error)}. Check its permissions.") from None
        return {name for name in names if name.endswith(".parquet") and not name.startswith(".")}

    def _describe(self, stream: Stream, name: str) -> DataFile | None:
        key = stream.name, name
        if key in self._described:
            return self._described[key]
        path, prefix, file = self.path / stream.table / name, name.partition(".")[0], None
        if not NAME.fullmatch(name) or not any(prefix == s.name and s.table == stream.table for s in STREAMS):
            self.report(f"{path} is not named as warptune names its files, so it is left out. Rename or move it.")
        elif prefix == stream.name:
            try:
                file = describe(path)
            except FileDamaged as damage:
                self.report(str(damage))
        self._described[key] = file
        return file

    def _mark_damaged(self, stream: Stream, file: DataFile, damage: FileDamaged) -> None:
        self._described[stream.name, file.path.name] = None
        self.report(str(damage))


def _by_run(files: Sequence[DataFile]) -> defaultdict[str, list[tuple[Span, DataFile]]]:
    holders = defaultdict(list)
    for file in files:
        for span in file.spans:
            holders[span.run].append((span, file))
    return holders


def _next_holder(holders: list[tuple[Span, DataFile]], first: int, last: int) -> tuple[Span, DataFile] | None:
    """The file that starts soonest within `first` to `last`, and then reaches furthest, with its part of that range."""
    parts = [(Span(span.run, max(span.first, first), min(span.last, last)), file) for span, file in holders]
    useful = [part for part in parts if part[0].first <= part[0].last]
    return min(useful, key=lambda part: (part[0].first, -part[0].last), default=None)


def batches(pieces: Iterable[Piece]) -> Iterator[tuple[list[Piece], pa.Table]]:
    """Concatenates small pieces into tables of a row or more, since every call into Arrow has a price."""
    batch: list[Piece] = []
    rows = 0
    for piece in pieces:
        if batch and (rows >= _BATCH_ROWS or piece.table.schema != batch[0].table.schema):
            yield batch, pa.concat_tables(one.table for one in batch)
            batch, rows = [], 0
        if len(piece.table):
            batch.append(piece)
            rows += len(piece.table)
    if batch:
        yield batch, pa.concat_tables(one.table for one in batch)


def matching(table: pa.Table, **values: str | None) -> pa.Table:
    """The rows in which each named column has the given value. None matches any."""
    import pyarrow.compute as pc  # slow to import, and selection does without

    for name, value in values.items():
        if value is not None:
            mask = pc.equal(table[name], pa.scalar(value, pa.string()))  # inferring the type tries imports each time
            table = table if pc.all(mask).as_py() else table.filter(mask)
    return table
