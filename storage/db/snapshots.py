"""Snapshots: named sets of row ids, which joining or compacting files cannot change."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from warptune.storage.db.files import NAME, FileDamaged, FileGone, parquet_writer, reading, seal, writing
from warptune.storage.db.locations import Location, is_there
from warptune.storage.db.scanner import Scanner
from warptune.storage.db.schema import RUNS, STREAMS, Stream, to_values
from warptune.storage.db.spans import Span, Spans

FOLDER = "snapshots"

Contents = Mapping[Stream, Spans]

_SCHEMA = pa.schema({"stream": pa.string(), "run": pa.string(), "first": pa.int64(), "last": pa.int64()})
_TIMESTAMP = re.compile(r"^(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)-\d+$")


class SnapshotInfo(NamedTuple):
    """A snapshot, as `db snapshots` lists it."""

    name: str
    taken_at: str  # ISO 8601, in UTC
    runs: int | None  # None if it is damaged


def timestamp() -> str:
    """The present, as a part of a name that sorts by time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"


def list_snapshots(db: Location, scanner: Scanner) -> dict[str, list[Location]]:
    """The files of each name, oldest first. A name has several if it was given in two dbs that were then merged."""
    files = defaultdict(list)
    for name in scanner.names(FOLDER):
        match = NAME.fullmatch(name)
        if match and "." in match["label"]:
            files[match["label"].partition(".")[2]].append(db / FOLDER / name)
        else:
            scanner.report(f"{db / FOLDER / name} is not named as a snapshot is, so it is left out. Rename or move it.")
    return dict(files)


def describe_snapshots(db: Location, scanner: Scanner) -> Iterator[SnapshotInfo]:
    for name, (path, *_) in list_snapshots(db, scanner).items():
        runs = next((len(contents[RUNS].runs) for contents in readable_snapshots([path], scanner)), None)
        if runs is None and not is_there(path):
            continue
        yield SnapshotInfo(name, _TIMESTAMP.sub(r"\1-\2-\3T\4:\5:\6Z", path.name.partition(".")[0]), runs)


def readable_snapshots(paths: Iterable[Location], scanner: Scanner | None = None) -> Iterator[Contents]:
    """Yields the contents of those that are whole. With a `scanner`, it reports the damaged ones."""
    for path in paths:
        try:
            yield read_snapshot(path)
        except (FileDamaged, FileGone) as error:
            if scanner and isinstance(error, FileDamaged):
                scanner.report(str(error))


def ambiguity(db: Location, name: str, paths: list[Location]) -> str:
    return f"{db} has different snapshots named {name!r}. Keep one of: {', '.join(map(str, paths))}."


def flatten(contents: Contents) -> list[tuple[str, str, int, int]]:
    return [(stream.name, *span) for stream in STREAMS for span in contents[stream]]


def write_snapshot(db: Location, name: str, contents: Contents) -> None:
    table = pa.Table.from_struct_array(pa.array(flatten(contents), pa.struct(_SCHEMA)))
    with writing(db / FOLDER) as temporary:
        with pa.OSFile(os.fsencode(temporary), "wb") as sink, parquet_writer(sink, _SCHEMA) as writer:
            writer.write_table(table)
        seal(temporary, db / FOLDER, f"{timestamp()}.{name}")


def read_snapshot(path: Location) -> Contents:
    with reading(path, verify=True) as source:
        table = pq.ParquetFile(source).read(use_threads=False)
        rows = list(zip(*(to_values(table[name]) for name in _SCHEMA.names), strict=True))
        return {stream: Spans(Span(*row[1:]) for row in rows if row[0] == stream.name) for stream in STREAMS}
