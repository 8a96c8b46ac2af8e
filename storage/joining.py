"""Keeps a run's files few, by replacing small ones with one that holds the same rows."""

import contextlib
from collections import deque
from pathlib import Path

from warptune.storage.files import DataFile, write_pieces
from warptune.storage.scanning import Scanner, held_by
from warptune.storage.tables import Stream

FAN_IN = 16
FULL_ROWS = 131_072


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
                    if joined := self._join(level):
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
        if len(files) > 1:
            self._join(files)

    def _join(self, files: list[DataFile]) -> DataFile | None:
        pieces = Scanner(self._db, self._problems).scan(self._stream, files, held_by(files))
        joined = write_pieces(self._db, self._stream, pieces)
        for file in files:
            # A damaged file stays, so that readers go on naming it.
            if joined and file.path != joined.path and not file.spans - joined.spans:
                with contextlib.suppress(OSError):  # one that is left over only repeats rows
                    file.path.unlink()
        return joined
