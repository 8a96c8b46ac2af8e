"""Turns a table's geometries and configs, which are JSON, into a typed column for each field and parameter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from warptune.tasks.core.text import escape_surrogates
from warptune.tasks.core.values import Value, from_key, value_text

TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def expanded(table: pa.Table, fields: Mapping[str, type], parameters: Iterable[str]) -> pa.Table:
    """Adds the fields' columns after `geometry`, and the parameters' after `config`.

    All of `fields` get one, even in a table with no rows. `parameters` only give the order. A name that is taken
    gets its source in front, as in `geometry.rank` or `config.n`.
    """
    taken = set(table.column_names)
    for source, order, declared in (("geometry", fields, fields), ("config", parameters, {})):
        place = table.column_names.index(source)
        columns = _columns(table[source], order, declared)
        for name, column in columns.items():
            title = escape_surrogates(name)
            while title in taken or (title != name and title in columns):
                title = f"{source}.{title}"
            taken.add(title)
            table = table.add_column(place := place + 1, title, column)
    return table


def typed(values: Sequence[Value]) -> pa.Array:
    """An array of the one type that holds all the values exactly, or else of their text. None is null."""
    if (kind := _common_type(values)) is not None:
        try:
            return pa.array(values, kind)
        except (OverflowError, UnicodeError, pa.ArrowInvalid):  # past 64 bits, inexact as a float, or no UTF-8
            pass
    return pa.array([None if one is None else escape_surrogates(value_text(one)) for one in values], pa.string())


def _columns(keys: pa.ChunkedArray, order: Iterable[str], declared: Mapping[str, type]) -> dict[str, Any]:
    """A column for each name in the keys. Each distinct key is parsed once."""
    distinct = pc.unique(keys)
    rows = pc.index_in(keys, distinct)
    parsed = list(map(from_key, distinct.to_pylist()))
    present = {name for values in parsed for name in values}
    columns = {}
    for name in dict.fromkeys([*order, *sorted(present)]):
        if name in present:
            columns[name] = typed([values.get(name) for values in parsed]).take(rows)
        elif name in declared:
            columns[name] = pa.nulls(len(keys), TYPES[declared[name]])
    return columns


def _common_type(values: Sequence[Any]) -> pa.DataType | None:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {tuple}:
        item = _common_type([one for value in values for one in value or ()])
        return None if item is None else pa.list_(item)
    if kinds == {int, float}:
        return pa.float64()
    return None if len(kinds) > 1 else TYPES.get(kinds.pop()) if kinds else pa.null()
