"""Starts a program under `record` or `run`, and sets up each of its Python processes. Imports nothing heavy."""

import atexit
import json
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from warptune.tasks.core.errors import OptionError, WarptuneError, describe_exception
from warptune.tasks.recordings import folder

SETTINGS = "WARPTUNE_PROGRAM"  # startup/sitecustomize.py reads it too
_HAS_REPORTER = "WARPTUNE_PROGRAM_REPORTED"


def become(command: Sequence[str], interpreted: bool, **settings: Any) -> NoReturn:
    """Replaces this process with the program, which so keeps its id, terminal, signals and exit status."""
    if not command[0]:
        raise OptionError("the command's name is empty. Give a command after --.")
    startup = Path(__file__).with_name("startup")
    path = [str(startup), *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {SETTINGS: json.dumps(settings | {"interpreted": interpreted, "pid": os.getpid()})}
    added |= {"PYTHONPATH": os.pathsep.join(path)} | ({"TRITON_INTERPRET": "1"} if interpreted else {})
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    environment = {name: value for name, value in os.environ.items() if name != _HAS_REPORTER} | added
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        example = f", such as `python {shlex.quote(command[0])}`" if command[0].endswith(".py") else ""
        raise OptionError(
            f"{command[0]} cannot be started: {error.strerror}. Give a command after --{example}."
        ) from None


def on_python_start() -> None:
    """Has the outermost Python process report on the recording when it ends."""
    settings = _settings()
    if not settings["interpreted"]:
        atexit.register(_suggest_interpreter)
    if settings["recording"] and os.environ.setdefault(_HAS_REPORTER, str(os.getpid())) == str(os.getpid()):
        place = Path(settings["recording"])
        before = None if settings["pid"] == os.getpid() and not settings["file"] else _totals(place)
        atexit.register(_report, place, before, os.getpid())


def on_triton_import() -> None:
    """Runs inside the program's `import triton`, where it would take an error for the lack of Triton."""
    settings = _settings()
    try:
        _intercept(settings)
    except Exception as error:
        reason = str(error) if isinstance(error, WarptuneError) else f"{describe_exception(error)}."
        if settings.get("strict"):
            raise SystemExit(f"warptune: {sys.executable} cannot be given tuned configs: {reason}") from None
        say(f"the kernels of {sys.executable} are left alone: {reason}")


def _intercept(settings: dict[str, Any]) -> None:
    from warptune.interception import recording, serving
    from warptune.storage.lookup.published import read_published
    from warptune.tasks.triton import compat

    place = settings["recording"] and Path(settings["recording"])
    if settings["interpreted"]:
        compat.mend_interpreter()
    if settings["file"]:
        recorder = recording.Recorder(place, say) if place else None
        serving.serve(read_published(settings["file"], lazy=True), settings["strict"], recorder, None, say, _say_miss)
    else:
        recording.record(place, settings["all"], say)


def say(text: str) -> None:
    """Writes past `warnings`, which the program may silence or turn into errors."""
    if sys.__stderr__ and not sys.__stderr__.closed:
        sys.__stderr__.write(f"warptune: {text}\n")


@cache  # so that it is said once for each kernel
def _say_miss(kernel: str) -> None:
    say(f"{kernel} has met a size that is not tuned, and borrows a config. --misses DIR records such launches.")


def _has_failed() -> bool:
    """Whether this process is ending with an exception."""
    return isinstance(getattr(sys, "last_value", None), Exception)


def _suggest_interpreter() -> None:
    if _has_failed() and "triton" in sys.modules and "TRITON_INTERPRET" not in os.environ:
        from warptune.tasks.core.platform import platforms

        if not any(
            one.discover(may_initialise=False) for one in platforms() if one.runs_triton and not one.is_emulated
        ):
            say("no GPU was found. With --device interpreter, Triton's kernels run on CPU tensors.")


@cache
def _settings() -> dict[str, Any]:
    """As they were at the start: the program may clear its environment before it imports Triton."""
    settings: dict[str, Any] = json.loads(os.environ[SETTINGS])
    return settings


def _totals(place: Path) -> tuple[int, int, int]:
    kernels = folder.kernels_in(place)
    calls = sum(sum(folder.calls_of(kernel).values()) for kernel in kernels)
    return len(kernels), sum(len(folder.launches_of(kernel)) for kernel in kernels), calls


def _report(place: Path, before: tuple[int, int, int] | None, pid: int) -> None:
    if os.getpid() != pid or (totals := _totals(place)) == before:
        return
    if not totals[0] and _has_failed():
        return say("nothing was recorded before the program failed.")
    if not totals[0]:
        return say("nothing was recorded: no autotuned kernel was launched. --all adds plain jit kernels.")
    nouns = ("kernel", "kernels"), ("geometry", "geometries"), ("launch", "launches")
    kernels, geometries, launches = (f"{n:,} {noun[n != 1]}" for n, noun in zip(totals, nouns, strict=True))
    size = f"{folder.size_of(place) / 1e3:,.0f} kB"
    say(f"{os.path.relpath(place)} holds {kernels}, {geometries} and {launches} ({size}).")
