"""MIOpen's records, `KEY=ID:VALUES;ID:VALUES`, as the library itself reads them, from text or from SQLite."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from warptune.storage.formats.imported import ForeignFile, SkipCounter
from warptune.tasks.core.errors import StorageError

_RECORD = re.compile(r"^[^\S\n]*+[0-9]++[-x][\w-]++=[^:;\n]++:", re.MULTILINE)
_KEY_COLUMNS = (
    "spatial_dim, in_channels, in_h, in_w, in_d, fil_h, fil_w, fil_d, out_channels, batchsize, pad_h, pad_w, pad_d, "
    "conv_stride_h, conv_stride_w, conv_stride_d, dilation_h, dilation_w, dilation_d, bias, group_count, "
    "layout, data_type, direction"
)
_UNWRITABLE = re.compile("[;\r\n\0\N{REPLACEMENT CHARACTER}]")


class Item(NamedTuple):
    """One `ID:VALUES` of a record: a solver's parameters, or its time."""

    place: int  # its line, or its row's id
    key: str
    id: str
    values: str


def has_records(text: str) -> bool:
    return bool(_RECORD.search(text))


def text_items(text: str, skips: SkipCounter) -> Iterator[Item]:
    """Yields the items of a text db. Of a repeated key, or an id repeated in a record, MIOpen uses the first."""
    seen = set()
    for number, line in enumerate(text.split("\n"), 1):
        key, equals, items = line.lstrip(" \t").partition("=")
        if not (key and equals):
            if key or equals:
                skips.add(number, "not KEY=ID:VALUES")
        elif key in seen:
            skips.add(number, "a repeated key; MIOpen uses the first")
        else:
            seen.add(key)
            yield from _items(number, key, items, skips)


def sqlite_items(file: ForeignFile, skips: SkipCounter) -> Iterator[Item]:
    query = (
        f"SELECT perf_db.id, solver, params, {_KEY_COLUMNS} "
        "FROM perf_db LEFT JOIN config ON perf_db.config = config.id ORDER BY perf_db.id"
    )
    path = file.path
    # Even a reader makes files beside a db in WAL mode, unless it is told that there is no log to read.
    mode = "mode=ro" if Path(f"{path.resolve()}-wal").exists() else "immutable=1"
    address = ":memory:" if file.unpacked else f"{path.resolve().as_uri()}?{mode}"
    try:
        with closing(sqlite3.connect(address, uri=True)) as connection:
            if file.unpacked:  # bytes 18 and 19 may ask for WAL mode, which a db in memory cannot have
                connection.deserialize(file.unpacked[:18] + b"\1\1" + file.unpacked[20:])
            connection.text_factory = lambda data: data.decode(errors="replace")
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not {"config", "perf_db"} <= tables:
                raise sqlite3.DatabaseError("it lacks the tables config and perf_db")
            rows = connection.execute(query).fetchall()
    except sqlite3.Error as error:
        raise StorageError(
            f"{path} is an SQLite file, but cannot be read as MIOpen's perf-db of convolutions: {error}. "
            "Give a whole .db or .udb file."
        ) from None
    for row, solver, params, *key in rows:
        if not (isinstance(solver, str) and isinstance(params, str)) or None in key:
            skips.add(row, "no solver, parameters or config")
        elif not solver or ":" in solver or _UNWRITABLE.search(solver + params):
            skips.add(row, "characters that a text perf-db cannot hold")
        else:
            yield Item(row, "x".join(map(str, key)), solver, params)


def _items(number: int, key: str, items: str, skips: SkipCounter) -> Iterator[Item]:
    seen = set()
    for item in items.removesuffix(";").split(";"):
        name, colon, values = item.partition(":")
        if not (name and colon):
            skips.add(number, "an item that is not ID:VALUES")
        elif _UNWRITABLE.search(item):
            skips.add(number, "an item with bytes that are not text")
        elif name in seen:
            skips.add(number, "a solver repeated in its record; MIOpen uses the first")
        else:
            seen.add(name)
            yield Item(number, key, name, values)
