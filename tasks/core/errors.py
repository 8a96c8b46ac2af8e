"""Why a run cannot proceed. A bad config is not one of these: it is a trial with a status."""

from collections.abc import Iterable


class WarptuneError(Exception):
    """Bad input or set-up. The message names the place, the cause and the fix."""


class SpecError(WarptuneError):
    """A spec, or a source file that it names, is wrong."""


class ShapesError(WarptuneError):
    """A geometry, or a file of them, is wrong."""


class OptionError(WarptuneError):
    """An option has a value that cannot be used."""


class SetupError(WarptuneError):
    """The machine or cluster lacks something: a compiler, a driver, a package, a device."""


class IsolationError(SetupError):
    """An embedded Ray would be open to others, or reach out to them."""


class StorageError(WarptuneError):
    """A perf-db or a published file cannot be read or written."""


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
