"""What the functions on perf-dbs share: checked paths, warnings of damage, and errors that suit Python."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from warptune.tasks.core.errors import OptionError, StorageWarning, WarptuneError
from warptune.tasks.core.text import is_address

if TYPE_CHECKING:
    from warptune.storage.db.perfdb import PerfDb

PathName = str | os.PathLike[str]

_FLAG = re.compile(r"`[^`]*`|(?<![\w-])--([a-z][a-z-]*)")  # one between backticks belongs to a command


def path_text(name: str, given: object) -> str:
    """The text of the argument `name`, which must be a path or an address."""
    if not isinstance(given, str | os.PathLike) or not isinstance(text := os.fspath(given), str):
        raise OptionError(f"{name} must be a path, as text or a Path, not {given!r:.80}.")
    return text


def downloaded(name: str) -> bytes | None:
    """The bytes of the file at an address. None if it is no address, or names no file."""
    if not is_address(name):
        return None
    from warptune.storage.db.locations import is_file, locate, reaching, read_regular

    if "@" in name.rpartition("/")[2] or not is_file(path := locate(name)):
        return None
    with reaching(path):
        return read_regular(path)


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
def spelling_flags(function: Callable[..., object]) -> Iterator[None]:
    """Where an error names a flag that `function` has as a keyword, adds that spelling. Only tracebacks show it."""
    try:
        yield
    except WarptuneError as error:
        parameters = inspect.signature(function).parameters
        for flag in filter(None, dict.fromkeys(_FLAG.findall(str(error)))):
            keyword = flag.replace("-", "_")
            if found := parameters.get(keyword) or parameters.get(f"{keyword}s"):  # of a repeatable flag
                error.add_note(f"In Python, --{flag} is {found.name}={'True' if found.default is False else '...'}")
        raise


def _users_frame() -> int:
    """The `stacklevel` of the nearest caller outside warptune, as its own caller would count."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("warptune", "contextlib"):
        level, frame = level + 1, frame.f_back
    return level
