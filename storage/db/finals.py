"""The finals of a db, held by column. A nightly user has tens of thousands, of which few are wanted whole."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import pyarrow as pa

from warptune.storage.db.schema import FINALS, to_numbers, to_records, to_values
from warptune.tasks.core.records import Contestant, Entry, Final, score
from warptune.tasks.core.values import as_key

_RECORDS_AT_ONCE = 64


class Contest(NamedTuple):
    """What a final is held for. Only finals of one contest can be compared."""

    operation: str
    device: str
    geometry: str  # its key
    cache: str
    objective: str

    @classmethod
    def of(cls, entry: Entry) -> "Contest":
        return cls(entry.operation, entry.device, as_key(entry.geometry), entry.cache, entry.objective)

    @property
    def subject(self) -> tuple[str, str]:
        return self.operation, self.device

    @property
    def place(self) -> tuple[str, str, str]:
        return self.operation, self.device, self.geometry


class ContestantSummary(NamedTuple):
    """What selection needs of a `Contestant`."""

    solver: str
    build: str
    config: str
    time_us: float
    speedup_low: float
    speedup_high: float
    tied: bool
    energy_uj: float | None
    error: float | None
    error_eps: float | None

    @property
    def score(self) -> float:
        return score(self.time_us, self.energy_uj)


class FinalSummary(NamedTuple):
    """What selection needs of a `Final`."""

    run: str
    seq: int
    winner: int
    default: int | None
    noise: float
    supersedes: tuple[str, ...]
    host: str
    checked: bool
    reference_fault: str
    max_error: float | None
    flops: float
    bytes: float
    points: float
    throttle: str
    weight: float
    batch: "_Batch"
    row: int

    @property
    def id(self) -> str:
        return f"{self.run}:{self.seq}"

    def contestants(self) -> list[ContestantSummary]:
        return self.batch.contestants(self.row)

    def winning_build(self) -> tuple[str, str] | None:
        """The winner's solver and build."""
        return self.batch.build(self.row, self.winner)

    def record(self) -> Final:
        return self.batch.record(self.row)


def summarise(table: pa.Table) -> Iterator[tuple[Contest, FinalSummary]]:
    """Gives the contest and the summary of each final in a table."""
    table = table.combine_chunks()
    contests = map(Contest._make, zip(*_columns(table, Final, Contest._fields), strict=True))
    columns = _columns(table, Final, FinalSummary._fields[:-2])
    summaries = map(FinalSummary._make, zip(*columns, repeat(_Batch(table)), range(len(table)), strict=False))
    return zip(contests, summaries, strict=True)


class _Batch:
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        contestants = table["contestants"].chunk(0)
        self._starts: list[int] = to_numbers(contestants.offsets).tolist()
        self._columns = _columns(pa.Table.from_struct_array(contestants.values), Contestant, ContestantSummary._fields)
        self._records: dict[int, list[Final]] = {}

    def contestants(self, row: int) -> list[ContestantSummary]:
        part = slice(self._starts[row], self._starts[row + 1])
        return list(
            map(tuple.__new__, repeat(ContestantSummary), zip(*[column[part] for column in self._columns], strict=True))
        )

    def build(self, row: int, index: int) -> tuple[str, str] | None:
        at = self._starts[row] + index
        return (self._columns[0][at], self._columns[1][at]) if index >= 0 and at < self._starts[row + 1] else None

    def record(self, row: int) -> Final:
        block, place = divmod(row, _RECORDS_AT_ONCE)
        if block not in self._records:
            self._records[block] = to_records(FINALS, self._table.slice(row - place, _RECORDS_AT_ONCE))
        return self._records[block][place]


def _columns(table: pa.Table, record: type[Final | Contestant], names: Sequence[str]) -> list[list[Any]]:
    """The named columns as lists. The record's default stands in for one that an older file lacks."""
    present, fields = table.schema.names, record.__dataclass_fields__
    return [to_values(table[name]) if name in present else [fields[name].default] * len(table) for name in names]
