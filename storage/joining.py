"""Keeps a run's files few, by replacing small ones with one that holds the same rows."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from warptune.storage.files import DataFile, Piece, write_pieces
from warptune.storage.scanning import Scanner, held_by
from warptune.storage.tables import Stream

FAN_IN = 16
FULL_ROWS = 131_072


def write_files(db: Path, stream: Stream, pieces: Iterable[Piece]) -> list[DataFile]:
    """Pieces in order of id, as files of about `FULL_ROWS` rows and one schema each."""
    groups = groupby(_numbered(pieces), key=lambda pair: (pair[0], pair[1].table.schema))
    written = [write_pieces(db, stream, (piece for _, piece in group)) for _, group in groups]
    return [file for file in written if file]


def replace_files(scanner: Scanner, stream: Stream, files: list[DataFile]) -> tuple[list[DataFile], list[DataFile]]:
    """Gives the new files, and those that they replace.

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


class Joiner:
    """One stream of one run. Files are joined `FAN_IN` at a time, so a row is rewritten only a few times."""

    def __init__(self, db: Path, stream: Stream, problems: list[str]) -> None:
        self._db = db
        self._stream = stream
        self._problems = problems
        self._arrived: deque[DataFile] = deque()
        self._levels: list[list[DataFile]] = []  # by how often their rows have been joined

    def add(self, file: DataFile) -> None:
        """May be called while another thread joins."""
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
        files = [file for file in files if file.path.exists()]  # compaction may have taken some
        return replace_files(Scanner(self._db, self._problems), self._stream, files)[0] if len(files) > 1 else files
