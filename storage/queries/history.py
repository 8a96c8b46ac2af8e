"""What earlier runs measured, held by column so that a million trials are quick to load and small."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from warptune.storage.db.files import Piece
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import batches, matching
from warptune.storage.db.schema import TRIALS, WRONG, Stream, to_values
from warptune.storage.db.spans import Spans
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Objective, Trial, score


class PastTrial(NamedTuple):
    """What resuming and the search need of an earlier run's `Trial`."""

    solver: str
    build: str
    config: str
    status: str
    time_us: float | None
    executable: str
    timeout_s: float | None
    energy_uj: float | None
    error: float | None
    run: str
    row: int  # for `History.trial`

    @property
    def score(self) -> float | None:
        return self.time_us and score(self.time_us, self.energy_uj)


_KEPT = list(PastTrial._fields[:-2])
_FIXED = ["operation", "device", "cache", "objective"]
_REST = [name for name in TRIALS.schema.names if name not in (*_KEPT, *_FIXED, "run", "seq")]
_CODED = [
    field.name for field in TRIALS.schema if field.type == pa.string() and field.name not in ("executable", "run")
]
_PLAIN = pa.schema([*(TRIALS.schema.field(name) for name in (*_KEPT, "run", "seq")), ("place", pa.int32())])
_ROWS_PER_CHUNK = 1 << 32


@dataclass(slots=True)
class _Chunk:
    """Trials sorted by geometry and then by id."""

    stream: Stream
    spans: Spans
    table: pa.Table  # `place` is a row's position among all those of `spans`
    rest: pa.Table | None = None  # the other columns, in the same order, once a whole record is asked for


class History:
    """The trials of one operation, device, cache mode and objective that the db held when this was made."""

    def __init__(self, db: PerfDb, operation: str, device: str, cache: str, objective: str = Objective.TIME) -> None:
        self._db = db
        self._fixed = {"operation": operation, "device": device, "cache": cache, "objective": objective}
        self._chunks: list[_Chunk] = []
        self._places: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)  # chunk, start, stop
        for stream in (TRIALS, WRONG):
            for pieces, table in batches(db.scan(stream, [*_KEPT, *_FIXED, "geometry"], _CODED, operation, device)):
                self._keep(stream, pieces, table)
        self._started_us = {run.run: run.at_us for run in reversed(db.runs())}

    def geometries(self) -> list[str]:
        return sorted(self._places)

    def past(self, geometry_key: str) -> list[PastTrial]:
        """A geometry's trials, oldest first, whatever their build."""
        places = self._places.get(geometry_key)
        if not places:
            return []
        table = pa.concat_tables(self._chunks[index].table[start:stop] for index, start, stop in places)
        table = table.cast(_PLAIN).combine_chunks()
        rows = [index * _ROWS_PER_CHUNK + row for index, start, stop in places for row in range(start, stop)]
        columns = [to_values(table[name]) for name in (*_KEPT, "run")]
        trials = list(map(PastTrial._make, zip(*columns, rows, strict=True)))
        ages = [
            (self._started_us.get(run, 0), run, seq)
            for run, seq in zip(columns[-1], to_values(table["seq"]), strict=True)
        ]
        return [trials[index] for index in sorted(range(len(trials)), key=ages.__getitem__)]

    def trial(self, row: int) -> Trial:
        index, position = divmod(row, _ROWS_PER_CHUNK)
        chunk = self._chunks[index]
        if chunk.rest is None:
            chunk.rest = self._read_rest(chunk)
        values = self._fixed | chunk.table[position : position + 1].to_pylist()[0]
        del values["place"]
        values |= chunk.rest[position : position + 1].to_pylist()[0]
        values["samples_us"] = tuple(values["samples_us"])
        return Trial(**{name: value for name, value in values.items() if value is not None})

    def _keep(self, stream: Stream, pieces: list[Piece], table: pa.Table) -> None:
        runs = np.repeat(np.arange(len(pieces), dtype=np.int32), [len(piece.table) for piece in pieces])
        names = pa.array([piece.span.run for piece in pieces], pa.string())
        table = table.append_column("run", pa.DictionaryArray.from_arrays(runs, names))
        if "error" not in table.schema.names:  # older files lack it
            table = table.append_column("error", pa.nulls(len(table), pa.float64()))
        table = table.append_column("place", pa.array(np.arange(len(table), dtype=np.int32)))
        if not len(table := matching(table.combine_chunks(), **self._fixed)):
            return
        geometry = table["geometry"].combine_chunks()
        codes = geometry.indices.to_numpy()
        order = np.argsort(codes, kind="stable")
        present, starts = np.unique(codes[order], return_index=True)
        stops = [*starts[1:].tolist(), len(codes)]
        for key, start, stop in zip(geometry.dictionary.take(present).to_pylist(), starts.tolist(), stops, strict=True):
            self._places[key].append((len(self._chunks), start, stop))
        spans = Spans(piece.span for piece in pieces)
        self._chunks.append(_Chunk(stream, spans, table.select([*_KEPT, "run", "seq", "place"]).take(order)))

    def _read_rest(self, chunk: _Chunk) -> pa.Table:
        """Reads a chunk's other columns, by id and not by file, since files may have been compacted meanwhile."""
        files, wanted = self._db.scanner.files(chunk.stream), chunk.spans
        pieces = list(self._db.scanner.scan(chunk.stream, files, wanted, _REST, _CODED))
        if lost := wanted - Spans(span for span, _ in pieces):
            raise StorageError(
                f"trials of run {min(lost.runs)} went missing from {self._db.path} while it was in use. "
                "Restore its files from a copy, or run the command again to measure them afresh."
            )
        table = pa.concat_tables([table for _, table in pieces], promote_options="default")
        return table.take(chunk.table["place"])
