"""Adds one run to a perf-db. Any number of writers may share a folder, since each touches only its own files."""

import os
import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter

from warptune.storage.db.compaction import Compactor, tidy
from warptune.storage.db.files import Piece, write_pieces
from warptune.storage.db.locations import ObjectPath
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.schema import RUNS, STREAMS, RowValues, Stream, stream_of, to_row, to_table
from warptune.storage.db.snapshots import timestamp, write_snapshot
from warptune.storage.db.spans import Span
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Record, Run

FLUSH_EVERY_S = 1.0
LONGEST_OUTAGE_S = 900.0  # of object storage. Meanwhile rows wait in memory
_MOST_WAITING = 16_384  # rows of a stream. Past this the caller writes them itself, which bounds memory

_seq = itemgetter(-1)


class RunWriter:
    """Appends a run's records in the background. After a failed write, the next flush tries them again."""

    def __init__(self, db: PerfDb) -> None:
        if db.snapshot is not None:
            raise StorageError(f"{db.path}@{db.snapshot} is a snapshot, which cannot change. Give {db.path}.")
        self.run_id = f"{timestamp()}-{os.urandom(4).hex()}"
        self._db = db
        self._seq = 0
        self._at_us = 0
        self._waiting: dict[Stream, list[RowValues]] = {stream: [] for stream in STREAMS}
        self._saved = dict.fromkeys(STREAMS, 0)  # the last `seq` on disk
        self._compactors = {stream: Compactor(db.path, stream, db.damage) for stream in STREAMS}
        self._failure: str | None = None
        self._failing_since: float | None = None
        self.outage = ""  # why object storage cannot be written, while there is hope that it returns
        self._has_snapshot = False
        self._adding, self._flushing = threading.Lock(), threading.Lock()
        self._closing = threading.Event()
        # Joining has its own thread, so that a long join never holds up a flush.
        self._threads = [
            threading.Thread(target=self._repeat, args=(job,), name=f"warptune-{name}", daemon=True)
            for name, job in (("flush", self.try_flush), ("join", lambda: self._join(Compactor.join_due)))
        ]
        for thread in self._threads:
            thread.start()

    def add(self, record: Record) -> str:
        """Queues a record, and gives its row's id, as `Final.id` spells it. The record itself is not changed."""
        if self._failure is not None:
            raise StorageError(self._failure)
        if isinstance(record, Run):
            record = replace(record, at_us=self._next_time())
        stream = stream_of(record)
        row, waiting = to_row(stream, record), self._waiting[stream]
        with self._adding:
            if self._closing.is_set():
                raise StorageError(f"run {self.run_id} is closed, so nothing can be added to it.")
            self._seq = seq = self._seq + 1
            waiting.append((*row, self.run_id, seq))
        if len(waiting) >= _MOST_WAITING and not self.outage:
            self.try_flush()
        return f"{self.run_id}:{seq}"

    def flush(self) -> None:
        """Returns once everything added so far is on disk."""
        with self._flushing:
            try:
                self._save_all()
                self._failure, self._failing_since, self.outage = None, None, ""
            except StorageError as error:
                since = self._failing_since = self._failing_since or time.monotonic()
                may_pass = isinstance(self._db.path, ObjectPath) and time.monotonic() - since < LONGEST_OUTAGE_S
                self._failure, self.outage = (None, str(error)) if may_pass else (str(error), "")
                raise

    def try_flush(self) -> None:
        """Flushes, and raises nothing: a failure sets `outage`, or is raised by the next `add`."""
        try:
            self.flush()
        except StorageError:
            pass
        except Exception as error:  # a record that does not fit its table must not end the saving unseen
            cause = f"cannot save run {self.run_id} in {self._db.path}: {type(error).__name__}: {error}"
            self._failure, self.outage = cause, ""

    def close(self) -> str:
        """Saves everything, and gives the name of a snapshot of the whole db. May be called again."""
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self.flush()
        if not self._has_snapshot:
            self._join(Compactor.join_all)
            write_snapshot(self._db.path, self.run_id, self._db.contents())
            self._has_snapshot = True
            tidy(self._db)
        return self.run_id

    def _next_time(self) -> int:
        """A time later than every run's, so that the newest counts as such even where the clock is behind."""
        newest = max((run.at_us for run in self._db.runs()), default=0)
        self._at_us = max(time.time_ns() // 1000, newest + 1, self._at_us + 1)
        return self._at_us

    def _save_all(self) -> None:
        with self._adding:
            last = self._seq
        # The record that starts the run goes before its other rows, and the one that ends it after them.
        if not self._saved[RUNS] and self._waiting[RUNS]:
            self._save(RUNS, min(last, _seq(self._waiting[RUNS][0])))
        for stream in (*STREAMS[1:], RUNS):
            self._save(stream, last)

    def _save(self, stream: Stream, last: int) -> None:
        waiting, saved = self._waiting[stream], self._saved[stream]
        stop = bisect_right(waiting, last, key=_seq)
        # Chosen by `seq`, so that Ctrl-C between any two lines here neither loses a row nor repeats one.
        if rows := waiting[bisect_right(waiting, saved, key=_seq) : stop]:
            piece = Piece(Span(self.run_id, saved + 1, _seq(rows[-1])), to_table(stream, rows))
            if file := write_pieces(self._db.path, stream, [piece]):
                self._compactors[stream].add(file)
            self._saved[stream] = piece.span.last
        with self._adding:
            del waiting[:stop]

    def _join(self, how: Callable[[Compactor], None]) -> None:
        try:
            for compactor in self._compactors.values():
                how(compactor)
        except StorageError as error:  # every row is still in the small files
            self._db.scanner.report(f"the files of run {self.run_id} were not all joined: {error}")

    def _repeat(self, job: Callable[[], None]) -> None:
        due = time.monotonic() + FLUSH_EVERY_S
        while not self._closing.wait(due - time.monotonic()):
            due = time.monotonic() + FLUSH_EVERY_S
            job()
