"""Reads the status files in a perf-db's folder, and tells the living runs from the dead."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from warptune.orchestrator.monitoring.status import (
    FOLDER,
    STATUS,
    STOP,
    LiveStatus,
    birth_of,
    read_status,
    this_machine,
)
from warptune.storage.fileio import reason
from warptune.tasks.core.errors import StorageError

RUNNING, DEAD = "running", "dead"
UNSURE = "unsure"  # on another machine, and not yet seen to change
DEAD_AFTER_S = 20.0
POLL_S = 0.25


@dataclass(frozen=True, slots=True)
class RunLiveness:
    """A run's latest status, and whether it is alive."""

    path: Path
    status: LiveStatus
    state: str  # one of the above, or the RunState that it ended in
    silent_s: float  # since this reader saw it change

    @property
    def may_be_running(self) -> bool:
        return self.state in (RUNNING, UNSURE)


class LivenessTracker:
    """Judges runs by whether their status files change, and never by a file's time, which is another machine's."""

    def __init__(self, db: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock, self._machine = db / FOLDER, clock, this_machine()
        self._seen: dict[Path, tuple[LiveStatus, float, bool]] = {}  # the status, since when, and if it ever changed
        self.damaged: dict[Path, str] = {}  # at the last look

    def look(self) -> list[RunLiveness]:
        """Reads and judges every status file, oldest run first."""
        self.damaged = {}
        paths = self._paths()
        for path in paths:
            self._read(path)
        self._seen = {path: self._seen[path] for path in paths if path in self._seen}
        return sorted(map(self._judge, self._seen), key=lambda liveness: liveness.status.started_us)

    def settle(self, on_wait: Callable[[RunLiveness], None]) -> list[RunLiveness]:
        """Looks until it is sure of every run. `on_wait` hears once of each that keeps it waiting."""
        told: set[Path] = set()
        while True:
            live_runs = self.look()
            unsure = [liveness for liveness in live_runs if liveness.state == UNSURE]
            if not unsure:
                return live_runs
            for liveness in unsure:
                if liveness.silent_s > DEAD_AFTER_S / 10 and liveness.path not in told:
                    told.add(liveness.path)
                    on_wait(liveness)
            time.sleep(POLL_S)

    def _paths(self) -> list[Path]:
        try:
            names = os.listdir(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            self.damaged[self._folder] = f"cannot read {self._folder}: {reason(error)}. Check its permissions."
            return list(self._seen)
        return [self._folder / name for name in names if name.endswith(STATUS) and not name.startswith(".")]

    def _read(self, path: Path) -> None:
        """Reads one status file. One that cannot be read counts as unchanged."""
        try:
            status = read_status(path)
        except StorageError as error:
            if os.path.lexists(path):
                self.damaged[path] = str(error)
            return
        if path not in self._seen or self._seen[path][0].beat != status.beat:
            self._seen[path] = status, self._clock(), path in self._seen

    def _judge(self, path: Path) -> RunLiveness:
        status, since, has_changed = self._seen[path]
        silent_s = self._clock() - since
        if status.ending:
            state = status.ending
        elif status.born and status.machine and status.machine == self._machine:
            state = RUNNING if birth_of(status.pid) == status.born else DEAD
        else:
            state = DEAD if silent_s > DEAD_AFTER_S else RUNNING if has_changed else UNSURE
        return RunLiveness(path, status, state, silent_s)


def request_stop(liveness: RunLiveness) -> None:
    request, status = liveness.path.with_suffix(STOP), liveness.status
    try:
        request.open("x").close()  # empty, so that it fits on a full disk
    except FileExistsError:
        pass
    except OSError as error:
        raise StorageError(
            f"cannot ask the run to stop, since {request} cannot be written: {reason(error)}. "
            f"Run `stop` as the run's owner, or send SIGTERM to process {status.pid} on {status.host}."
        ) from None


def forget(path: Path) -> None:
    """Removes a run's status file, its stop request and its unfinished write."""
    for suffix in (STATUS, STOP, ".tmp"):
        with contextlib.suppress(OSError):
            path.with_suffix(suffix).unlink()
