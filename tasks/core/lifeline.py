"""Has the kernel kill processes when another one goes, whatever they are doing and however that one ends."""

import ctypes
import fcntl
import os
import select
import signal

_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Kills this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_at_end_of(pipe: int, victim: int) -> None:
    """Kills a process, or with a negative id its group, once a pipe that is never written to has no writer.

    Some process must keep `pipe`, the reading end, open until then.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, victim)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    ended = select.poll()
    ended.register(pipe)
    if ended.poll(0):
        os.kill(victim, signal.SIGKILL)
