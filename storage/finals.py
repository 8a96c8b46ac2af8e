"""The finals of a db, held by column. A nightly user has tens of thousands, of which few are wanted whole."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import pyarrow as pa

from warptune.storage.tables import FINALS, to_numbers, to_records, to_values
from warptune.tasks.records import Contestant, Final, score

Contest = tuple[str, str, str, str, str]  # operation, device, geometry, cache, objective

_RECORDS_AT_ONCE = 64


class Rival(NamedTuple):
    """What selection needs of a `Contestant`."""

    solver: str
    build: str
    config: str
    time_us: float
    speedup_low: float
    speedup_high: float
    tied: bool
    energy_uj: float | None

    @property
    def score(self) -> float:
        return score(self.time_us, self.energy_uj)


class Outline(NamedTuple):
    """What selection needs of a `Final`."""

    run: str
    seq: int
    winner: int
    default: int | None
    noise: float
    supersedes: tuple[str, ...]
    host: str
    checked: bool
    flops: float
    bytes: float
    points: float
    batch: "_Batch"
    row: int

    @property
    def id(self) -> str:
        return f"{self.run}:{self.seq}"

    def rivals(self) -> list[Rival]:
        return self.batch.rivals(self.row)

    def winning_build(self) -> tuple[str, str] | None:
        """The winner's solver and build."""
        return self.batch.build(self.row, self.winner)

    def record(self) -> Final:
        return self.batch.record(self.row)


class Finals:
    def __init__(self) -> None:
        self.by_contest: defaultdict[Contest, list[Outline]] = defaultdict(list)

    def add(self, table: pa.Table) -> None:
        table = table.combine_chunks()
        contests = zip(*_columns(table, Final, ("operation", "device", "geometry", "cache", "objective")), strict=True)
        columns = _columns(table, Final, Outline._fields[:-2])
        outlines = map(Outline._make, zip(*columns, repeat(_Batch(table)), range(len(table)), strict=False))
        for contest, outline in zip(contests, outlines, strict=True):
            self.by_contest[contest].append(outline)

    def records(self) -> list[Final]:
        """In order of id."""
        outlines = [outline for finals in self.by_contest.values() for outline in finals]
        return [outline.record() for outline in sorted(outlines, key=lambda outline: outline[:2])]


class _Batch:
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        contestants = table["contestants"].chunk(0)
        self._starts: list[int] = to_numbers(contestants.offsets).tolist()
        self._columns = _columns(pa.Table.from_struct_array(contestants.values), Contestant, Rival._fields)
        self._records: dict[int, list[Final]] = {}

    def rivals(self, row: int) -> list[Rival]:
        part = slice(self._starts[row], self._starts[row + 1])
        return list(map(tuple.__new__, repeat(Rival), zip(*[column[part] for column in self._columns], strict=True)))

    def build(self, row: int, index: int) -> tuple[str, str] | None:
        at = self._starts[row] + index
        return (self._columns[0][at], self._columns[1][at]) if index >= 0 and at < self._starts[row + 1] else None

    def record(self, row: int) -> Final:
        block, place = divmod(row, _RECORDS_AT_ONCE)
        if block not in self._records:
            self._records[block] = to_records(FINALS, self._table.slice(row - place, _RECORDS_AT_ONCE))
        return self._records[block][place]


def _columns(table: pa.Table, record: type[Final | Contestant], names: Sequence[str]) -> list[list[Any]]:
    """The record's default stands in for a column that an older file lacks."""
    present, fields = table.schema.names, record.__dataclass_fields__
    return [to_values(table[name]) if name in present else [fields[name].default] * len(table) for name in names]
