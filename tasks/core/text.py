"""Users' text: the one place that decides a file's encoding, and whether a name is an address."""

import json
import os
from pathlib import Path

from warptune.tasks.core.errors import StorageError


def decode(data: bytes, errors: str = "replace") -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return data.decode(json.detect_encoding(data), errors)


def read_text(data: bytes) -> str:
    """Decodes a file of lines, each ending in `\\n`. Files joined with `cat` have a byte-order mark each."""
    return decode(data).replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def escape_surrogates(text: str) -> str:
    """Writes lone surrogates as escapes, since UTF-8, and so Parquet, cannot hold them."""
    return text.encode(errors="backslashreplace").decode()


def escape_controls(text: str) -> str:
    """One line, with control characters written as escapes."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_address(name: str) -> bool:
    """Whether a name starts as `s3://` does, and so is no local path."""
    scheme, found, _ = name.partition("://")
    return bool(found) and scheme.replace("+", "").isalnum()


def local_path(name: str | os.PathLike[str]) -> Path:
    """Refuses an address, which `Path` would turn into a folder called `s3:`."""
    path = Path(name)
    if is_address(os.fspath(name)) or (path.parts[:1] == ("s3:",) and not os.path.lexists(path)):
        raise StorageError(f"{name} is an address, but this takes a local path. Download it first, or upload it later.")
    return path
