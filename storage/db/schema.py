"""The columns of each table, and how records become rows and back.

Each field of a record in `tasks/core/records.py` is a column. Columns may be added, never changed or removed: a
field's default stands in for one that an older file lacks. Name a new one in docs/formats.md.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any, get_args, get_origin

import numpy as np
import pyarrow as pa

from warptune.tasks.core import records
from warptune.tasks.core.fields import Field
from warptune.tasks.core.text import escape_surrogates
from warptune.tasks.core.values import as_config

RowValues = tuple[Any, ...]

_TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
_NUMBERS = (pa.float64(), pa.int32(), pa.int64())
_INT32_COLUMNS = ("rank", "winner", "default", "clock_mhz", "temperature_c", "registers")
_JSON_COLUMNS = ("options", "operations", "totals")


def _schema(record: Any) -> pa.Schema:
    return pa.schema({field.name: _column_type(field.name, field.type) for field in fields(record)})


def _column_type(name: str, annotation: Any) -> pa.DataType:
    if name in _JSON_COLUMNS:
        return pa.string()
    if name in _INT32_COLUMNS:
        return pa.int32()
    if inner := get_args(annotation):  # `tuple[X, ...]` or `X | None`
        item = _column_type(name, inner[0])
        return pa.list_(item) if get_origin(annotation) is tuple else item
    return pa.struct(_schema(annotation)) if is_dataclass(annotation) else _TYPES[annotation]


@dataclass(frozen=True, slots=True, eq=False)
class Stream:
    """The files of a table that share a prefix. Wrong results have their own, so that selection reads no others."""

    name: str
    table: str
    record: type[records.Record]
    schema: pa.Schema


RUNS = Stream("runs", "runs", records.Run, _schema(records.Run))
WRONG = Stream("wrong", "trials", records.Trial, _schema(records.Trial))
TRIALS = Stream("trials", "trials", records.Trial, _schema(records.Trial))
FINALS = Stream("finals", "finals", records.Final, _schema(records.Final))
RANKS = Stream("ranks", "ranks", records.RankSummary, _schema(records.RankSummary))
SECTIONS = Stream("sections", "sections", records.Section, _schema(records.Section))

# Written in this order and listed in reverse, so that no row is ever seen without those that it rests on.
STREAMS = (RUNS, WRONG, TRIALS, FINALS, RANKS, SECTIONS)

_STREAM_OF = {stream.record: stream for stream in STREAMS if stream is not WRONG}
_VALUES_OF = {stream: attrgetter(*stream.schema.names[:-2]) for stream in STREAMS}
_CONTESTANT = _schema(records.Contestant).names
_contestant_values = attrgetter(*_CONTESTANT)


def stream_of(record: records.Record) -> Stream:
    return (
        WRONG
        if isinstance(record, records.Trial) and record.status == records.Status.WRONG_RESULT
        else _STREAM_OF[type(record)]
    )


def to_row(stream: Stream, record: records.Record) -> RowValues:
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
        return _build(records.Contestant, names, [_values(array.field(name)) for name in names])
    is_plain = array.type in _NUMBERS and not array.null_count  # quicker through NumPy
    values: list[Any] = to_numbers(array).tolist() if is_plain else array.to_pylist()
    return values


def _build(record: Callable[..., Any], names: list[str], columns: list[list[Any]]) -> list[Any]:
    return [record(**dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def _escape_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return escape_surrogates(value)
    return type(value)(map(_escape_surrogates, value)) if isinstance(value, tuple | list) else value


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> object:
    if isinstance(value, records.OperationRecord):
        return {name: getattr(value, name) for name in records.OperationRecord.__dataclass_fields__}
    if isinstance(value, Field):
        return value.to_json()
    if hasattr(value, "items"):
        return dict(value.items())
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _load_operation(document: dict[str, Any]) -> records.OperationRecord:
    known = {name: value for name, value in document.items() if name in records.OperationRecord.__dataclass_fields__}
    known["fields"] = {name: Field.from_json(field) for name, field in known["fields"].items()}
    known["default_config"] = as_config(known["default_config"])
    known |= {name: tuple(known[name]) for name in ("solvers", "conditional") if name in known}
    return records.OperationRecord(**known)


@lru_cache(maxsize=256)  # most runs repeat those of the run before
def _load_operations(text: str) -> tuple[records.OperationRecord, ...]:
    return tuple(map(_load_operation, json.loads(text)))


_ENCODE: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_JSON_COLUMNS, _dump),
    "contestants": lambda contestants: [_contestant_values(contestant) for contestant in contestants],
}
_DECODE: dict[str, Callable[[Any], Any]] = {"options": json.loads, "operations": _load_operations, "totals": json.loads}
