"""Runs `tune --detach`: the run goes on in a session of its own, and writes to a log."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from warptune.cli.handlers.measuring.tune import TuneRequest, report
from warptune.cli.terminal.output import Exit, Output, warn
from warptune.cli.terminal.text import as_argument, command
from warptune.cli.views.observers import PlainLines
from warptune.orchestrator.monitoring.progress import Progress
from warptune.storage.fileio import reason
from warptune.tasks.core.errors import OptionError, SetupError, StorageError

FOLDER = "logs"


def run(request: TuneRequest, *, as_json: bool, profile: bool) -> int:
    """Forks a run. Returns twice: in the foreground once it is under way, and in the background when it ends."""
    db = os.fspath(request.keywords["db"])
    if request.keywords["dry_run"] or request.keywords["compile_only"]:
        raise OptionError("--detach is for a run that measures. Leave it out with --dry-run and --compile-only.")
    try:
        early = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # the log, until there is a perf-db to hold it
        hear, tell = os.pipe()
        pid = os.fork()  # no thread has started yet; and unlike a new process, this keeps `--shapes <(...)` working
    except OSError as error:
        raise SetupError(
            f"cannot start a detached run: {reason(error)}. Check TMPDIR, or leave out --detach."
        ) from None
    if pid:
        os.close(tell)
        return _foreground(pid, hear, early, db, as_json)
    os.close(hear)
    os.setsid()
    _print_to(early.fileno())
    sys.stdout = sys.stderr
    result = request.tune(_Handover(Path(db), early, tell))
    return report(result, Output(), as_json=False, profile=profile, dry_run=False)


class _Handover(PlainLines):
    """An observer that moves output to the log once a rank is up, and tells the foreground the log's path."""

    def __init__(self, db: Path, early: BinaryIO, tell: int) -> None:
        super().__init__()
        self._log = db.absolute() / FOLDER / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        self._early = early
        self._tell: int | None = tell

    def progress(self, progress: Progress) -> None:
        if self._tell is not None and progress.phase == "tuning":
            self._move_to_log()
            with suppress(BrokenPipeError):  # the terminal has closed already
                os.write(self._tell, os.fsencode(self._log.name))
            os.close(self._tell)
            self._tell = None
        super().progress(progress)

    def _move_to_log(self) -> None:
        try:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("ab", buffering=0) as log, open(os.devnull, "rb") as nothing:
                log.write(_contents(self._early))
                _print_to(log.fileno())
                os.dup2(nothing.fileno(), 0)
        except OSError as error:
            raise StorageError(
                f"cannot write the log {self._log}: {reason(error)}. Free some space or fix the folder's permissions."
            ) from None


def _foreground(pid: int, hear: int, early: BinaryIO, db: str, as_json: bool) -> int:
    output = Output()
    signal.signal(signal.SIGINT, lambda *_: os.kill(pid, signal.SIGINT))  # it is out of the terminal's reach
    with open(hear, "rb") as pipe:
        name = os.fsdecode(pipe.read())
    status = Exit.DONE if name else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if printed := _contents(early).decode(errors="replace").rstrip():
        warn(printed)
    if status < 0:
        raise SetupError(f"the run was killed as it started ({signal.strsignal(-status)}). Try it without --detach.")
    if status in (Exit.DONE, Exit.FAILED):
        commands = {verb: command(verb, as_argument(db)) for verb in ("watch", "stop")}
        log = os.path.join(db, FOLDER, name) if name else None
        if as_json:
            output.document({"running": bool(name), "pid": pid, "db": db, "log": log, **commands})
        else:
            output.lines(_announcement(pid, log, commands))
    return status


def _announcement(pid: int, log: str | None, commands: dict[str, str]) -> Iterator[str]:
    if log is None:
        yield "The run has ended already, so nothing is left in the background."
        return
    yield f"Running in the background, as process {pid}."
    yield f"Log:    {log}"
    yield f"Watch:  {commands['watch']}"
    yield f"Stop:   {commands['stop']}"


def _print_to(descriptor: int) -> None:
    for stream in (1, 2):
        os.dup2(descriptor, stream)


def _contents(file: BinaryIO) -> bytes:
    """Reads a whole file, and leaves its position alone, which both processes share."""
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
