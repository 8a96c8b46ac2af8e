"""Tells living runs from dead ones by their status files, and asks a run to stop."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from warptune.orchestrator.monitoring.status import FOLDER, STATUS, STOP, LiveStatus, is_known_to_exist, read_status
from warptune.storage.db.locations import Location, ObjectPath, names_in
from warptune.storage.fileio import reason
from warptune.tasks.core.errors import StorageError

RUNNING, DEAD = "running", "dead"
UNSURE = "unsure"  # on another machine, and not yet seen to change
DEAD_AFTER_S = 20.0
POLL_S = 0.25


def this_machine() -> str:
    """An id shared by processes that can see each other by pid, as a host name need not be. Empty if unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return ""


def birth_of(pid: int) -> str:
    """A process's start time, which tells it from a later one with its pid. Empty if it has ended."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    return "" if state in (b"Z", b"X") else rest[18].decode()


@dataclass(frozen=True, slots=True)
class RunLiveness:
    """A run's latest status, and whether it is alive."""

    path: Location
    status: LiveStatus
    state: str  # RUNNING, DEAD, UNSURE, or the RunState that it ended in
    silent_s: float  # since this reader saw it change

    @property
    def may_be_running(self) -> bool:
        return self.state in (RUNNING, UNSURE)


class LivenessTracker:
    """Judges runs by whether their status files change, and never by a file's time, which is another machine's."""

    def __init__(self, db: Location, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock, self._machine = db / FOLDER, clock, this_machine()
        self._seen: dict[Location, tuple[LiveStatus, float, bool]] = {}  # the status, since when, and if it changed
        self.damaged: dict[Location, str] = {}  # at the last look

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
        told: set[Location] = set()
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

    def _paths(self) -> list[Location]:
        try:
            names = names_in(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            self.damaged[self._folder] = f"cannot read {self._folder}: {reason(error)}. Check its permissions."
            return list(self._seen)
        return [self._folder / name for name in names if name.endswith(STATUS) and not name.startswith(".")]

    def _read(self, path: Location) -> None:
        """Reads one status file. One that cannot be read counts as unchanged."""
        try:
            status = read_status(path)
        except StorageError:
            try:  # an object that is replaced while it is read comes out cut short
                status = read_status(path)
            except StorageError as error:
                if is_known_to_exist(path):
                    self.damaged[path] = str(error)
                return
        if path not in self._seen or self._seen[path][0].beat != status.beat:
            self._seen[path] = status, self._clock(), path in self._seen

    def _judge(self, path: Location) -> RunLiveness:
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
        if isinstance(request, ObjectPath):
            request.write_bytes(b"")
        else:
            request.open("x").close()  # empty, so that it fits on a full disk
    except FileExistsError:
        pass
    except OSError as error:
        raise StorageError(
            f"cannot ask the run to stop, since {request} cannot be written: {reason(error)}. "
            f"Run `stop` as the run's owner, or send SIGTERM to process {status.pid} on {status.host}."
        ) from None
