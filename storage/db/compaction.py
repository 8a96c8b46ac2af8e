"""Compaction: replaces small files by larger ones with the same rows. Readers go by ids, and see no change."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from warptune.storage.db.files import DataFile, Piece, write_pieces
from warptune.storage.db.locations import Location, is_there
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import Scanner, held_by
from warptune.storage.db.schema import STREAMS, Stream
from warptune.storage.db.snapshots import FOLDER, PRUNED
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.values import grouped

FAN_IN = 16
FULL_ROWS = 131_072
_TIDIED_ROWS = 8192  # in a larger file, the rows cost more to read than the file itself
_ABANDONED_AFTER_S = 24 * 3600


def write_files(db: Location, stream: Stream, pieces: Iterable[Piece]) -> list[DataFile]:
    """Writes pieces, given in order of id, as files of about `FULL_ROWS` rows and one schema each."""
    groups = groupby(_numbered(pieces), key=lambda pair: (pair[0], pair[1].table.schema))
    written = [write_pieces(db, stream, (piece for _, piece in group)) for _, group in groups]
    return [file for file in written if file]


def replace_files(scanner: Scanner, stream: Stream, files: list[DataFile]) -> tuple[list[DataFile], list[DataFile]]:
    """Joins files into larger ones, and gives the new files and those that they replace.

    A file goes only once a newer one holds its rows, so no kill and no other join can lose any. A damaged one whose
    rows are nowhere else stays, so that readers go on naming it.
    """
    joined = write_files(scanner.path, stream, scanner.scan(stream, files, held_by(files)))
    held = held_by(joined)
    replaced = [file for file in files if not file.spans - held]
    for file in replaced:
        with contextlib.suppress(OSError):  # one that is left over only repeats rows
            file.path.unlink()
    return joined, replaced


def _numbered(pieces: Iterable[Piece]) -> Iterator[tuple[int, Piece]]:
    rows = 0
    for piece in pieces:
        yield rows // FULL_ROWS, piece
        rows += len(piece.table)


class Compactor:
    """Tiered compaction of one run's stream: `FAN_IN` files at a time, so a row is rewritten only a few times."""

    def __init__(self, db: Location, stream: Stream, damage: list[str]) -> None:
        self._db = db
        self._stream = stream
        self._damage = damage
        self._arrived: deque[DataFile] = deque()
        self._levels: list[list[DataFile]] = []  # by how often their rows have been joined

    def add(self, file: DataFile) -> None:
        """Queues a new file. May be called while another thread joins."""
        self._arrived.append(file)

    def join_due(self) -> None:
        while self._arrived:
            self._put(0, self._arrived.popleft())
            if sum(file.rows for level in self._levels for file in level) >= FULL_ROWS:
                self._join_levels()
            for depth, level in enumerate(self._levels):
                if len(level) >= FAN_IN:
                    self._levels[depth] = []
                    for joined in self._join(level):
                        self._put(depth + 1, joined)

    def join_all(self) -> None:
        self.join_due()
        self._join_levels()

    def _put(self, depth: int, file: DataFile) -> None:
        if depth == len(self._levels):
            self._levels.append([])
        self._levels[depth].append(file)

    def _join_levels(self) -> None:
        files, self._levels = [file for level in self._levels for file in level], []
        self._join(files)

    def _join(self, files: list[DataFile]) -> list[DataFile]:
        files = [file for file in files if is_there(file.path)]  # compaction may have taken some
        return replace_files(Scanner(self._db, self._damage), self._stream, files)[0] if len(files) > 1 else files


@dataclass(frozen=True, slots=True, kw_only=True)
class CompactReport:
    """What `compact` did."""

    files_before: int
    files_after: int
    repeated_rows: int  # that were dropped, since another file held them too
    unfinished_writes: int  # that were deleted


def compact(db: PerfDb) -> CompactReport:
    """Joins all small files, and drops repeated rows. Damaged files stay, and are named in `db.damage`."""
    before = [file for stream in STREAMS for file in db.scanner.files(stream)]
    repeated = 0
    for stream in STREAMS:
        files = db.scanner.files(stream)
        overlapping = _overlapping(files)
        repeated += _join(db, stream, [file for file in files if file.rows < FULL_ROWS // 2 or file in overlapping])
    deleted = _delete_abandoned(db)
    after = sum(len(db.scanner.files(stream)) for stream in STREAMS)
    return CompactReport(files_before=len(before), files_after=after, repeated_rows=repeated, unfinished_writes=deleted)


def tidy(db: PerfDb) -> None:
    """Joins the smallest files, as every run and merge does at its end, so that reading stays quick over months."""
    try:
        for stream in STREAMS:
            small = [file for file in db.scanner.files(stream) if file.rows < _TIDIED_ROWS]
            small.sort(key=lambda file: file.rows)
            if len(small) >= FAN_IN:
                # A file that outweighs all smaller ones waits, or every tidying would rewrite it for little gain.
                while len(small) > FAN_IN // 2 and small[-1].rows > sum(file.rows for file in small[:-1]):
                    small.pop()
                _join(db, stream, small)
    except StorageError as error:  # every row is still in the small files
        db.scanner.report(f"the small files of {db.path} were not all joined: {error}")


def unfinished_writes(db: PerfDb) -> list[Path]:
    if not isinstance(db.path, Path):  # an object appears only when it is whole
        return []
    folders = sorted({FOLDER, PRUNED, *(stream.table for stream in STREAMS)})
    return [path for folder in folders for path in sorted((db.path / folder).glob(".*.tmp"))]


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
    """Joins `files`, and gives the number of repeated rows that went."""
    repeated = 0
    # Only files with the same columns, so that none is dropped or made up. Pruned rows stay apart from the others.
    for alike in grouped(files, lambda file: (file.columns, bool(file.spans - db.pruned[stream]))).values():
        if len(alike) > 1:
            joined, replaced = replace_files(db.scanner, stream, alike)
            repeated += max(0, sum(file.rows for file in replaced) - sum(file.rows for file in joined))
    return repeated


def _delete_abandoned(db: PerfDb) -> int:
    deleted = 0
    for path in unfinished_writes(db):
        with contextlib.suppress(OSError):  # its writer has just finished it
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                path.unlink()
                deleted += 1
    return deleted
