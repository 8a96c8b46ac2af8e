"""The small file in which a running `tune` says how it is doing. It is no part of the perf-db's data."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from warptune.orchestrator.monitoring.progress import Progress
from warptune.storage.fileio import read_json
from warptune.tasks.core.errors import StorageError

FOLDER = "live"
STATUS, STOP = ".json", ".stop"

_LARGEST = 10**17
_REMEDY = "A run that is alive writes it afresh; otherwise delete it."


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


def read_status(path: Path) -> LiveStatus:
    if not os.path.isfile(path):  # a pipe would block
        raise StorageError(f"{path} is not a file. {_REMEDY}")
    try:
        status: LiveStatus = _decode(read_json(path, _REMEDY), LiveStatus, "status")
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
    if kind is str and isinstance(value, str):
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
