"""Counts the geometries that a table lacks, in a shapes file that any number of processes share."""

import atexit
import fcntl
import json
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from warptune.storage.fileio import reason, replace_file
from warptune.tasks.core.errors import OptionError, StorageError
from warptune.tasks.core.host import try_lock
from warptune.tasks.core.text import local_path
from warptune.tasks.core.values import Scalar

MAX_BYTES = 1 << 20  # past this, repeats are added up, and the rarest geometries dropped until half is free

_SECONDS_BETWEEN_WRITES = 5.0
_REMEMBERED = 16_384
_LOCK_TRIES, _LOCK_PAUSE_S = 100, 0.002

GeometryItems = tuple[tuple[str, Scalar], ...]


class MissLog:
    """Counts misses. A geometry is written when first missed, so a killed process loses only some repeats."""

    _pending: Counter[tuple[str, GeometryItems]]

    def __init__(self, path: str | os.PathLike[str], operations: Iterable[str], warn: Callable[[str], None]) -> None:
        """Opens the log. With several operations, `misses.jsonl` stands for `misses.NAME.jsonl`."""
        file, names = Path(os.path.abspath(local_path(path))), set(operations)
        self._paths = {
            name: file.parent / f"{file.stem}.{quote(name, safe='')}{file.suffix}" if len(names) > 1 else file
            for name in names
        }
        for one in self._paths.values():
            _require_ours(one)
        self._warn: Callable[[str], None] | None = warn
        self._start_afresh()
        _LOGS.add(self)

    def count(self, operation: str, geometry: Mapping[str, Scalar]) -> None:
        key = operation, tuple(geometry.items())
        with self._lock:
            self._pending[key] += 1
            can_wait = key in self._seen or (self._is_failing and len(self._pending) < _REMEMBERED)
            if can_wait and time.monotonic() < self._due:
                return
            if not self._seen or len(self._seen) >= _REMEMBERED:
                self._seen.clear()
                _flush_when_a_worker_ends()
            self._seen.add(key)
        self.flush()

    def flush(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, Counter()
            self._due, self._is_failing = time.monotonic() + _SECONDS_BETWEEN_WRITES, False
        for operation in {operation for operation, _ in pending}:
            own = Counter({key: n for key, n in pending.items() if key[0] == operation})
            try:
                _append(self._paths[operation], b"".join(_line(geometry, n) for (_, geometry), n in own.items()))
            except (OSError, StorageError) as error:  # a full disk must not end the program
                self._put_off(own)
                if warn := self._warn:
                    self._warn = None
                    warn(f"misses cannot be written to {self._paths[operation]}: {reason(error).removesuffix('.')}.")

    def __del__(self) -> None:
        if getattr(self, "_pending", None):
            self.flush()

    def _put_off(self, counts: Counter[tuple[str, GeometryItems]]) -> None:
        """Keeps the commonest misses for a later write, and spares the next ones the wait for a lock."""
        with self._lock:
            self._pending = Counter(dict((self._pending + counts).most_common(_REMEMBERED // 2)))
            self._is_failing = True

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._pending = Counter()
        self._seen: set[tuple[str, GeometryItems]] = set()
        self._due, self._is_failing = 0.0, False


def _line(geometry: GeometryItems, weight: float) -> bytes:
    return json.dumps({"geometry": dict(geometry), "weight": weight}).encode() + b"\n"


def _require_ours(path: Path) -> None:
    """Refuses a file that is not a log of misses, whose lines would be lost when it is compacted."""
    if not os.path.exists(path):
        return
    try:
        with open(path if path.is_file() else path.parent, "rb") as file:
            start = file.read(len(_START))
    except OSError:
        start = b"?"
    if not _START.startswith(start):
        raise OptionError(f"misses: {path} exists, and is not a readable log of misses. Give the name of a new file.")


def _append(path: Path, lines: bytes) -> None:
    """Appends under a file lock, but never waits long, since the lock's holder may be stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(_LOCK_TRIES):
        with open(path, "a+b", buffering=0) as file:
            try:
                try_lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_LOCK_PAUSE_S)
                continue
            try:
                if _append_locked(path, file.fileno(), lines):
                    return
            finally:
                try_lock(file, fcntl.LOCK_UN)  # a child forked meanwhile would keep it past closing
    raise StorageError("another process keeps it locked")


def _append_locked(path: Path, descriptor: int, lines: bytes) -> bool:
    """Appends or compacts. False if another process has replaced the file since it was opened."""
    status = os.fstat(descriptor)
    if not os.path.exists(path) or not os.path.samestat(status, path.stat()):
        return False
    size = status.st_size
    is_torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
    if is_torn or size + len(lines) > MAX_BYTES:
        replace_file(path, _compacted(os.pread(descriptor, size, 0) + b"\n" + lines))
    elif os.write(descriptor, lines) < len(lines):
        os.ftruncate(descriptor, size)
        raise StorageError("the disk is full")
    return True


def _compacted(data: bytes) -> bytes:
    weights: Counter[GeometryItems] = Counter()
    for line in reversed(data.splitlines()):  # among equals, the newest stay
        try:
            document = json.loads(line)
            weights[tuple(document["geometry"].items())] += document["weight"]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            continue  # cut short by a crash
    kept = bytearray()
    for geometry, weight in weights.most_common():
        if len(kept) + len(line := _line(geometry, weight)) > MAX_BYTES // 2:
            break
        kept += line
    return bytes(kept)


def _flush_all() -> None:
    for log in list(_LOGS):
        log.flush()


def _forget_the_parents_counts() -> None:
    for log in _LOGS:
        log._start_afresh()


def _flush_when_a_worker_ends() -> None:
    """Registers a flush with `multiprocessing`, whose workers skip `atexit`."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _flush_all, exitpriority=0)


_START = b'{"geometry": '
_LOGS: weakref.WeakSet[MissLog] = weakref.WeakSet()
atexit.register(_flush_all)
os.register_at_fork(after_in_child=_forget_the_parents_counts)
