"""Files that appear whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def temporary_in(folder: Path) -> Iterator[Path]:
    """A name that no reader looks at. Whatever is still under it afterwards is removed."""
    path = folder / f".{os.urandom(8).hex()}.tmp"
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def commit(temporary: Path, path: Path) -> None:
    """Once this returns, `path` survives a power cut."""
    _sync(temporary)
    os.replace(temporary, path)
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        _sync(path.parent)


def reason(error: BaseException) -> str:
    """Why a file operation failed, without the temporary name that the exception would show."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return " ".join(str(error).split())[:200] or type(error).__name__


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
