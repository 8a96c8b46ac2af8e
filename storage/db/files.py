"""One Parquet file of a perf-db: how it is named, described, written and checked.

A file's name ends in a hash of its bytes, which is checked before any row is read. Its footer says which ids it
holds, under a checksum of its own, so that a db can be listed without reading whole files.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from warptune.storage.db.locations import Location, ObjectPath, commit, is_there, reaching, remedy, staging
from warptune.storage.db.schema import Stream
from warptune.storage.db.spans import Span, Spans
from warptune.storage.fileio import reason, require_format
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.values import digest

FORMAT = 1
NAME = re.compile(r"(?P<label>[\w.-]+)\.(?P<hash>[0-9a-f]{16})\.parquet", re.ASCII)

_RUN_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_GROUP_ROWS, _GROUP_BYTES = 32_768, 32 << 20
_NO_DICTIONARY = {"seq": "DELTA_BINARY_PACKED", "time_us": "BYTE_STREAM_SPLIT"}
_FOOTER_BYTES, _DOWNLOADS_BYTES = 256 << 10, 128 << 20

_downloads: dict[ObjectPath, bytes] = {}  # of objects that match their names, and so can never change


class FileGone(Exception):
    """A listed file has since been compacted into another."""


class FileDamaged(Exception):
    """A file cannot be trusted. The message names it."""


class Piece(NamedTuple):
    """The rows of `span`, by rising `seq`. There may be none."""

    span: Span
    table: pa.Table


@dataclass(frozen=True, slots=True, eq=False)
class DataFile:
    """A Parquet file of a perf-db, as its footer describes it."""

    path: Location
    spans: Spans
    rows: int
    subjects: frozenset[tuple[str, str]]  # the operations and devices of its rows, where they have them
    columns: int  # how many Parquet has. Versions only ever add some


@contextlib.contextmanager
def reading(path: Location, *, verify: bool, footer_only: bool = False) -> Iterator[pa.NativeFile]:
    """Opens a file. Whatever goes wrong with it inside the block becomes `FileGone` or `FileDamaged`."""
    try:
        with _open(path, afresh=verify, footer_only=footer_only) as source:
            if verify and not _is_named_for(path, source):
                raise ValueError("its bytes do not match the hash in its name")
            yield source
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.ESTALE) and not is_there(path):
            raise FileGone from None
        raise FileDamaged(
            f"{path} is damaged or unreadable ({reason(error)}), so its rows are left out. "
            "Restore it from a copy, or delete it."
        ) from None


def _open(path: Location, *, afresh: bool, footer_only: bool) -> pa.NativeFile:
    """Opens a file, or downloads an object at once: each read would be a request, and a lost link is no damage."""
    if isinstance(path, Path):
        return pa.OSFile(os.fsencode(path))
    if not afresh and (known := _downloads.get(path)):
        return pa.BufferReader(known)
    with reaching(path):
        try:
            data = path.read_bytes(_FOOTER_BYTES if footer_only else None)
            if footer_only and int.from_bytes(data[-8:-4], "little") + 8 > len(data):
                data = path.read_bytes()
        except OSError:
            if path.exists():
                raise
            raise FileGone from None
    if _is_named_for(path, pa.BufferReader(data)):
        if sum(map(len, list(_downloads.values()))) > _DOWNLOADS_BYTES:
            _downloads.clear()
        _downloads[path] = data
    return pa.BufferReader(data)


@contextlib.contextmanager
def writing(folder: Location) -> Iterator[Path]:
    """Yields a temporary name for a file of `folder`. Whatever goes wrong inside the block becomes a `StorageError`."""
    try:
        folder.mkdir(exist_ok=True)
        with staging(folder) as temporary:
            yield temporary
    except OSError as error:
        advice = remedy(folder, "Free some space or fix the folder's permissions, then run the command again.")
        raise StorageError(
            f"cannot write to {folder}: {reason(error)}. What was saved before is whole. {advice}"
        ) from None


def describe(path: Location) -> DataFile:
    with reading(path, verify=False, footer_only=True) as source:
        parquet = pq.read_metadata(source)
        metadata = parquet.metadata or {}
        text = metadata.get(b"warptune", b"")
        if metadata.get(b"warptune.checksum") != digest(text).encode():
            raise ValueError("its footer does not match its checksum")
        footer = json.loads(text)
        require_format(path, footer["format"], FORMAT)
        spans = Spans(Span(run, int(first), int(last)) for run, first, last in footer["spans"])
        if not all(map(_RUN_ID.fullmatch, spans.runs)):  # they become parts of file names
            raise ValueError("it holds an invalid run id")
        subjects = frozenset(map(tuple, footer["subjects"]))
        return DataFile(path, spans, int(footer["rows"]), subjects, parquet.num_columns)


def write_pieces(db: Location, stream: Stream, pieces: Iterable[Piece]) -> DataFile | None:
    """One new file of pieces that share a schema and come in order of id. Holds one row group in memory.

    Its bytes, and so its name, are unlike any other file's. Otherwise one join could write the very file that another
    is about to delete.
    """
    spans: list[Span] = []
    subjects: set[tuple[str, str]] = set()
    rows = 0
    with writing(db / stream.table) as temporary:
        with contextlib.ExitStack() as stack:
            writer = None
            for group in _row_groups(pieces):
                table = pa.concat_tables(piece.table for piece in group)
                if writer is None:
                    sink = stack.enter_context(pa.OSFile(os.fsencode(temporary), "wb"))
                    writer = stack.enter_context(parquet_writer(sink, table.schema))
                writer.write_table(table)
                spans += (piece.span for piece in group)
                subjects |= _subjects(table)
                rows += len(table)
            if writer is None:
                return None
            footer = {"format": FORMAT, "spans": list(Spans(spans)), "rows": rows, "subjects": sorted(subjects)}
            text = json.dumps(footer | {"nonce": os.urandom(8).hex()})
            writer.add_key_value_metadata({"warptune": text, "warptune.checksum": digest(text)})
        path = seal(temporary, db / stream.table, f"{stream.name}.{spans[0].run}.{spans[0].first}-{spans[-1].last}")
    return DataFile(path, Spans(spans), rows, frozenset(subjects), _count_columns(table.schema))


def parquet_writer(sink: pa.NativeFile, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        write_page_checksum=True,
        store_schema=False,
        use_dictionary=[name for name in schema.names if name not in _NO_DICTIONARY],
        column_encoding={name: encoding for name, encoding in _NO_DICTIONARY.items() if name in schema.names},
        write_statistics=[name for name in schema.names if name != "detail"],
    )


def seal(temporary: Path, folder: Location, label: str) -> Location:
    """Gives a finished file its lasting name."""
    with pa.OSFile(os.fsencode(temporary)) as source:
        path = folder / f"{label}.{_hash(source)}.parquet"
    commit(temporary, path)
    return path


def copy_file(path: Location, folder: Location) -> bool:
    """Copies and verifies a file, over a damaged one of its name. False if the source is gone or damaged."""
    with writing(folder) as temporary:
        try:
            source = _open(path, afresh=False, footer_only=False)
        except (OSError, FileGone):
            return False
        with source, temporary.open("wb") as sink:
            shutil.copyfileobj(source, sink, 1 << 20)
        with pa.OSFile(os.fsencode(temporary)) as copy:
            if not _is_named_for(path, copy):
                return False
        commit(temporary, folder / path.name)
    return True


def _is_named_for(path: Location, source: pa.NativeFile) -> bool:
    return path.name.endswith(f".{_hash(source)}.parquet")


def _hash(source: pa.NativeFile) -> str:
    return hashlib.file_digest(source, "sha256").hexdigest()[:16]


def _row_groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    rows = size = 0
    for piece in pieces:
        group.append(piece)
        rows += len(piece.table)
        size += piece.table.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield group
            group, rows, size = [], 0, 0
    if group:
        yield group


def _count_columns(fields: Iterable[pa.Field]) -> int:
    nested = ([field.type.field(index) for index in range(field.type.num_fields)] for field in fields)
    return sum(_count_columns(inner) or 1 for inner in nested)


def _subjects(table: pa.Table) -> set[tuple[str, str]]:
    """Every pairing of the table's operations and devices, which may be more than its rows have."""
    if "operation" not in table.schema.names:
        return set()
    devices = table["device"].unique().to_pylist()
    return {(operation, device) for operation in table["operation"].unique().to_pylist() for device in devices}
