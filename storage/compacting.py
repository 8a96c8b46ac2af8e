"""Joins the small files of all runs, and drops repeated rows. Snapshots and readers go by ids, and see no change."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from warptune.storage import joining
from warptune.storage.files import DataFile
from warptune.storage.perfdb import PerfDb
from warptune.storage.snapshots import FOLDER
from warptune.storage.tables import STREAMS, Stream
from warptune.tasks.errors import StorageError

_TIDIED_ROWS = 8192  # in a larger file, the rows cost more to read than the file itself
_ABANDONED_AFTER_S = 24 * 3600


@dataclass(frozen=True, slots=True, kw_only=True)
class CompactReport:
    files_before: int
    files_after: int
    repeated_rows: int  # that were dropped, since another file held them too
    unfinished_writes: int  # that were deleted


def compact(db: PerfDb) -> CompactReport:
    """Damaged files stay, and are named in `db.problems`."""
    before = [file for stream in STREAMS for file in db.scanner.files(stream)]
    repeated = 0
    for stream in STREAMS:
        files = db.scanner.files(stream)
        overlapping = _overlapping(files)
        repeated += _join(db, stream, [file for file in files if _is_small(file) or file in overlapping])
    deleted = _delete_abandoned(db)
    after = sum(len(db.scanner.files(stream)) for stream in STREAMS)
    return CompactReport(files_before=len(before), files_after=after, repeated_rows=repeated, unfinished_writes=deleted)


def tidy(db: PerfDb) -> None:
    """What every run and merge ends with, so that reading stays quick over months. Rewrites few rows."""
    try:
        for stream in STREAMS:
            small = [file for file in db.scanner.files(stream) if file.rows < _TIDIED_ROWS]
            small.sort(key=lambda file: file.rows)
            if len(small) >= joining.FAN_IN:
                # A file that outweighs all smaller ones waits, or every tidying would rewrite it for little gain.
                while len(small) > joining.FAN_IN // 2 and small[-1].rows > sum(file.rows for file in small[:-1]):
                    small.pop()
                _join(db, stream, small)
    except StorageError as error:  # every row is still in the small files
        db.scanner.report(f"the small files of {db.path} were not all joined: {error}")


def unfinished_writes(db: PerfDb) -> list[Path]:
    folders = sorted({FOLDER, *(stream.table for stream in STREAMS)})
    return [path for folder in folders for path in sorted((db.path / folder).glob(".*.tmp"))]


def _is_small(file: DataFile) -> bool:
    return file.rows < joining.FULL_ROWS // 2


def _overlapping(files: list[DataFile]) -> set[DataFile]:
    found: set[DataFile] = set()
    furthest: dict[str, tuple[int, DataFile]] = {}
    holders = [(span, file) for file in files for span in file.spans]
    for span, file in sorted(holders, key=lambda pair: pair[0]):
        last, other = furthest.get(span.run, (-1, file))
        if span.first <= last:
            found |= {file, other}
        if span.last > last:
            furthest[span.run] = span.last, file
    return found


def _join(db: PerfDb, stream: Stream, files: list[DataFile]) -> int:
    """Gives the number of repeated rows that went."""
    repeated = 0
    for alike in _by_columns(files):
        if len(alike) > 1:
            joined, replaced = joining.replace_files(db.scanner, stream, alike)
            repeated += max(0, sum(file.rows for file in replaced) - sum(file.rows for file in joined))
    return repeated


def _by_columns(files: list[DataFile]) -> Iterator[list[DataFile]]:
    """Files of different versions stay apart, so that no column is dropped or made up."""
    groups = defaultdict(list)
    for file in files:
        groups[file.columns].append(file)
    yield from groups.values()


def _delete_abandoned(db: PerfDb) -> int:
    deleted = 0
    for path in unfinished_writes(db):
        with contextlib.suppress(OSError):  # its writer has just finished it
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                path.unlink()
                deleted += 1
    return deleted
