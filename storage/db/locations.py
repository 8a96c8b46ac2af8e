"""Where a perf-db or a published file lies: in a folder, or on object storage.

Both are reached by a path's methods. They differ in how a finished file appears whole: by a rename, or by an upload.
"""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, Self

import pyarrow.fs as pafs

from warptune.storage import fileio
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.text import is_address

_S3 = re.compile(r"s3://([A-Za-z0-9][\w.-]*)(/.*)?", re.ASCII | re.DOTALL)
_S3_REMEDY = "Check that the bucket exists, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."


@dataclass(frozen=True, slots=True)
class ObjectPath:
    """An object or a prefix in an S3 bucket, with those methods of `Path` that make sense there.

    It has no `__fspath__`, so that it can never be taken for a local name.
    """

    key: PurePosixPath  # starts with the bucket

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> Self:
        return type(self)(self.key.parent)

    def with_suffix(self, suffix: str) -> Self:
        return type(self)(self.key.with_suffix(suffix))

    def absolute(self) -> Self:
        return self

    def exists(self) -> bool:
        return bool(self._type() != pafs.FileType.NotFound)

    def is_dir(self) -> bool:
        return bool(self._type() == pafs.FileType.Directory)

    def is_file(self) -> bool:
        return bool(self._type() == pafs.FileType.File)

    def mkdir(self, parents: bool = False, exist_ok: bool = True) -> None:
        """Does nothing: a prefix exists once an object has it."""

    def listdir(self) -> list[str]:
        selector = pafs.FileSelector(str(self.key), allow_not_found=True)
        return [info.base_name for info in self._bucket.get_file_info(selector)]

    def read_bytes(self, last: int | None = None) -> bytes:
        """The object's bytes, or at most its `last` ones."""
        with self._bucket.open_input_file(str(self.key)) as file:
            size = min(file.size(), last or file.size())
            return bytes(file.read_at(size, file.size() - size))

    def upload(self, source: Path) -> None:
        # One call into Arrow: after Ctrl-C between an open and a write, closing would store an empty object.
        pafs.copy_files(
            str(source), str(self.key), pafs.LocalFileSystem(), destination_filesystem=self._bucket, use_threads=False
        )

    def write_bytes(self, data: bytes) -> None:
        with staging(self.parent) as temporary:
            temporary.write_bytes(data)
            self.upload(temporary)

    def unlink(self) -> None:
        self._bucket.delete_file(str(self.key))

    def _type(self) -> Any:
        return self._bucket.get_file_info(str(self.key)).type

    @property
    def _bucket(self) -> Any:
        return _connect(self.key.parts[0])


Location = Path | ObjectPath


@cache
def _connect(bucket: str) -> Any:
    return pafs.FileSystem.from_uri(f"s3://{bucket}")[0]


def locate(name: str | os.PathLike[str] | ObjectPath) -> Location:
    """Parses a path or an address. One that cannot be served is refused, and never becomes a local folder."""
    if isinstance(name, ObjectPath):
        return name
    text = os.fspath(name)
    if text.startswith("s3:/") and not is_address(text) and not os.path.lexists(text):
        raise StorageError(f"{text} lacks a slash after s3:. In Python, give an address as text, and not as a Path.")
    if not is_address(text):
        return Path(text)
    scheme = text.partition(":")[0]
    if scheme != "s3":
        raise StorageError(f"{scheme}:// addresses are not supported. Give a local path, or s3://BUCKET/PREFIX.")
    match = _S3.fullmatch(text)
    if not match or "?" in text or ".." in text.split("/") or not text.isprintable():
        raise StorageError(  # without the address, which may hold a secret
            "an S3 address is s3://BUCKET/PREFIX, with no credentials, options or `..`. "
            "Give those in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    return ObjectPath(PurePosixPath(match[1] + (match[2] or "")))


def remedy(path: Location, local: str) -> str:
    """The advice that ends an error about `path`."""
    return _S3_REMEDY if isinstance(path, ObjectPath) else local


@contextlib.contextmanager
def reaching(path: Location) -> Iterator[None]:
    """Turns an `OSError` inside the block into a `StorageError`."""
    try:
        yield
    except OSError as error:
        advice = remedy(path, "Check the path and its permissions.")
        raise StorageError(f"cannot read {path}: {fileio.reason(error)}. {advice}") from None


def is_there(path: Location) -> bool:
    """Whether anything has this name, be it a broken link."""
    with reaching(path):
        return os.path.lexists(path) if isinstance(path, Path) else path.exists()


def is_folder(path: Location) -> bool:
    with reaching(path):
        return os.path.isdir(path) if isinstance(path, Path) else path.is_dir()


def is_file(path: Location) -> bool:
    """Whether it is there and no folder, as a pipe is too."""
    with reaching(path):
        return os.path.exists(path) and not os.path.isdir(path) if isinstance(path, Path) else path.is_file()


def is_same(one: Location, other: Location) -> bool:
    return one.samefile(other) if isinstance(one, Path) and isinstance(other, Path) else one == other


def names_in(folder: Location) -> list[str]:
    return os.listdir(folder) if isinstance(folder, Path) else folder.listdir()


def read_regular(path: Location) -> bytes:
    """A file's bytes, cut short after `MAX_BYTES`. A pipe, which would block, counts as missing."""
    if not path.is_file():
        raise FileNotFoundError(errno.ENOENT, str(path))
    if isinstance(path, ObjectPath):
        return path.read_bytes(fileio.MAX_BYTES + 1)
    with path.open("rb") as file:
        return file.read(fileio.MAX_BYTES + 1)


@contextlib.contextmanager
def staging(folder: Location) -> Iterator[Path]:
    """Yields a local name under which to write a file that `commit` then puts into `folder`."""
    if isinstance(folder, Path):
        with fileio.temporary_in(folder) as temporary:
            yield temporary
    else:
        with tempfile.TemporaryFile() as file:  # it has no name, so a kill leaves nothing
            yield Path(f"/proc/self/fd/{file.fileno()}")


def commit(temporary: Path, path: Location) -> None:
    if isinstance(path, Path):
        fileio.commit(temporary, path)
    else:
        path.upload(temporary)


def replace_file(path: Location, data: bytes) -> None:
    """Replaces a file or an object atomically."""
    if isinstance(path, Path):
        return fileio.replace_file(path, data)
    if len(path.key.parts) < 2 or is_folder(path):
        raise StorageError(f"cannot write {path}: it is a bucket or a prefix. Give the name of a file.")
    try:
        path.write_bytes(data)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {fileio.reason(error)}. {_S3_REMEDY}") from None
