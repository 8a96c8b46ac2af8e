"""Reads the status files in a perf-db's folder, and tells the living runs from the dead."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from warptune.orchestrator.status import FOLDER, STATUS, STOP, LiveStatus, birth_of, read_status, this_machine
from warptune.storage.atomic import reason
from warptune.tasks.errors import StorageError

RUNNING, DEAD = "running", "dead"
UNSURE = "unsure"  # on another machine, and not yet seen to change
DEAD_AFTER_S = 20.0
POLL_S = 0.25


@dataclass(frozen=True, slots=True)
class Sighting:
    path: Path
    status: LiveStatus
    state: str  # one of the above, or the RunState that it ended in
    silent_s: float  # since this reader saw it change

    @property
    def may_be_running(self) -> bool:
        return self.state in (RUNNING, UNSURE)


class Lookout:
    """Goes by whether a file changes while it looks, and never by its time, which is another machine's."""

    def __init__(self, db: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock, self._machine = db / FOLDER, clock, this_machine()
        self._seen: dict[Path, tuple[LiveStatus, float, bool]] = {}  # the status, since when, and if it ever changed
        self.damaged: dict[Path, str] = {}  # at the last look

    def look(self) -> list[Sighting]:
        """Oldest run first."""
        self.damaged = {}
        paths = self._paths()
        for path in paths:
            self._read(path)
        self._seen = {path: self._seen[path] for path in paths if path in self._seen}
        return sorted(map(self._judge, self._seen), key=lambda sighting: sighting.status.started_us)

    def settle(self, on_wait: Callable[[Sighting], None]) -> list[Sighting]:
        """Looks until it is sure of every run. `on_wait` hears once of each that keeps it waiting."""
        told: set[Path] = set()
        while True:
            sightings = self.look()
            unsure = [sighting for sighting in sightings if sighting.state == UNSURE]
            if not unsure:
                return sightings
            for sighting in unsure:
                if sighting.silent_s > DEAD_AFTER_S / 10 and sighting.path not in told:
                    told.add(sighting.path)
                    on_wait(sighting)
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
        """A file that cannot be read counts as unchanged."""
        try:
            status = read_status(path)
        except StorageError as error:
            if os.path.lexists(path):
                self.damaged[path] = str(error)
            return
        if path not in self._seen or self._seen[path][0].beat != status.beat:
            self._seen[path] = status, self._clock(), path in self._seen

    def _judge(self, path: Path) -> Sighting:
        status, since, has_changed = self._seen[path]
        silent_s = self._clock() - since
        if status.ending:
            state = status.ending
        elif status.born and status.machine and status.machine == self._machine:
            state = RUNNING if birth_of(status.pid) == status.born else DEAD
        else:
            state = DEAD if silent_s > DEAD_AFTER_S else RUNNING if has_changed else UNSURE
        return Sighting(path, status, state, silent_s)


def request_stop(sighting: Sighting) -> None:
    request, status = sighting.path.with_suffix(STOP), sighting.status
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
