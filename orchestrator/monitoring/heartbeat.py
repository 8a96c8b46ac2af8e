"""Keeps a run's status file fresh, and listens for `warptune stop`."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from warptune.orchestrator.monitoring.liveness import LivenessTracker, birth_of, this_machine
from warptune.orchestrator.monitoring.progress import Progress
from warptune.orchestrator.monitoring.status import (
    FOLDER,
    STATUS,
    STOP,
    LiveStatus,
    forget,
    is_known_to_exist,
    write_status,
)
from warptune.storage.db.locations import Location
from warptune.tasks.core.errors import describe_exception
from warptune.tasks.core.records import RunState

_EVERY_S = 1.0
_SWEEP_EVERY = 10  # beats
_MOST_NOTES = 200


class Heartbeat:
    """Writes the status file from a thread, so that a busy driver looks alive. It never fails a run."""

    def __init__(self, db: Location, operations: Sequence[str], stop: threading.Event, started: float) -> None:
        """Sets `stop` on request. `started` is by `time.monotonic`."""
        self._path = db.absolute() / FOLDER / f"{os.urandom(8).hex()}{STATUS}"
        self._tracker = LivenessTracker(db.absolute())
        self._stop, self._started = stop, started
        self._progress = Progress(phase="starting", elapsed_s=0.0)
        self._notes: list[str] = []
        self._status = LiveStatus(
            host=socket.gethostname(),
            pid=os.getpid(),
            machine=this_machine(),
            born=birth_of(os.getpid()),
            started_us=int((time.time() - (time.monotonic() - started)) * 1e6),
            operations=tuple(operations),
            progress=self._progress,
        )
        self._writing, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._live, name="warptune-status", daemon=True)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def progress(self, progress: Progress) -> None:
        self._progress = progress

    def name_run(self, run: str) -> None:
        """Gives the status its run's id. A record that is stored earlier would look like a dead run's."""
        with self._writing:
            self._status = replace(self._status, run=run)
        self._write()

    def __enter__(self) -> None:
        self._sweep()
        self._write()
        self._thread.start()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._closing.set()
        self._thread.join()
        if error is None and self._status.run:  # the perf-db says how it ended
            forget(self._path)
            return
        if isinstance(error, Exception):
            self._status = replace(self._status, ending=RunState.FAILED, error=describe_exception(error))
        else:
            is_interrupted = error is not None or self._stop.is_set()
            self._status = replace(self._status, ending=RunState.INTERRUPTED if is_interrupted else RunState.FINISHED)
        if not self._write():  # on a full disk, the old file's room may be enough
            forget(self._path)
            self._write()

    def _live(self) -> None:
        while not self._closing.wait(_EVERY_S):
            if is_known_to_exist(self._path.with_suffix(STOP)):
                self._stop.set()
            self._write()
            if self._status.beat % _SWEEP_EVERY == 0:
                self._sweep(ended_too=False)

    def _write(self) -> bool:
        with self._writing:
            progress = replace(self._progress, elapsed_s=time.monotonic() - self._started)
            notes = tuple(self._notes[-_MOST_NOTES:])
            self._status = replace(self._status, beat=self._status.beat + 1, progress=progress, notes=notes)
            try:
                write_status(self._path, self._status)
            except OSError:
                return False
            return True

    def _sweep(self, ended_too: bool = True) -> None:
        """Removes what earlier runs left. One that is alive after all writes its file again."""
        for liveness in self._tracker.look():
            if not liveness.may_be_running and (ended_too or not liveness.status.ending):
                forget(liveness.path)
