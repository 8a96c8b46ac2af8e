"""Snapshots: named sets of row ids, which joining or compacting files cannot change."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from warptune.storage.db.files import NAME, FileDamaged, FileGone, parquet_writer, reading, seal, writing
from warptune.storage.db.locations import Location, is_there, names_in
from warptune.storage.db.scanner import Scanner
from warptune.storage.db.schema import RUNS, STREAMS, Stream, to_values
from warptune.storage.db.spans import Span, Spans

FOLDER = "snapshots"
PRUNED = "pruned"  # a folder of files like snapshots, whose ids are out of view

Contents = Mapping[Stream, Spans]

_SCHEMA = pa.schema({"stream": pa.string(), "run": pa.string(), "first": pa.int64(), "last": pa.int64()})
_TIMESTAMP = re.compile(r"^(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)-\d+$")
_TIME = "%Y%m%d-%H%M%S-%f"
_AUTOMATIC = re.compile(r"\d{8}-\d{6}-\d{6}-[0-9a-f]{8}|merge-[0-9a-f]{16}", re.ASCII)  # a run's, or a merge's


class SnapshotInfo(NamedTuple):
    """A snapshot, as `db snapshots` lists it."""

    name: str
    taken_at: str  # ISO 8601, in UTC
    runs: int | None  # None if it is damaged


def timestamp() -> str:
    """The present, as a part of a name that sorts by time."""
    return datetime.now(UTC).strftime(_TIME)


def is_tag(name: str) -> bool:
    return not _AUTOMATIC.fullmatch(name)


def union(parts: Iterable[Contents]) -> Contents:
    listed = list(parts)
    return {stream: Spans(span for part in listed for span in part[stream]) for stream in STREAMS}


def overlaps(one: Contents, other: Contents) -> bool:
    return any(one[stream] & other[stream] for stream in STREAMS)


def tagged_rows(db: Location, scanner: Scanner) -> Contents:
    tags = [path for name, paths in list_snapshots(db, scanner).items() if is_tag(name) for path in paths]
    return union(readable_snapshots(tags, scanner))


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


def write_snapshot(db: Location, name: str, contents: Contents, folder: str = FOLDER) -> Location:
    table = pa.Table.from_struct_array(pa.array(flatten(contents), pa.struct(_SCHEMA)))
    with writing(db / folder) as temporary:
        with pa.OSFile(os.fsencode(temporary), "wb") as sink, parquet_writer(sink, _SCHEMA) as writer:
            writer.write_table(table)
        return seal(temporary, db / folder, f"{_next_timestamp(db / folder)}.{name}")


def _next_timestamp(folder: Location) -> str:
    """A time later than every file's, so that the newest counts as such even where the clock is behind."""
    now = timestamp()
    newest = max(filter(_TIMESTAMP.match, (name.partition(".")[0] for name in names_in(folder))), default="")
    if newest >= now:
        with contextlib.suppress(ValueError, OverflowError):
            return (datetime.strptime(newest, _TIME) + timedelta(microseconds=1)).strftime(_TIME)
    return now


def read_snapshot(path: Location) -> Contents:
    with reading(path, verify=True) as source:
        table = pq.ParquetFile(source).read(use_threads=False)
        rows = list(zip(*(to_values(table[name]) for name in _SCHEMA.names), strict=True))
        return {stream: Spans(Span(*row[1:]) for row in rows if row[0] == stream.name) for stream in STREAMS}
