"""Runs `tune` and reports on it. With `--detach`, the run goes on in a session of its own, and writes to a log."""

import atexit
import gc
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from warptune.cli.terminal.output import Exit, Output, PipeClosed, warn
from warptune.cli.terminal.text import as_argument, command
from warptune.cli.views import rates, summary
from warptune.cli.views.dashboard import PlainLines
from warptune.orchestrator.model.options import TuneKeywords
from warptune.orchestrator.model.results import TuneResult, Unsolved
from warptune.orchestrator.monitoring.progress import Observer, Progress
from warptune.storage.fileio import reason
from warptune.tasks.core.errors import ClusterError, OptionError, SetupError, StorageError
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import RunState
from warptune.tasks.core.text import is_address


class TuneRequest(NamedTuple):
    """The arguments of `wt.tune`, as the command line gave them."""

    spec: str
    shapes: list[Path | str]
    operation: str | None
    keywords: TuneKeywords
    column: Sequence[str] = ()
    set: Sequence[str] = ()

    def tune(self, observer: Observer | None = None) -> TuneResult:
        """Shows the dashboard, unless an observer takes its place."""
        from warptune.tuning import tune

        return tune(
            self.spec,
            shapes=self.shapes,
            column=self.column,
            set=self.set,
            operation=self.operation,
            progress=observer is None,
            observer=observer,
            raise_on_interrupt=False,
            **self.keywords,
        )


def _skip_freeing() -> None:
    """Saves the seconds in which Python would free a large run's problems. Triton would report pages of leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def run(request: TuneRequest, *, as_json: bool, profile: bool) -> Exit:
    output = Output()
    atexit.register(_skip_freeing)
    with reporting_cluster_errors(output, as_json):
        result = request.tune()
    return report(result, output, as_json=as_json, profile=profile, dry_run=request.keywords["dry_run"])


@contextmanager
def reporting_cluster_errors(output: Output, as_json: bool) -> Iterator[None]:
    """For a run that the machines fail: gives --json its document, and adds to the error how to resume."""
    try:
        yield
    except ClusterError as error:
        result = replace(error.result or TuneResult(), state=RunState.FAILED)
        if as_json:
            with suppress(PipeClosed):
                output.document(_document(replace(result, error=str(error), retryable=error.retryable)))
        if result.measured or (result.ranks and error.retryable):
            raise ClusterError(f"{error}\n{_how_to_resume(result)}", error.retryable) from None
        raise


def _document(result: TuneResult) -> dict[str, Any]:
    return result.to_json() | rates.to_json(rates.of_winners(result.winners), with_old=False)


def report(result: TuneResult, output: Output, *, as_json: bool, profile: bool, dry_run: bool) -> Exit:
    with suppress(PipeClosed):  # the status must still tell how the run went
        if as_json:
            output.document(_document(result))
        elif dry_run:
            output.lines(summary.plan(result, output.width))
        else:
            output.lines(summary.summary(result, output.width, profile=profile, whole=not output.is_terminal))
            output.lines(_next_steps(result))
    if faults := [geometry.reason for geometry in result.unsolved if geometry.bad_spec]:
        warn(f"error: {faults[0]}")
    if result.state in (RunState.INTERRUPTED, RunState.PARTIAL):
        warn(_how_to_resume(result))
    elif result.unsolved:
        warn(f"failed: {_what_failed(result.unsolved)}.")
    return exit_status(result)


def exit_status(result: TuneResult) -> Exit:
    if result.state == RunState.INTERRUPTED:
        return Exit.INTERRUPTED
    if any(geometry.bad_spec for geometry in result.unsolved):
        return Exit.BAD_INPUT
    return Exit.FAILED if result.unsolved else Exit.DONE


def _what_failed(unsolved: Sequence[Unsolved]) -> str:
    causes = Counter(f"solver {one.solver} has no usable" if one.solver else "no working" for one in unsolved)
    return "; ".join(f"{cause} config for {count(n, 'geometry')}" for cause, n in causes.items())


def _next_steps(result: TuneResult) -> Iterator[str]:
    if not result.db:  # --compile-only
        return
    db = as_argument(result.db)
    if result.snapshot:
        yield f"Snapshot: {result.db}@{result.snapshot}"
    if result.unsolved or (result.failures and result.snapshot):
        yield f"Details:  {command('show', db, '--trials')}"
    if len(result.winners) > summary.MOST_WINNERS:
        yield f"All:      {command('show', db)}"
    if result.winners and result.state != RunState.INTERRUPTED:
        yield f"Next:     {command('publish', db, '-o', 'tuned.json')}"


def _how_to_resume(result: TuneResult) -> str:
    # An interrupted --retune goes on where it stopped. After one that --time ended, it would start afresh.
    words = [word for word in sys.argv[1:] if word != "--retune" or result.state != RunState.PARTIAL]
    saved = [f"{count(result.measured, 'new trial')} in {result.db}"] if result.db else []
    if result.compiled or not saved:
        saved.append(f"{count(result.compiled, 'binary')} in the cache")
    return f"Saved {' and '.join(saved)}. To resume, run:\n  {command(*words)}"


def run_detached(request: TuneRequest, *, as_json: bool, profile: bool) -> int:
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
    with reporting_cluster_errors(Output(), as_json=False):
        result = request.tune(
            _Handover(Path(_log_folder(db)), early, tell, may_queue=request.keywords.get("wait") is not None)
        )
    return report(result, Output(), as_json=False, profile=profile, dry_run=False)


def _log_folder(db: str) -> str:
    """Where a detached run's log goes. An object cannot be appended to."""
    return "warptune-logs" if is_address(db) else os.path.join(db, "logs")


class _Handover(PlainLines):
    """An observer that moves output to the log once a rank is up or --wait begins, and tells the foreground where."""

    def __init__(self, logs: Path, early: BinaryIO, tell: int, may_queue: bool) -> None:
        super().__init__()
        self._log = logs.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        self._early, self._may_queue = early, may_queue
        self._tell: int | None = tell

    def progress(self, progress: Progress) -> None:
        if self._tell is not None and (progress.phase == "tuning" or (self._may_queue and progress.waiting_for)):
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
    output = Output(as_json)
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
        log = os.path.join(_log_folder(db), name) if name else None
        document = {"running": bool(name), "pid": pid, "db": db, "log": log, **commands}
        output.result(document, _announcement(pid, log, commands))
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
