"""What the functions on perf-dbs share: checked paths, warnings of damage, and errors that suit Python."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from warptune.tasks.core.errors import OptionError, StorageWarning, WarptuneError

if TYPE_CHECKING:
    from warptune.storage.db.perfdb import PerfDb

PathName = str | os.PathLike[str]

_SWITCHES = ("force", "dry-run", "across-devices")
_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]*)")


def path_text(name: str, given: object) -> str:
    """The text of the argument `name`, which must be a path or an address."""
    if not isinstance(given, str | os.PathLike) or not isinstance(text := os.fspath(given), str):
        raise OptionError(f"{name} must be a path, as text or a Path, not {given!r:.80}.")
    return text


def warn_of(messages: Iterable[str], *, is_note: bool = False) -> None:
    for message in messages:
        warnings.warn(StorageWarning(message, is_note), stacklevel=_users_frame())


@contextmanager
def reading(name: str) -> Iterator["PerfDb"]:
    """Opens a perf-db, and afterwards warns of the damage that reading it met."""
    from warptune.storage.db.perfdb import PerfDb  # two published files are compared without Arrow

    db = PerfDb.open(name)
    try:
        yield db
    finally:
        warn_of(db.damage)
        warn_of(db.notes, is_note=True)


@contextmanager
def spelling_flags(*keywords: str) -> Iterator[None]:
    """Where an error names the flag of one of `keywords`, adds how Python spells it. Only tracebacks show that."""
    try:
        yield
    except WarptuneError as error:
        for flag in dict.fromkeys(_FLAG.findall(str(error))):
            if (keyword := flag.replace("-", "_")) in keywords:
                error.add_note(f"In Python, --{flag} is {keyword}={'True' if flag in _SWITCHES else '...'}")
        raise


def _users_frame() -> int:
    """The `stacklevel` of the nearest caller outside warptune, as its own caller would count."""
    import inspect

    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("warptune", "contextlib"):
        level, frame = level + 1, frame.f_back
    return level
