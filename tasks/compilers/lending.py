"""Lends idle CPU ranks' cores to a node's compilers, and takes them back before a rank measures.

A folder on the node is the state: `lent-N` for each lent CPU, `group-N` for each running compiler's process group, and
`thread-N` for each thread that is in a compiler that is a library.
A compiler is moved, and never parked, so it goes on on the compilers' own cores while the rank works.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from warptune.tasks.core.host import is_runnable
from warptune.tasks.core.lifeline import kill_at_end_of

_STOP_POLL_S, _STOP_LIMIT_S = 1e-4, 1.0
_RESUME_EVERY_S = 0.5


class IdleCores:
    """One process's view of the cores that are lent on its node."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.folder = folder

    def lend(self, cpus: Sequence[int]) -> None:
        with self._locked():
            for cpu in cpus:
                (self.folder / f"lent-{cpu}").touch()
            _change_cpus([*self._compilers(), *self._borrowers()], lambda allowed: allowed | set(cpus))

    def reclaim(self, cpus: Sequence[int]) -> None:
        """Returns when no compiler, and no process that one starts later, can run on these CPUs."""
        with self._locked():
            for cpu in cpus:
                (self.folder / f"lent-{cpu}").unlink(missing_ok=True)
            # They are stopped for the move, since a child that is just being forked would keep the old CPUs.
            self._signal(signal.SIGSTOP)
            try:
                deadline = time.monotonic() + _STOP_LIMIT_S
                while any(map(is_runnable, self._compilers())) and time.monotonic() < deadline:
                    time.sleep(_STOP_POLL_S)
                _change_cpus([*self._compilers(), *self._borrowers()], lambda allowed: allowed - set(cpus))
            finally:
                self._signal(signal.SIGCONT)

    def run(self, command: Sequence[str], input: str, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs a compiler on this thread's CPUs and on whichever are lent. All of it ends with this process."""
        streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        lifeline, held = os.pipe()
        with open(lifeline, "rb") as reader, open(held, "wb"):
            with self._locked():
                own = os.sched_getaffinity(0)
                os.sched_setaffinity(0, own | self._numbers("lent"))
                try:
                    process = subprocess.Popen(command, process_group=0, pass_fds=[lifeline], **streams, **options)
                finally:
                    os.sched_setaffinity(0, own)
                kill_at_end_of(reader.fileno(), -process.pid)
                (entry := self.folder / f"group-{process.pid}").touch()
            try:
                output = self._wait(process, input)
            finally:
                entry.unlink(missing_ok=True)
        return subprocess.CompletedProcess(command, process.returncode, *output)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Lets this thread run on whichever CPUs are lent, too."""
        own, entry = os.sched_getaffinity(0), self.folder / f"thread-{threading.get_native_id()}"
        with self._locked():
            os.sched_setaffinity(0, own | self._numbers("lent"))
            entry.touch()
        try:
            yield
        finally:
            with self._locked():
                entry.unlink(missing_ok=True)
                os.sched_setaffinity(0, own)

    def _borrowers(self) -> Iterator[int]:
        """The threads that are inside `borrowed`."""
        for thread in self._numbers("thread"):
            if os.path.exists(f"/proc/{thread}"):
                yield thread
            else:  # its compile actor was killed, and another program may get its number
                (self.folder / f"thread-{thread}").unlink(missing_ok=True)

    def _wait(self, process: subprocess.Popen[str], input: str | None) -> tuple[str, str]:
        while True:
            try:
                return process.communicate(input, _RESUME_EVERY_S)
            except subprocess.TimeoutExpired:
                input = None
                with self._locked(), contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGCONT)  # in case a rank died in the middle of `reclaim`

    def _compilers(self) -> list[int]:
        """The threads of all compilers' processes."""
        groups, threads = self._numbers("group"), list[int]()
        for pid in filter(str.isdigit, os.listdir("/proc") if groups else ()):
            try:
                if os.getpgid(int(pid)) in groups:
                    threads += map(int, os.listdir(f"/proc/{pid}/task"))
            except OSError:
                continue  # it has ended
        return threads

    def _signal(self, number: int) -> None:
        for group in self._numbers("group"):
            try:
                os.killpg(group, number)
            except (ProcessLookupError, PermissionError):  # it has ended, perhaps with its compile actor
                (self.folder / f"group-{group}").unlink(missing_ok=True)

    def _numbers(self, kind: str) -> set[int]:
        return {int(name.removeprefix(f"{kind}-")) for name in os.listdir(self.folder) if name.startswith(kind)}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


_borrowed: IdleCores | None = None


def borrow_from(cores: IdleCores) -> None:
    """Has `run_compiler` and `on_lent_cores` use these cores, in this process."""
    global _borrowed
    _borrowed = cores


def node_folder() -> Path | None:
    """In a compile actor, a folder that all of the node's share until the run ends."""
    return _borrowed.folder if _borrowed else None


def run_compiler(command: Sequence[str], input: str, **options: Any) -> subprocess.CompletedProcess[str]:
    """`subprocess.run` with captured text, for which `options` name the encoding."""
    if _borrowed:
        return _borrowed.run(command, input, **options)
    return subprocess.run(command, input=input, capture_output=True, **options)


def on_lent_cores() -> contextlib.AbstractContextManager[None]:
    """For a compiler that runs in this thread."""
    return _borrowed.borrowed() if _borrowed else contextlib.nullcontext()


def _change_cpus(threads: Iterable[int], change: Callable[[set[int]], set[int]]) -> None:
    for thread in threads:
        with contextlib.suppress(OSError):  # it has ended
            os.sched_setaffinity(thread, change(os.sched_getaffinity(thread)))
