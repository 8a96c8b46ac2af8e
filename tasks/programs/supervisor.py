"""A script, with no imports of ours, that stands between warptune and an outside program.

supervisor.py tree CONTROL WORD...   runs a command, and kills all that it started once it ends or stdin closes
supervisor.py rank CONTROL WORD...   runs one rank of a program on its own device, and records how it ended
"""

import ctypes
import os
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
_POLL_S = 0.02
_PIPE_BYTES, _LOGGED_BYTES = 64 << 10, 2000


def supervise_tree(control: str, words: list[str]) -> None:
    """Runs a command and kills all its descendants: MPI's ranks have their own sessions, so a group will not do."""
    if os.fork():  # Ray kills a dying worker's own children, and the one that cleans up must outlive that
        os.wait()
        return
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become ours
    child = _start(words, f"{control}/tree.error", {0: os.open(os.devnull, os.O_RDONLY)})
    try:
        while not select.select([0], [], [], _POLL_S)[0]:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == child:
                return _write(f"{control}/tree.exit", f"{os.waitstatus_to_exitcode(status)} 0")
    finally:
        _kill_descendants()


def supervise_rank(control: str, words: list[str]) -> None:
    with open(f"{control}/placements") as file:
        placements = file.read().splitlines()
    given = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "")
    rank = int(given) if given.isdigit() else len(placements)
    if len(placements) == 1:
        rank = 0
    elif rank >= len(placements):
        fault = f"the launcher gave no rank below {len(placements)} in {_RANK_VARIABLES}"
        return _write(f"{control}/tree.error", fault)
    variables, _, cpus = placements[rank].partition("|")
    os.environ.update(WARPTUNE_RANK=str(rank), WARPTUNE_RANKS=str(len(placements)))
    os.environ["WARPTUNE_SECTIONS"] = f"{control}/{rank}.jsonl"
    os.environ.update(one.partition("=")[::2] for one in variables.split())
    if cpus:
        os.sched_setaffinity(0, map(int, cpus.split()))
        os.environ["OMP_NUM_THREADS"] = str(len(cpus.split()))
    started = time.perf_counter()
    output, its_end = os.pipe()
    child = _start(words, f"{control}/{rank}.error", {1: its_end, 2: its_end})
    os.close(its_end)
    code = os.waitstatus_to_exitcode(_log_until_it_ends(child, output, f"{control}/{rank}.log"))
    _write(f"{control}/{rank}.exit", f"{code} {time.perf_counter() - started}")
    if code:
        os.kill(os.getpid(), signal.SIGKILL)  # some launchers end the other ranks only for a signal


def _log_until_it_ends(child: int, output: int, path: str) -> int:
    """Logs the end of a rank's output, bypassing the launcher: MPICH's forker breaks the pipe at non-ASCII text."""
    log, tail = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), b""
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if select.select([output], [], [], 0 if ended else _POLL_S)[0]:
            chunk = os.read(output, _PIPE_BYTES)
            tail = (tail + chunk)[-_LOGGED_BYTES:]
            os.pwrite(log, tail, 0)
            if not chunk and not ended:
                return os.waitpid(child, 0)[1]
        if ended:
            return status


def _start(words: list[str], error_file: str, streams: dict[int, int]) -> int:
    if child := os.fork():
        return child
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        for number, file in streams.items():
            os.dup2(file, number)
        os.execvp(words[0], words)
    except OSError as error:
        _write(error_file, f"cannot start {words[0]}: {error.strerror}")
    finally:
        os._exit(127)


def _kill_descendants() -> None:
    while True:
        for child in _children():
            os.kill(child, signal.SIGKILL)  # until it is waited for, its number cannot be another process's
        try:
            os.wait()
        except ChildProcessError:
            return


def _children() -> list[int]:
    found = []
    for process in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{process}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(process))
        except (OSError, IndexError):
            continue  # it has ended
    return found


def _write(path: str, text: str) -> None:
    with open(f"{path}.part", "w", errors="replace") as file:
        file.write(text)
    os.replace(f"{path}.part", path)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block SIGINT, with which launchers end ranks
    (supervise_tree if sys.argv[1] == "tree" else supervise_rank)(sys.argv[2], sys.argv[3:])
