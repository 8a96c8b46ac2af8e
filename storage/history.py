"""What earlier runs measured, held by column so that a million trials are quick to load and small."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from warptune.storage.perfdb import PerfDb
from warptune.storage.scanning import matching
from warptune.storage.spans import Span, Spans
from warptune.storage.tables import TRIALS, WRONG, Stream, to_values
from warptune.tasks.errors import StorageError
from warptune.tasks.records import Trial


class PastTrial(NamedTuple):
    solver: str
    build: str
    config: str
    status: str
    time_us: float | None
    executable: str
    timeout_s: float | None
    run: str
    row: int  # for `History.trial`


_KEPT = list(PastTrial._fields[:-2])
_FIXED = ["operation", "device", "cache"]
_REST = [name for name in TRIALS.schema.names if name not in (*_KEPT, *_FIXED)]
_CODED = [field.name for field in TRIALS.schema if field.type == pa.string() and field.name != "executable"]
_ROWS_PER_CHUNK = 1 << 32


@dataclass(slots=True)
class _Chunk:
    """Trials of one run, sorted by geometry and then by `seq`."""

    stream: Stream
    span: Span
    table: pa.Table
    rest: pa.Table | None = None  # the other columns, in the same order, once a whole record is asked for


class History:
    """The trials of one operation, device and cache mode that the db held when this was made."""

    def __init__(self, db: PerfDb, operation: str, device: str, cache: str) -> None:
        self._db = db
        self._fixed = {"operation": operation, "device": device, "cache": cache}
        self._chunks: list[_Chunk] = []
        self._places: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)  # chunk, start, stop
        for stream in (TRIALS, WRONG):
            for span, table in db.scan(stream, [*_KEPT, *_FIXED, "geometry"], _CODED, operation, device):
                if len(table := matching(table, cache=cache)):
                    self._keep(stream, span, table)
        self._started_us = {run.run: run.at_us for run in reversed(db.runs())}

    def geometries(self) -> list[str]:
        return sorted(self._places)

    def past(self, geometry_key: str) -> list[PastTrial]:
        """Oldest first, whatever their build."""
        places = self._places.get(geometry_key)
        if not places:
            return []
        table = pa.concat_tables(self._chunks[index].table[start:stop] for index, start, stop in places)
        runs, rows = [], list[int]()
        for index, start, stop in places:
            runs += [self._chunks[index].span.run] * (stop - start)
            rows += range(index * _ROWS_PER_CHUNK + start, index * _ROWS_PER_CHUNK + stop)
        plain = pa.schema(TRIALS.schema.field(name) for name in table.schema.names)
        table = table.cast(plain).combine_chunks()
        trials = list(map(PastTrial._make, zip(*(to_values(table[name]) for name in _KEPT), runs, rows, strict=True)))
        ages = [
            (self._started_us.get(run, 0), run, seq) for run, seq in zip(runs, to_values(table["seq"]), strict=True)
        ]
        return [trials[index] for index in sorted(range(len(trials)), key=ages.__getitem__)]

    def trial(self, row: int) -> Trial:
        index, position = divmod(row, _ROWS_PER_CHUNK)
        chunk = self._chunks[index]
        if chunk.rest is None:
            chunk.rest = self._read_rest(chunk)
        values = self._fixed | chunk.table[position : position + 1].to_pylist()[0]
        values |= chunk.rest[position : position + 1].to_pylist()[0]
        return Trial(**values | {"samples_us": tuple(values["samples_us"])})

    def _keep(self, stream: Stream, span: Span, table: pa.Table) -> None:
        geometry = table["geometry"].combine_chunks()
        codes = geometry.indices.to_numpy()
        order = np.argsort(codes, kind="stable")
        present, starts = np.unique(codes[order], return_index=True)
        stops = [*starts[1:].tolist(), len(codes)]
        for key, start, stop in zip(geometry.dictionary.take(present).to_pylist(), starts.tolist(), stops, strict=True):
            self._places[key].append((len(self._chunks), start, stop))
        self._chunks.append(_Chunk(stream, span, table.select([*_KEPT, "seq"]).take(order)))

    def _read_rest(self, chunk: _Chunk) -> pa.Table:
        """By id and not by file, since the files may have been joined since."""
        files, wanted = self._db.scanner.files(chunk.stream), Spans([chunk.span])
        pieces = list(self._db.scanner.scan(chunk.stream, files, wanted, _REST, _CODED))
        if wanted - Spans(span for span, _ in pieces):
            raise StorageError(
                f"trials of run {chunk.span.run} went missing from {self._db.path} while it was in use. "
                "Restore its files from a copy, or run the command again to measure them afresh."
            )
        table = pa.concat_tables(table for _, table in pieces)
        return table.take(np.searchsorted(table["seq"].to_numpy(), chunk.table["seq"].to_numpy()))
