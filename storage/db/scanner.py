"""Reads each row of a perf-db's folder once, while writers add files and replace small ones by larger ones."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from warptune.storage.db.files import NAME, DataFile, FileDamaged, FileGone, Piece, describe, reading
from warptune.storage.db.locations import Location, names_in, reaching
from warptune.storage.db.schema import STREAMS, Stream, to_numbers, to_values
from warptune.storage.db.spans import Span, Spans

_LISTING_TRIES = 20
_BATCH_ROWS = 16_384


def held_by(files: Sequence[DataFile]) -> Spans:
    return Spans(span for file in files for span in file.spans)


class Scanner:
    """Lists and reads a perf-db's files, and caches their footers, which never change. For one thread at a time."""

    def __init__(self, path: Location, damage: list[str]) -> None:
        self.path = path
        self._damage = damage
        self._described: dict[tuple[str, str], DataFile | None] = {}  # None if it is damaged
        self._verified: set[Location] = set()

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

    def trust(self, path: Location) -> None:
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
        with reaching(self.path / folder):
            try:
                names = names_in(self.path / folder)
            except FileNotFoundError:  # git and some archivers drop empty folders
                return set()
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


class _Bounds(NamedTuple):
    group: int
    first_run: str
    last_run: str
    first: int
    last: int


class _Group(NamedTuple):
    bounds: _Bounds
    table: pa.Table
    seq: np.ndarray
    runs: list[str] | None  # None if there is only one


class GroupReader:
    """Reads spans of one file, holding one row group and no open file. Raises `FileGone` or `FileDamaged`.

    A group that holds many runs is decoded once, not once for each.
    """

    def __init__(self, file: DataFile, columns: Sequence[str] | None, coded: Sequence[str], *, verify: bool) -> None:
        self._path, self._coded = file.path, coded
        self._columns = None if columns is None else list(dict.fromkeys([*columns, "seq"]))
        self._group: _Group | None = None
        self.last_run = max(file.spans.runs)
        with reading(file.path, verify=verify) as source:
            self._metadata = pq.read_metadata(source)
            self._bounds = list(_bounds(self._metadata))
            self._names = set(self._metadata.schema.names)

    def pieces(self, span: Span) -> Iterator[Piece]:
        """Yields the pieces that together make up `span`."""
        run, first, last = span
        for bounds in self._bounds:
            if bounds.first_run <= run <= bounds.last_run and bounds.first <= last and bounds.last >= first:
                _, table, seq, runs = self._load(bounds)
                low, high = (bisect_left(runs, run), bisect_right(runs, run)) if runs else (0, len(seq))
                start, stop = (low + seq[low:high].searchsorted([first, last + 1])).tolist()
                if start < stop:
                    yield Piece(Span(run, first, int(seq[stop - 1])), table.slice(start, stop - start))
                    first = int(seq[stop - 1]) + 1
        if first <= last:
            yield Piece(Span(run, first, last), self._no_rows())

    def _load(self, bounds: _Bounds) -> _Group:
        if self._group is None or self._group.bounds != bounds:
            mixed = bounds.first_run != bounds.last_run
            borrowed = ["run"] if mixed and self._columns and "run" not in self._columns else []
            with reading(self._path, verify=False) as source:
                columns = self._columns and self._columns + borrowed
                table = self._open(source).read_row_group(bounds.group, columns, use_threads=False)
                runs = to_values(table["run"]) if mixed else None
                self._group = _Group(bounds, table.drop_columns(borrowed), to_numbers(table["seq"]), runs)
        return self._group

    def _no_rows(self) -> pa.Table:
        if self._group:
            return self._group.table.slice(0, 0)
        with reading(self._path, verify=False) as source:
            return self._open(source).read_row_groups([], self._columns, use_threads=False)

    def _open(self, source: pa.NativeFile) -> pq.ParquetFile:
        return pq.ParquetFile(
            source,
            metadata=self._metadata,
            read_dictionary=[name for name in self._coded if name in self._names],  # an older file lacks some
            page_checksum_verification=True,
            pre_buffer=False,
        )


def _bounds(metadata: pq.FileMetaData) -> Iterator[_Bounds]:
    paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        if group.num_rows:
            run, seq = (group.column(paths.index(name)).statistics for name in ("run", "seq"))
            yield _Bounds(index, run.min, run.max, seq.min, seq.max)


def map_rows(table: pa.Table, names: Sequence[str], function: Callable[..., int]) -> np.ndarray:
    """Applies `function` to each row's values in dictionary-encoded columns, calling it once per combination."""
    columns = [table[name].chunk(0) for name in names]
    codes = [to_numbers(column.indices) for column in columns]
    combined = np.ravel_multi_index(codes, [len(column.dictionary) for column in columns])
    _, first, inverse = np.unique(combined, return_index=True, return_inverse=True)
    words = [column.dictionary.to_pylist() for column in columns]
    values = ([word[code] for code in some[first].tolist()] for word, some in zip(words, codes, strict=True))
    return np.array(list(map(function, *values)))[inverse]
