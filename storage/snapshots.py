"""Snapshots: named sets of row ids, which joining or compacting files cannot change."""

import os
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from warptune.storage.files import NAME, parquet_writer, reading, seal, writing
from warptune.storage.scanning import Scanner
from warptune.storage.spans import Span, Spans
from warptune.storage.tables import STREAMS, Stream, to_values

FOLDER = "snapshots"

Contents = Mapping[Stream, Spans]

_SCHEMA = pa.schema({"stream": pa.string(), "run": pa.string(), "first": pa.int64(), "last": pa.int64()})


def timestamp() -> str:
    """The present, as a part of a name that sorts by time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"


def list_snapshots(db: Path, scanner: Scanner) -> dict[str, list[Path]]:
    """The files of each name, oldest first. A name has several if it was given in two dbs that were then merged."""
    files = defaultdict(list)
    for name in scanner.names(FOLDER):
        match = NAME.fullmatch(name)
        if match and "." in match["label"]:
            files[match["label"].partition(".")[2]].append(db / FOLDER / name)
        else:
            scanner.report(f"{db / FOLDER / name} is not named as a snapshot is, so it is left out. Rename or move it.")
    return dict(files)


def flatten(contents: Contents) -> list[tuple[str, str, int, int]]:
    return [(stream.name, *span) for stream in STREAMS for span in contents[stream]]


def write_snapshot(db: Path, name: str, contents: Contents) -> None:
    table = pa.Table.from_struct_array(pa.array(flatten(contents), pa.struct(_SCHEMA)))
    with writing(db / FOLDER) as temporary:
        with pa.OSFile(os.fsencode(temporary), "wb") as sink, parquet_writer(sink, _SCHEMA) as writer:
            writer.write_table(table)
        seal(temporary, f"{timestamp()}.{name}")


def read_snapshot(path: Path) -> Contents:
    with reading(path, verify=True) as source:
        table = pq.ParquetFile(source).read(use_threads=False)
        rows = list(zip(*(to_values(table[name]) for name in _SCHEMA.names), strict=True))
        return {stream: Spans(Span(*row[1:]) for row in rows if row[0] == stream.name) for stream in STREAMS}
