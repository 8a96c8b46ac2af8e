"""What the raylet starts in place of a worker: `fork_client.py ADDRESS PYTHON [FLAGS AND WRAPPERS] SCRIPT --OPTIONS`.

It asks `fork_server.py` for the worker. It runs without site-packages, and imports little, to start quickly.
"""

import ctypes
import marshal
import os
import socket
import sys

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9


def main(address: str, python: str, *arguments: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    # Ray's wrapper only applies a runtime environment, and an embedded Ray has none.
    script = next(place for place, part in enumerate(arguments) if part.startswith("--")) - 1
    command = [part for part in arguments[script:] if not part.startswith("--language=")]
    lifeline, _ = os.pipe()
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(address)
            socket.send_fds(server, [b"."], [0, 1, 2, lifeline])
            server.sendall(marshal.dumps((command, dict(os.environ), os.sched_getaffinity(0))))
            server.recv(1)  # until the worker ends
    except OSError:  # the server has gone, and has not read the request
        os.execv(python, [python, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
