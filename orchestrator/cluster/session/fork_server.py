"""Forks an embedded Ray's workers from one process that has done their imports, which are most of a worker's start.

The server only imports: it never connects to Ray, opens a GPU or runs a spec. For each worker the raylet starts
`fork_client.py`, which hands over its command, environment and streams, and lives exactly as long as the fork.
"""

import contextlib
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from warptune.tasks.core.lifeline import end_with_parent, kill_at_end_of

# Nothing here may initialise a GPU's driver or gRPC, neither of which survives a fork.
_PRELOADED = (
    "ray._private.workers.default_worker",
    "ray._common.usage.usage_lib",
    "numpy.random",
    "warptune.orchestrator.cluster.actors",
)
# Ray reads these when it is imported. The job is none yet, as for a worker that Ray starts ahead of need. A worker
# ends with the process that it takes for its raylet, which is this one; its client follows the real one.
READ_ON_IMPORT = {"RAY_JOB_ID": "ffffffff", "RAY_RAYLET_PID": str(os.getpid())}
_BACKLOG = 1024


class ForkServer(NamedTuple):
    """A running server."""

    pid: int
    client: list[str]  # goes before a worker's command


@contextlib.contextmanager
def started(folder: Path) -> Iterator[ForkServer]:
    """Starts a server, which ends with this thread at the latest. Only the user may enter `folder`."""
    address = str(folder / "fork-server")
    with socket.socket(socket.AF_UNIX) as listener:  # bound here, so that clients can queue during the imports
        listener.bind(address)
        listener.listen(_BACKLOG)
        process = _spawn(listener)
    try:
        yield ForkServer(process.pid, [sys.executable, "-IS", str(Path(__file__).with_name("fork_client.py")), address])
    finally:
        process.kill()
        process.wait()


def _spawn(listener: socket.socket) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-sP" if sys.flags.no_user_site else "-P", __file__, str(os.getpid())]
    quiet = subprocess.DEVNULL  # if it fails, clients start their workers themselves, and Ray reports the cause
    return subprocess.Popen(command, stdin=listener.fileno(), stdout=quiet, stderr=quiet, start_new_session=True)


def serve(driver: int) -> None:
    """Serves the listening socket that is stdin. Returns only in a fork, when its worker has ended."""
    end_with_parent()
    if os.getppid() != driver:
        sys.exit()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as Ray sets it for an actor. A rank raises its own limit
    os.environ.update(READ_ON_IMPORT)
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    # Before its first result, each would import pydantic and Arrow to register picklers that no actor needs.
    vars(sys.modules["ray.util.serialization_addons"])["apply"] = lambda context: None
    gc.freeze()  # or each fork's collector would copy every page
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no fork stays a zombie, which Ray would take for alive
    with socket.socket(fileno=os.dup(0)) as listener:
        while True:
            with listener.accept()[0] as connection:
                if not os.fork():
                    client = connection.detach()
                    break
    sys.argv = _take_place_of(socket.socket(fileno=client))
    runpy.run_path(sys.argv[0], run_name="__main__")


def _take_place_of(client: socket.socket) -> list[str]:
    """Makes this fork what the raylet meant to start. Gives the worker's script and its arguments."""
    _, (*streams, lifeline), _, _ = socket.recv_fds(client, 1, 4)
    with client.makefile("rb") as request:
        command, environment, cpus = marshal.load(request)
    os.set_inheritable(client.detach(), False)  # it stays open, so that the client sees this process end
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.set_inheritable(lifeline, False)
    kill_at_end_of(lifeline, os.getpid())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray may end a worker's whole group
    os.sched_setaffinity(0, cpus)
    with contextlib.suppress(OSError):  # as the raylet does, so that a lack of memory spares the driver
        Path("/proc/self/oom_score_adj").write_text("1000")
    for name in os.environ.keys() - environment.keys():  # Ray finds the process's title through those that stay
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
    sys.modules["numpy.random"].seed()
    return list(command)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
