"""File input and output: atomic writes, and JSON that is read within limits. Standard library only."""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.text import decode

MAX_BYTES = 256 << 20  # of a JSON file


@contextlib.contextmanager
def temporary_in(folder: Path) -> Iterator[Path]:
    """Yields a temporary name that no reader looks at, and removes whatever is left under it."""
    path = folder / f".{os.urandom(8).hex()}.tmp"
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def commit(temporary: Path, path: Path) -> None:
    """Renames a finished file into place, with fsync, so that it survives a power cut."""
    _sync(temporary)
    os.replace(temporary, path)
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        _sync(path.parent)


def replace_file(path: Path, data: bytes) -> None:
    """Replaces a file atomically. It keeps its permissions, and a link keeps pointing at it."""
    try:
        real = Path(os.path.realpath(path))
        mode = path.stat().st_mode if path.exists() else None
        if mode is not None and not stat.S_ISREG(mode):
            raise StorageError(f"cannot write {path}: it is a folder or a device. Give the name of a file.")
        real.parent.mkdir(parents=True, exist_ok=True)
        with temporary_in(real.parent) as temporary:
            temporary.write_bytes(data)
            if mode is not None:
                temporary.chmod(stat.S_IMODE(mode))
            commit(temporary, real)
    except (OSError, ValueError) as error:
        raise StorageError(
            f"cannot write {path}: {reason(error)}. Choose a folder that you can write to, on a disk with free space."
        ) from None


def reason(error: BaseException) -> str:
    """Why a file operation failed, without the temporary name that the exception would show."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return " ".join(str(error).split())[:200] or type(error).__name__


def require_format(path: object, version: int, newest: int) -> None:
    """Refuses a file whose format is newer than this release reads."""
    if version > newest:
        raise StorageError(
            f"{path} is in format {version}, and this warptune reads formats up to {newest}. Upgrade warptune."
        )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_json(path: Path, remedy: str) -> Any:
    """Parses a JSON file in any Unicode encoding. An object may not give one name two values."""
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is limited as well.
            data = None if path.stat().st_size > MAX_BYTES else file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot read {path}: {reason(error)}. {remedy}") from None
    return parse_json(data, path, remedy)


def parse_json(data: bytes | None, path: object, remedy: str) -> Any:
    """Parses the contents of `path`, which are None if it is too large to be read."""
    if data is None or len(data) > MAX_BYTES:
        raise StorageError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. {remedy}")
    try:
        return json.loads(decode(data, "strict"), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise StorageError(f"{path} is nested deeper than the limit of Python's JSON parser. {remedy}") from None
    except json.JSONDecodeError as error:
        raise StorageError(
            f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}). {remedy}"
        ) from None
    except ValueError as error:
        raise StorageError(f"{path} cannot be read as JSON: {reason(error)}. {remedy}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        for name, value in pairs:
            if value is not document[name] and value != document[name]:
                raise ValueError(f"an object gives {name!r} twice, with different values")
    return document
