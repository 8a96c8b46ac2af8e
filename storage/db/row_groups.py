"""Reads spans of ids from Parquet row groups. A group that holds many runs is decoded once, not once for each."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from warptune.storage.db.files import DataFile, Piece, reading
from warptune.storage.db.schema import to_numbers, to_values
from warptune.storage.db.spans import Span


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
    """Reads spans of one file, holding one row group and no open file. Raises `FileGone` or `FileDamaged`."""

    def __init__(self, file: DataFile, columns: Sequence[str] | None, coded: Sequence[str], *, verify: bool) -> None:
        self._path, self._coded = file.path, coded
        self._columns = None if columns is None else list(dict.fromkeys([*columns, "seq"]))
        self._group: _Group | None = None
        self.last_run = max(file.spans.runs)
        with reading(file.path, verify=verify) as source:
            self._metadata = pq.read_metadata(source)
            self._bounds = list(_bounds(self._metadata))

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
            read_dictionary=self._coded,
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
