"""The columns of each table, and how records become rows and back.

Columns may be added, never changed or removed: a record's default stands in for one that an older file lacks.
So a new column takes a field with a default in `tasks/core/records.py`, one line here, and its name in docs/perf-db.md.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import (
    Contestant,
    Final,
    OperationRecord,
    RankSummary,
    Record,
    Run,
    Section,
    Status,
    Trial,
)

RowValues = tuple[Any, ...]

_TEXT, _REAL, _SMALL, _WHOLE, _FLAG = pa.string(), pa.float64(), pa.int32(), pa.int64(), pa.bool_()
_REALS = pa.list_(_REAL)


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns | {"run": _TEXT, "seq": _WHOLE})


_RUN = _schema(state=_TEXT, at_us=_WHOLE, host=_TEXT, version=_TEXT, options=_TEXT, operations=_TEXT, totals=_TEXT)
_TRIAL = _schema(
    operation=_TEXT,
    device=_TEXT,
    geometry=_TEXT,
    solver=_TEXT,
    build=_TEXT,
    config=_TEXT,
    cache=_TEXT,
    status=_TEXT,
    time_us=_REAL,
    samples_us=_REALS,
    detail=_TEXT,
    rank=_SMALL,
    host=_TEXT,
    toolchain=_TEXT,
    executable=_TEXT,
    copied=_FLAG,
    timeout_s=_REAL,
    clock_mhz=_SMALL,
    temperature_c=_SMALL,
    throttle=_TEXT,
    checked=_FLAG,
    objective=_TEXT,
    energy_uj=_REAL,
    registers=_SMALL,
    spill_bytes=_WHOLE,
    shared_bytes=_WHOLE,
)
_CONTESTANT = {
    "solver": _TEXT,
    "build": _TEXT,
    "config": _TEXT,
    "executable": _TEXT,
    "time_us": _REAL,
    "samples_us": _REALS,
    "speedup": _REAL,
    "speedup_low": _REAL,
    "speedup_high": _REAL,
    "tied": _FLAG,
    "energy_uj": _REAL,
    "samples_uj": _REALS,
}
_FINAL = _schema(
    operation=_TEXT,
    device=_TEXT,
    geometry=_TEXT,
    cache=_TEXT,
    contestants=pa.list_(pa.struct(_CONTESTANT)),
    winner=_SMALL,
    default=_SMALL,
    noise=_REAL,
    flops=_REAL,
    bytes=_REAL,
    points=_REAL,
    supersedes=pa.list_(_TEXT),
    search=_TEXT,
    rank=_SMALL,
    host=_TEXT,
    checked=_FLAG,
    objective=_TEXT,
)
_RANK = _schema(
    rank=_SMALL,
    host=_TEXT,
    device=_TEXT,
    slot=_TEXT,
    trials=_WHOLE,
    finals=_WHOLE,
    restarts=_WHOLE,
    wall_s=_REAL,
    busy_s=_REAL,
    kernel_s=_REAL,
    flops=_REAL,
    bytes=_REAL,
    points=_REAL,
    detail=_TEXT,
)
_SECTION = _schema(
    rank=_SMALL,
    name=_TEXT,
    seconds=_REAL,
    start_s=_REAL,
    trial=_TEXT,
    host=_TEXT,
    flops=_REAL,
    bytes=_REAL,
    points=_REAL,
    shape=pa.list_(_WHOLE),
)


@dataclass(frozen=True, slots=True, eq=False)
class Stream:
    """The files of a table that share a prefix. Wrong results have their own, so that selection reads no others."""

    name: str
    table: str
    record: type[Record]
    schema: pa.Schema


RUNS = Stream("runs", "runs", Run, _RUN)
WRONG = Stream("wrong", "trials", Trial, _TRIAL)
TRIALS = Stream("trials", "trials", Trial, _TRIAL)
FINALS = Stream("finals", "finals", Final, _FINAL)
RANKS = Stream("ranks", "ranks", RankSummary, _RANK)
SECTIONS = Stream("sections", "sections", Section, _SECTION)

# Written in this order and listed in reverse, so that no row is ever seen without those that it rests on.
STREAMS = (RUNS, WRONG, TRIALS, FINALS, RANKS, SECTIONS)

_STREAM_OF = {stream.record: stream for stream in STREAMS if stream is not WRONG}
_VALUES_OF = {stream: attrgetter(*stream.schema.names[:-2]) for stream in STREAMS}
_contestant_values = attrgetter(*_CONTESTANT)


def stream_of(record: Record) -> Stream:
    return WRONG if isinstance(record, Trial) and record.status == Status.WRONG_RESULT else _STREAM_OF[type(record)]


def to_row(stream: Stream, record: Record) -> RowValues:
    """The values of all columns but the last two, `run` and `seq`."""
    row: RowValues = _VALUES_OF[stream](record)
    if stream is RUNS or stream is FINALS:
        return tuple(
            _ENCODE[name](value) if name in _ENCODE else value
            for name, value in zip(stream.schema.names, row, strict=False)
        )
    return row


def to_table(stream: Stream, rows: Sequence[RowValues]) -> pa.Table:
    # One call for all columns: each call into Arrow waits for the GIL again, which a busy caller holds.
    kind = pa.struct(stream.schema)
    try:
        array = pa.array(rows, kind)
    except UnicodeError:
        array = pa.array([_escape_surrogates(row) for row in rows], kind)
    return pa.Table.from_struct_array(array)


def to_records(stream: Stream, table: pa.Table) -> list[Any]:
    names = [name for name in stream.schema.names if name in table.schema.names]
    columns = [to_values(table[name]) for name in names]
    for index, name in enumerate(names):
        if name in _DECODE:
            columns[index] = [_DECODE[name](value) for value in columns[index]]
    return _build(stream.record, names, columns)


def to_values(column: pa.ChunkedArray) -> list[Any]:
    """A column as Python values, with tuples for lists."""
    return [value for chunk in column.chunks for value in _values(chunk)]


def to_numbers(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A column of floats or signed integers without nulls. Arrow's `to_numpy` imports pandas, if that is installed."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = np.dtype(f"{'f' if pa.types.is_floating(array.type) else 'i'}{array.type.byte_width}")
    return np.frombuffer(array.buffers()[1] or b"", kind, array.offset + len(array))[array.offset :]


def _values(array: pa.Array) -> list[Any]:
    if pa.types.is_dictionary(array.type):
        if array.null_count or len(array.dictionary) > len(array):
            return _values(array.dictionary_decode())
        return list(map(_values(array.dictionary).__getitem__, _values(array.indices)))
    if pa.types.is_list(array.type):
        offsets = _values(array.offsets) if len(array) else [0]
        items = _values(array.values.slice(offsets[0], offsets[-1] - offsets[0]))
        return [tuple(items[start - offsets[0] : stop - offsets[0]]) for start, stop in pairwise(offsets)]
    if pa.types.is_struct(array.type):
        names = [field.name for field in array.type if field.name in _CONTESTANT]
        return _build(Contestant, names, [_values(array.field(name)) for name in names])
    is_plain = array.type in (_REAL, _SMALL, _WHOLE) and not array.null_count  # quicker through NumPy
    values: list[Any] = to_numbers(array).tolist() if is_plain else array.to_pylist()
    return values


def _build(record: Callable[..., Any], names: list[str], columns: list[list[Any]]) -> list[Any]:
    return [record(**dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def _escape_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return type(value)(map(_escape_surrogates, value)) if isinstance(value, tuple | list) else value


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> object:
    if isinstance(value, OperationRecord):
        return {name: getattr(value, name) for name in OperationRecord.__dataclass_fields__}
    if isinstance(value, Field):
        return value.to_json()
    if hasattr(value, "items"):
        return dict(value.items())
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _load_operation(document: dict[str, Any]) -> OperationRecord:
    known = {name: value for name, value in document.items() if name in OperationRecord.__dataclass_fields__}
    known["fields"] = {name: Field.from_json(field) for name, field in known["fields"].items()}
    known |= {name: tuple(known[name]) for name in ("solvers", "conditional") if name in known}
    return OperationRecord(**known)


@lru_cache(maxsize=256)  # most runs repeat those of the run before
def _load_operations(text: str) -> tuple[OperationRecord, ...]:
    return tuple(map(_load_operation, json.loads(text)))


_ENCODE: dict[str, Callable[[Any], Any]] = {
    "options": _dump,
    "operations": _dump,
    "totals": _dump,
    "contestants": lambda contestants: [_contestant_values(contestant) for contestant in contestants],
}
_DECODE: dict[str, Callable[[Any], Any]] = {
    "options": json.loads,
    "operations": _load_operations,
    "totals": json.loads,
}
