"""Tries each thing that tuning needs of this machine."""

import importlib.metadata
import importlib.util
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from warptune.tasks.builder.compile import compile_apart, compile_once
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.devices import Kind
from warptune.tasks.core.errors import SetupError, WarptuneError, describe_exception
from warptune.tasks.core.platform import platforms
from warptune.tasks.core.versions import TRITON, SupportedVersions
from warptune.tasks.triton import compiler as triton


class State(StrEnum):
    """Whether a check passed."""

    OK = "ok"
    ABSENT = "absent"  # and this machine can tune without it
    FAULT = "fault"


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one of `doctor`'s checks."""

    check: str
    state: State
    detail: str  # what was found; unless ok, the fix too


def examine(check: str, probe: Callable[[], str], *, needed: bool = True) -> Finding:
    try:
        return Finding(check, State.OK, probe())
    except (WarptuneError, OSError) as error:
        return Finding(check, State.FAULT if needed else State.ABSENT, describe_exception(error))


def check_machine() -> list[Finding]:
    folders = [examine("temporary folder", _temporary_folder), examine("binary cache", _binary_cache)]
    devices = [finding for one in sorted(platforms(), key=lambda one: one.is_gpu) for finding in one.check()]
    return [*folders, *devices, examine("Triton", _triton, needed=False)]


def _temporary_folder() -> str:
    folder = tempfile.gettempdir()
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise SetupError(f"{folder} is mounted noexec. Point TMPDIR at another disk.")
    return folder


def _binary_cache() -> str:
    folder = BinaryCache.from_environment().folder
    try:
        require_writable(folder)
    except OSError as error:
        raise SetupError(
            f"cannot write to {folder} ({error.strerror}), so every run compiles afresh. Set WARPTUNE_CACHE_DIR."
        ) from None
    return str(folder)


def require_writable(folder: Path) -> Path:
    """Tries the folder, or else the one in which it would be made, and returns that. Leaves nothing behind."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    with tempfile.NamedTemporaryFile(dir=existing, prefix=".", suffix=".tmp", buffering=0) as file:
        file.write(b"probe")
    return existing


def compile_probe(kind: Kind, target: str, name: str, source: str, fix: str, apart: bool = False) -> bytes:
    """The binary of a small source whose entry is `probe`. `apart`: from a child process."""
    tree = SourceTree(name, ((name, source.encode()),))
    job = CompileJob(kind=kind, target=target, toolchain="", tree=tree, entries=("probe",))
    compiled = compile_apart(job) if apart else compile_once(job)
    if compiled.binary is None:
        lines = compiled.log.splitlines()
        raise SetupError(f"a small test does not compile: {next((x for x in lines if 'error' in x), lines[0])}\n{fix}")
    return compiled.binary


def _triton() -> str:
    if importlib.util.find_spec("triton") is None:
        raise SetupError(f"not installed; only wt.Triton needs it. {triton.INSTALL_HINT}")
    return with_remark(triton.toolchain(), TRITON)


def with_remark(detail: str, library: SupportedVersions) -> str:
    """Says so if the library's version is in use only because it passed its self-test."""
    return f"{detail}; {library.remark}" if library.admitted else detail
