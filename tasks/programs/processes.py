"""Runs an outside command so that nothing which it starts outlives it, or the process that asked for it."""

import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_KEPT_BYTES = 64 << 10  # of each end of the output
_CLEAN_UP_S = 10.0
_POLL_S = 0.05
# Ray's token, and the place in a job that `srun` or `mpiexec` gave to Ray itself, which ranks would take for theirs.
_NOT_INHERITED = re.compile(
    r"RAY_AUTH_TOKEN|SLURM_PROCID|OMPI_COMM_WORLD_\w+"
    r"|PMI_(RANK|SIZE|FD|PORT|ID|JOBID)|PMIX_(RANK|NAMESPACE|SERVER_URI\w*)"
)


class ProcessEnd(NamedTuple):
    """A process's exit status, and how long it ran."""

    code: int  # negative for a signal
    seconds: float

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with status {self.code}"
        return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"


class Finished(NamedTuple):
    """How a supervised command ended, and what it printed."""

    exit: ProcessEnd | None  # None if it was stopped
    timed_out: bool
    output: str  # stdout and stderr


def search_path() -> str:
    """A program's PATH. The interpreter's folder comes first, since MPI's wheels install there."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def supervisor_command(role: str, control: Path) -> list[str]:
    """The command of a supervisor, whose script is copied to `control`, where every node can read it."""
    script = control / "supervisor.py"
    shutil.copyfile(Path(__file__).with_name(script.name), script)
    return [sys.executable, "-I", "-S", str(script), role, str(control)]


def run_tree(
    words: Sequence[str],
    folder: Path,
    control: Path,
    environment: Mapping[str, str],
    limit_s: float | None,
    is_done: Callable[[], bool] = lambda: False,
) -> Finished:
    """Runs a command under a supervisor, whose files go in `control`. `is_done` can end it early."""
    inherited = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    deadline = None if limit_s is None else time.monotonic() + limit_s
    output = bytearray()
    with subprocess.Popen(
        [*supervisor_command("tree", control), *words],
        cwd=folder,
        env={**inherited, **environment, "PATH": search_path(), "PWD": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as supervisor:
        assert supervisor.stdin is not None and supervisor.stdout is not None
        in_time = _drain(supervisor.stdout.fileno(), output, deadline, is_done)
        supervisor.stdin.close()
        if not _drain(supervisor.stdout.fileno(), output, time.monotonic() + _CLEAN_UP_S, lambda: False):
            supervisor.kill()
    return Finished(read_exit(control, "tree"), not in_time, output.decode(errors="replace").strip())


def read_exit(control: Path, who: int | str) -> ProcessEnd | None:
    try:
        code, seconds = (control / f"{who}.exit").read_text().split()
    except FileNotFoundError:
        return None
    return ProcessEnd(int(code), float(seconds))


def start_error(control: Path) -> str:
    """Why a command or one of its ranks did not start; empty if all did."""
    return next((path.read_text(errors="replace") for path in sorted(control.glob("*.error"))), "")


def _drain(pipe: int, output: bytearray, deadline: float | None, is_done: Callable[[], bool]) -> bool:
    """Reads a pipe into `output`. Returns whether it closed, or the work was done, in time."""
    while deadline is None or time.monotonic() < deadline:
        if select.select([pipe], [], [], _POLL_S)[0]:
            if not (chunk := os.read(pipe, _KEPT_BYTES)):
                return True
            output += chunk
            del output[_KEPT_BYTES:-_KEPT_BYTES]
        elif is_done():
            return True
    return False
