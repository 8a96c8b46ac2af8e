"""Has the kernel kill processes when another one goes, whatever they are doing and however that one ends."""

import fcntl
import os
import select
import signal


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
