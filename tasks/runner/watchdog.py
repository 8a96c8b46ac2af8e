"""A rank's deadline and its record of what it is doing. Both work when the interpreter no longer does."""

import ctypes
import faulthandler
import fcntl
import mmap
import os
import signal
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from warptune.tasks.core.host import is_runnable, try_lock
from warptune.tasks.core.records import Status
from warptune.tasks.runner.messages import PostMortem

_STATE = struct.Struct("qqqdd?")  # problem, job, jobs started, limit, deadline, limit is the timeout
_NONE = -1
_FATAL = "Fatal Python error: "
_CORRUPTED = "Corrupted: "
_LATE_ALARM_S = 1.0
_LONGEST_DYING_S = 20.0
_PAUSE_S, _MOST_PAUSES = 0.001, 250


class Watchdog:
    """Ends its process at a deadline. Its files outlive a crash, for `read_post_mortem`."""

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        path.write_bytes(bytes(_STATE.size))
        with path.open("r+b") as file:
            try_lock(file, fcntl.LOCK_EX)  # the mapping holds it until the process has gone
            self._state = mmap.mmap(file.fileno(), _STATE.size)
        self._crash_log = _crash_log_of(path).open("w")
        self._problem, self._job, self._started = _NONE, _NONE, 0
        self._own_threads = _threads()
        self._write()

    def take_over_signals(self) -> None:
        """From here on, a passed deadline ends the process: nothing else stops C code or a GPU kernel."""
        faulthandler.enable(self._crash_log)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, self._crash_log, chain=True)
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.on_exit(libc._exit, None)  # a kernel's exit() must not hang in other libraries' destructors

    def working_on(self, problem: int | None) -> None:
        self._problem, self._job = _NONE if problem is None else problem, _NONE
        self._write()

    def start(self, job: int) -> None:
        self._started += job != self._job
        self._job = job
        self._write()

    @contextmanager
    def outside_job(self) -> Iterator[None]:
        """Keeps a death in the spec's own code from being blamed on the current job."""
        job, self._job = self._job, _NONE
        self._write()
        try:
            yield
        finally:
            self._job = job
            self._write()

    @contextmanager
    def deadline(self, limit_s: float, is_timeout: bool = True, allowance_s: float = 0.0) -> Iterator[None]:
        self.arm(limit_s, is_timeout, allowance_s)
        try:
            yield
        finally:
            self.disarm()

    def arm(self, limit_s: float, is_timeout: bool, allowance_s: float = 0.0) -> None:
        self._write(limit_s, time.time() + limit_s + allowance_s, is_timeout)
        signal.setitimer(signal.ITIMER_REAL, limit_s + allowance_s)

    def disarm(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._write()

    def let_threads_run(self) -> bool:
        """Pauses until the kernels' threads have had a core, if they want one. Says whether they worked meanwhile."""
        for _ in range(_MOST_PAUSES):
            before_s = time.process_time()
            time.sleep(_PAUSE_S)
            if time.process_time() - before_s > _PAUSE_S / 4:
                return True
            if not any(map(is_runnable, _threads() - self._own_threads)):
                break
        return False

    def let_threads_end(self) -> None:
        """Waits for work that a kernel left running, or it would write into the next config's results."""
        for _ in range(_MOST_PAUSES):
            if not self.let_threads_run():
                return

    def abandon(self, reason: str) -> NoReturn:
        self._crash_log.write(f"{_CORRUPTED}{reason}\n")
        self._crash_log.flush()
        os._exit(1)

    def _write(self, limit_s: float = 0.0, deadline: float = 0.0, is_timeout: bool = False) -> None:
        _STATE.pack_into(self._state, 0, self._problem, self._job, self._started, limit_s, deadline, is_timeout)


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def wait_for_end(path: Path) -> None:
    """Waits until the process that kept this state file has gone, and with it its hold on the device's memory."""
    deadline = time.monotonic() + _LONGEST_DYING_S
    while time.monotonic() < deadline:
        try:
            with path.open("rb") as file:
                return fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
        except OSError:
            return


def read_post_mortem(path: Path, killed: bool) -> PostMortem:
    """Reads and removes a dead rank's files. `killed`: the driver ended it, because it had gone silent."""
    try:
        problem, job, started, limit_s, deadline, is_timeout = _STATE.unpack(path.read_bytes())
        log = _crash_log_of(path).read_text(errors="replace")
        died_at = _crash_log_of(path).stat().st_mtime
    except (OSError, struct.error):
        return PostMortem()
    path.unlink()
    _crash_log_of(path).unlink()

    status, doubtful = Status.CRASHED, False
    if log.startswith(_CORRUPTED):
        detail = log.removeprefix(_CORRUPTED).strip()
    elif log.startswith(_FATAL):
        detail = log.splitlines()[0].removeprefix(_FATAL)
    elif limit_s and (log or killed):
        status = Status.TIMEOUT if is_timeout else Status.TOO_SLOW
        reason = "the --timeout" if is_timeout else "far slower than the leader"
        detail = f"stopped after {limit_s:.3g} s: {reason}"
        doubtful = killed or died_at > deadline + _LATE_ALARM_S
    elif killed:
        detail, doubtful = "the process stopped answering", True
    else:
        doubtful = True
        detail = "the process ended without a signal: it called exit(), or was killed, as for lack of memory"
    return PostMortem(
        job=None if job == _NONE else job,
        problem=None if problem == _NONE else problem,
        first=started <= 1,
        status=status,
        detail=detail,
        doubtful=doubtful,
    )


def _crash_log_of(path: Path) -> Path:
    return path.with_suffix(".crash")
