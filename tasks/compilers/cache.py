"""Compilers' answers on disk, by the hash of everything that went into them."""

import contextlib
import os
import re
import secrets
from pathlib import Path

from warptune.tasks.compilers.jobs import Compiled
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.text import local_path
from warptune.tasks.core.values import digest

DEFAULT_CAP_BYTES = 2_000_000_000
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_OURS = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]+\.part)?")
_BINARY, _REFUSAL = b"B", b"R"
_CHECKSUM_BYTES = 16


class BinaryCache:
    """Compiled binaries on disk. Entries appear by rename and have a checksum, so runs share it with no locks."""

    def __init__(self, folder: Path, cap_bytes: int = DEFAULT_CAP_BYTES) -> None:
        self.folder, self._cap_bytes = folder, cap_bytes
        self._room = 0  # what may be written before the folder is measured again
        self.write_error: OSError | None = None

    @classmethod
    def from_environment(cls) -> "BinaryCache":
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = local_path(os.path.expanduser(os.environ.get("WARPTUNE_CACHE_DIR") or Path(base, "warptune")))
        size = os.environ.get("WARPTUNE_CACHE_SIZE") or str(DEFAULT_CAP_BYTES)
        match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([kmgt]?)b?", size.strip().lower())
        if not match:
            raise OptionError(f"WARPTUNE_CACHE_SIZE is {size!r}. Write a size such as 500MB or 2GB.")
        return cls(folder.absolute(), int(float(match[1]) * _UNITS[match[2]]))

    def get(self, key: str, retry_refusals: bool = False) -> Compiled | None:
        """A job's cached result, or None if its entry is missing, damaged, or a refusal that is to be retried."""
        path = self.folder / key[:2] / key
        try:
            content = path.read_bytes()
        except OSError:
            return None
        body = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(key, body) or (retry_refusals and body[:1] == _REFUSAL):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return Compiled(body[1:]) if body[:1] == _BINARY else Compiled(None, body[1:].decode(errors="replace"))

    def put(self, key: str, compiled: Compiled) -> None:
        """Stores a result. A failure costs only time, so it is kept in `write_error` and not raised."""
        body = (
            _REFUSAL + compiled.log.encode(errors="replace") if compiled.binary is None else _BINARY + compiled.binary
        )
        path = self.folder / key[:2] / key
        partial = path.with_name(f"{key}.{secrets.token_hex(8)}.part")
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            self._room -= partial.write_bytes(_checksum(key, body) + body)
            partial.replace(path)
        except OSError as error:
            self.write_error = error
            with contextlib.suppress(OSError):
                partial.unlink()
        if self._room < 0:
            self._trim()

    def _trim(self) -> None:
        """Drops the entries that were used longest ago, leaving a tenth free so that this is rare."""
        entries = []
        for path in self.folder.glob("??/*"):
            with contextlib.suppress(OSError):
                if _OURS.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in entries)
        target = self._cap_bytes if total <= self._cap_bytes else 0.9 * self._cap_bytes
        for _, size, path in sorted(entries):
            if total <= target:
                break
            with contextlib.suppress(OSError):
                path.unlink()
            total -= size
        self._room = min(self._cap_bytes - total, self._cap_bytes // 10)  # other runs write here too


def _checksum(key: str, body: bytes) -> bytes:
    return bytes.fromhex(digest(key, body, size=_CHECKSUM_BYTES))
