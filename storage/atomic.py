"""Files that appear whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from warptune.tasks.errors import StorageError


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


def replace_file(path: Path, data: bytes) -> None:
    """Keeps the file's permissions, and a link keeps pointing at it."""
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
