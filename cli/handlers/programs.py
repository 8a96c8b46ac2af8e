"""Runs `record` and `run`."""

from collections.abc import Sequence
from pathlib import Path

from warptune.cli.terminal.output import warn
from warptune.interception.program import become
from warptune.storage.lookup.published import read_published
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.platform import platforms
from warptune.tasks.core.text import local_path
from warptune.tasks.recordings import folder


def record(command: Sequence[str], output: str, with_plain: bool, device: str | None) -> None:
    interpreted = _is_emulated(device)
    become(command, interpreted, file=None, recording=_opened(output), all=with_plain)


def run(command: Sequence[str], path: str, strict: bool, misses: str | None, device: str | None) -> None:
    interpreted = _is_emulated(device)
    read_published(path, lazy=True)  # a fault shows now, and not inside the program
    recording = None if misses is None else _opened(misses)
    become(command, interpreted, file=str(Path(path).absolute()), recording=recording, strict=strict)


def _opened(name: str) -> str:
    folder.create(local_path(name))
    warn(f"warptune: {name} will hold your kernels' source and some of their data. Share it as you would those.")
    return str(Path(name).absolute())


def _is_emulated(device: str | None) -> bool:
    kinds = {one.kind: one.is_emulated for one in platforms() if one.runs_triton} | {"auto": False}
    if device is not None and device not in kinds:
        raise OptionError(f"--device: unknown value {device!r}. {suggest(device, kinds)}")
    return kinds[device or "auto"]
