"""Opens another tool's file and hands it to the reader that recognises it, and lists the writers."""

import bz2
import gzip
import json
import os
import zlib
from functools import partial
from pathlib import Path

from warptune.storage import dispatched
from warptune.storage.atomic import reason
from warptune.storage.foreign.choosing import Export
from warptune.storage.foreign.imported import Imported, Skips
from warptune.storage.foreign.kernel_tuner import KERNEL_TUNER, Cache, import_cache, is_cache, parse_cache
from warptune.storage.foreign.kernel_tuner_out import export_kernel_tuner, kernel_tuner_conflicts
from warptune.storage.foreign.miopen_in import FINDDB, PERFDB, read_miopen
from warptune.storage.foreign.miopen_out import export_miopen, miopen_conflicts
from warptune.storage.foreign.miopen_records import has_records, sqlite_items, text_items
from warptune.storage.perfdb import PerfDb
from warptune.tasks.errors import StorageError

MAX_BYTES = 512 << 20
_SQLITE = b"SQLite format 3\0"

EXPORTS: dict[str, Export] = {
    PERFDB: partial(export_miopen, PERFDB),
    FINDDB: partial(export_miopen, FINDDB),
    KERNEL_TUNER: export_kernel_tuner,
}


def read_foreign(path: str | os.PathLike[str]) -> Imported:
    """MIOpen's perf-db or find-db, or a Kernel Tuner cache, as the records of one run."""
    path = Path(path)
    data, packed = _read(path)
    if data.startswith(_SQLITE):
        if packed:
            raise StorageError(f"{path} is a compressed SQLite file. Unpack it first.")
        skips = Skips(str(path), "perf_db row")
        return read_miopen(path, sqlite_items(path, skips), skips)
    text = _decode(data)
    if dispatched.is_saved(text):
        return Imported(*dispatched.as_records(str(path), text), notes=[])
    if is_cache(text):
        return import_cache(parse_cache(str(path), text))
    if has_records(text):
        skips = Skips(str(path))
        trimmed = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
        return read_miopen(path, text_items(trimmed, skips), skips)
    raise StorageError(
        f"{path} is not a MIOpen perf-db, a MIOpen find-db, a Kernel Tuner cache or a file that perf_dispatch saved: "
        f"{_start(text)}. Give one of those, or the folder of a perf-db."
    )


def read_kernel_tuner(path: str | os.PathLike[str]) -> Cache:
    text = _decode(_read(Path(path))[0])
    if not is_cache(text):
        raise StorageError(f"{path} is not a Kernel Tuner cache, which is JSON with tune_params: {_start(text)}.")
    return parse_cache(str(path), text)


def list_conflicts(db: PerfDb) -> list[str]:
    """One line for each result that imported files disagree on, with the value that an export would hold."""
    return [*miopen_conflicts(db), *kernel_tuner_conflicts(db)]


def _read(path: Path) -> tuple[bytes, bool]:
    """The content, and whether it was compressed, as both projects ship their files."""
    try:
        with path.open("rb") as file:
            start = file.peek(3)
            packed = start.startswith((b"BZh", b"\x1f\x8b"))
            stream = file if not packed else bz2.open(file) if start.startswith(b"BZh") else gzip.open(file)  # noqa: SIM115
            data = None if path.stat().st_size > MAX_BYTES else stream.read(MAX_BYTES + 1)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise StorageError(
            f"cannot read {path}: {reason(error)}. Check the path, and that the file is whole."
        ) from None
    if data is None or len(data) > MAX_BYTES:
        raise StorageError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Split it, and merge the parts.")
    return data, packed


def _decode(data: bytes) -> str:
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _start(text: str) -> str:
    return f"it starts with {text.lstrip()[:40]!r}" if text.strip() else "it is empty"
