"""The status file of a live run, which is no part of the perf-db's data."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

from warptune.orchestrator.monitoring.progress import Progress
from warptune.storage.db.locations import Location, ObjectPath, is_there, reaching, read_regular
from warptune.storage.fileio import parse_json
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


def is_known_to_exist(path: Location) -> bool:
    """Whether a file is known to be there, which it is not while its storage cannot be reached."""
    try:
        return is_there(path)
    except StorageError:
        return False


def forget(path: Location) -> None:
    """Removes a run's status file, its stop request and its unfinished write."""
    for suffix in (STATUS, STOP, ".tmp"):
        with contextlib.suppress(OSError):
            path.with_suffix(suffix).unlink()


def write_status(path: Location, status: LiveStatus) -> None:
    """Replaces a status file, with no fsync: it is worthless after a power cut."""
    data = encode(status).encode("ascii")
    if isinstance(path, ObjectPath):
        return path.write_bytes(data)
    path.parent.mkdir(exist_ok=True)
    temporary = path.with_suffix(".tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
