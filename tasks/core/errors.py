"""Why a run cannot proceed. A bad config is not one of these: it is a trial with a status."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from warptune.tasks.core.values import Values

T = TypeVar("T")


class WarptuneError(Exception):
    """Bad input or set-up. The message names the place, the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows: the caller's own lines and the message, in place of pages of our code."""
        import traceback

        steps = traceback.walk_tb(self.__traceback__)
        own = (step for step in steps if not str(step[0].f_globals.get("__name__")).startswith(("warptune", "IPython")))
        lines = [line.rstrip() for line in traceback.StackSummary.extract(own).format()]
        return [*lines, f"{type(self).__name__}: {self}", *getattr(self, "__notes__", ())]


class SpecError(WarptuneError):
    """A spec, or a source file that it names, is wrong."""


class ShapesError(WarptuneError):
    """A geometry, or a file of them, is wrong."""


class OptionError(WarptuneError):
    """An option has a value that cannot be used."""


class SetupError(WarptuneError):
    """The machine or cluster lacks something: a compiler, a driver, a package, a device."""


class ClusterError(SetupError):
    """The machines failed a run, or could not be had. `retryable`: whether the same command may succeed later."""

    def __init__(self, message: str, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.result: Any = None  # the `TuneResult` of what was saved, if the run had begun


class IsolationError(SetupError):
    """An embedded Ray would be open to others, or reach out to them."""


class StorageError(WarptuneError):
    """A perf-db or a published file cannot be read or written."""


class SpecWarning(UserWarning):
    """A spec runs, but may not do what its author means."""


class StorageWarning(UserWarning):
    """Something was left out of what was read or written, such as a damaged file. It `is_note` if nothing is wrong."""

    def __init__(self, message: str, is_note: bool = False) -> None:
        super().__init__(message)
        self.is_note = is_note


class VersionWarning(UserWarning):
    """A library is newer than any that was tested, and passed its self-test."""


def describe_exception(error: BaseException, within: str | None = None) -> str:
    """One line for an exception in users' code, with the last place that it passed in the file `within`."""
    import traceback  # here, like difflib below, since look-ups at run time import this module

    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    text = str(error) if isinstance(error, WarptuneError) else f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == within]
    return f"{frames[-1].filename}, line {frames[-1].lineno}: {text}" if frames else text


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `name`: the closest known one, and the list."""
    import difflib

    names = list(known)
    close = difflib.get_close_matches(name, names, n=1)
    listed = f"Choose from: {', '.join(names)}." if names else "There are none."
    return f"Did you mean {close[0]!r}? {listed}" if close else listed


def call_spec(what: str, function: Callable[..., T], *arguments: object, **named: object) -> T:
    """Calls a function of the spec. If it raises, says which one, where, and for what."""
    try:
        return function(*arguments, **named)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        subject = " and ".join(repr(argument) for argument in arguments if isinstance(argument, Values) and argument)
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        raise SpecError(
            f"{what} failed{f' for {subject}' if subject else ''}: {describe_exception(error, file)}"
        ) from error


def install_hint(extras: str) -> str:
    """The command that adds optional extras. It names this Python, since another's pip would fetch a stranger."""
    import importlib.util
    import shlex
    import shutil
    from pathlib import Path

    package = f"warptune[{extras}]"
    if importlib.util.find_spec("pip"):
        words = [sys.executable, "-m", "pip", "install", package]
    else:  # as in the environments that uv makes
        own_uv = Path(sys.prefix).parent / ".tools/bin/uv"  # where scripts/run puts it
        uv = str(own_uv) if own_uv.is_file() and not shutil.which("uv") else "uv"
        words = [uv, "pip", "install", package, "--python", sys.executable]
    return f"To install it, run: {shlex.join(words)}"
