"""The status file of a live run, which is no part of the perf-db's data.

A run's `Heartbeat` keeps it fresh and listens for `warptune stop`. A `LivenessTracker` tells living runs from dead.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from warptune.orchestrator.monitoring.progress import Progress
from warptune.storage.db.locations import Location, ObjectPath, is_there, names_in, reaching, read_regular
from warptune.storage.fileio import parse_json, reason
from warptune.tasks.core.errors import StorageError, describe_exception
from warptune.tasks.core.records import RunState

FOLDER = "live"
STATUS, STOP = ".json", ".stop"

_LARGEST = 10**17
_REMEDY = "A run that is alive writes it afresh; otherwise delete it."

RUNNING, DEAD = "running", "dead"
UNSURE = "unsure"  # on another machine, and not yet seen to change
DEAD_AFTER_S = 20.0
POLL_S = 0.25

_EVERY_S = 1.0
_SWEEP_EVERY = 10  # beats
_MOST_NOTES = 200


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveStatus:
    """The content of a status file."""

    run: str | None = None  # None until it has written to the perf-db
    host: str
    pid: int
    machine: str = ""  # see `this_machine`
    born: str = ""  # see `birth_of`
    started_us: int  # since 1970, by its own clock
    beat: int = 0  # rises with every write
    operations: tuple[str, ...] = ()
    ending: str | None = None  # a RunState, left by a run that could not store it in the perf-db
    error: str = ""
    notes: tuple[str, ...] = ()
    progress: Progress


def encode(status: LiveStatus) -> str:
    return json.dumps(status, default=lambda item: {field.name: getattr(item, field.name) for field in fields(item)})


def read_status(path: Location) -> LiveStatus:
    with reaching(path):
        if not path.is_file():  # a pipe would block
            raise StorageError(f"{path} is not a file. {_REMEDY}")
        data = read_regular(path)
    try:
        status: LiveStatus = _decode(parse_json(data, path, _REMEDY), LiveStatus, "status")
    except ValueError as error:
        raise StorageError(f"{path} is damaged: {error}. {_REMEDY}") from None
    return status


def _decode(value: Any, kind: Any, place: str) -> Any:
    """Decodes JSON by type annotations. Unknown keys are passed over, so that a newer version's run can be watched."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _decode(value, inner[0], place)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(item, inner[0], place) for item in value)
    if origin is Mapping and isinstance(value, dict):
        return {key: _decode(item, inner[1], place) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        known = (field for field in fields(kind) if field.name in value)
        try:
            return kind(**{f.name: _decode(value[f.name], f.type, f"{place}.{f.name}") for f in known})
        except TypeError:
            raise ValueError(f"{place} lacks a key") from None
    if kind in (str, bool) and isinstance(value, kind):
        return value
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < _LARGEST:
        return value
    raise ValueError(f"{place} has a value that it cannot have")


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
                if _is_known(path):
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


def _is_known(path: Location) -> bool:
    """Whether a file is known to be there, which it is not while its storage cannot be reached."""
    try:
        return is_there(path)
    except StorageError:
        return False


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


def forget(path: Location) -> None:
    """Removes a run's status file, its stop request and its unfinished write."""
    for suffix in (STATUS, STOP, ".tmp"):
        with contextlib.suppress(OSError):
            path.with_suffix(suffix).unlink()


def _replace(path: Location, data: bytes) -> None:
    """Replaces a status file, with no fsync: it is worthless after a power cut."""
    if isinstance(path, ObjectPath):
        return path.write_bytes(data)
    path.parent.mkdir(exist_ok=True)
    temporary = path.with_suffix(".tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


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
            if _is_known(self._path.with_suffix(STOP)):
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
                _replace(self._path, encode(self._status).encode("ascii"))
            except OSError:
                return False
            return True

    def _sweep(self, ended_too: bool = True) -> None:
        """Removes what earlier runs left. One that is alive after all writes its file again."""
        for liveness in self._tracker.look():
            if not liveness.may_be_running and (ended_too or not liveness.status.ending):
                forget(liveness.path)
