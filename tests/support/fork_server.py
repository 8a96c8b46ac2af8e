"""Runs the command line in a fork of a process that has imported it, since imports are most of a short command's time.

The fork is a whole process with its own folder, environment, pipes and exit status, and it ends as Python does.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "HOME", "TMPDIR", "MPL", "OMP_", "RAY_")
_FIRST_ENVIRONMENT = dict(os.environ)
_LIMIT_S = 240


def _start_up_settings(environment):
    names = environment.keys() - {"RAY_CLIENT_MODE"}  # which importing Ray sets, as collecting the tests does
    return {name: environment[name] for name in names if name.startswith(_READ_AT_START)}


def suits(environment):
    """Whether a fork would behave as a new process with this environment does."""
    return _start_up_settings(environment) == _start_up_settings(_FIRST_ENVIRONMENT)


def run(arguments, folder, environment, may_import_ray=True):
    """Runs `python -m warptune.cli ARGUMENTS`. Gives a CompletedProcess, with text."""
    server = _server(with_ray=may_import_ray and arguments[:1] in (["tune"], ["bench"]))
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    request = json.dumps([arguments, str(folder), environment, may_import_ray])
    socket.send_fds(server, [request.encode()], [out_end, err_end])
    os.close(out_end), os.close(err_end)
    pid = int(server.recv(32))
    with ThreadPoolExecutor() as readers:
        texts = readers.map(_read, (out, err))
        try:
            status = int(server.recv(32))
        except BaseException:
            os.kill(pid, 9)
            _server.cache_clear()
            raise
        return subprocess.CompletedProcess(arguments, status, *texts)


def _read(descriptor):
    with open(descriptor, encoding="utf-8") as pipe:
        return pipe.read()


@functools.cache
def _server(with_ray):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, *(["ray"] if with_ray else [])]
        process = subprocess.Popen(command, stdin=theirs, env=_FIRST_ENVIRONMENT | {"PYTHONIOENCODING": "utf-8"})
    atexit.register(lambda: (ours.close(), process.wait()))
    ours.settimeout(_LIMIT_S)
    return ours


def _import_all(with_ray):
    from warptune.cli import handlers

    for module in pkgutil.walk_packages(handlers.__path__, f"{handlers.__name__}."):
        importlib.import_module(module.name)
    for name in ("warptune.cli.main", "warptune.cli.commands", "warptune.orchestrator.run"):
        importlib.import_module(name)
    assert "ray" not in sys.modules
    if with_ray:
        from warptune.orchestrator.cluster.session import connect, fork_server

        settings = connect._ALWAYS | connect._EMBEDDED | fork_server.READ_ON_IMPORT
        with connect._environment(settings):  # as the product imports it
            importlib.import_module("warptune.orchestrator.cluster.session.embedded")
            importlib.import_module("warptune.orchestrator.cluster.driver")
            importlib.import_module("ray._private.workers.default_worker")
    gc.freeze()


def _next_request():
    """Returns only in a fork, with that fork's request."""
    with socket.socket(fileno=os.dup(0)) as client, contextlib.suppress(BrokenPipeError):
        while (received := socket.recv_fds(client, 1 << 20, 2))[0]:
            request, pipes = received[:2]
            if not (pid := os.fork()):
                for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *pipes]):
                    os.dup2(descriptor, number)
                    os.close(descriptor)
                return json.loads(request)
            for descriptor in pipes:
                os.close(descriptor)
            client.send(b"%d" % pid)
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def _stand_in_for_rays_server():
    """Forks the server of Ray's workers too, now, while this process has one thread and has run no spec."""
    import psutil
    import threadpoolctl

    from warptune.orchestrator.cluster.session import fork_server

    driver, (ours, theirs) = os.getpid(), socket.socketpair(type=socket.SOCK_SEQPACKET)
    if pid := os.fork():
        theirs.close()

        def spawn(listener):
            fork_server._spawn = usual
            with ours:
                socket.send_fds(ours, [json.dumps(dict(os.environ)).encode()], [listener.fileno()])
            return psutil.Process(pid)

        usual, fork_server._spawn = fork_server._spawn, spawn
        return
    try:
        ours.close()
        os.setsid()
        os.dup2(0, 1), os.dup2(0, 2)
        with theirs:
            environment, (listener,), *_ = socket.recv_fds(theirs, 1 << 20, 1)  # or the command needed no Ray
        os.dup2(listener, 0), os.close(listener)
        os.environ.update(json.loads(environment))
        del sys.path[0]
        threadpoolctl.threadpool_limits(1)
        fork_server.serve(driver)
    finally:
        os._exit(0)


def _serve():
    _import_all(with_ray := "ray" in sys.argv)
    sys.argv[1:], folder, environment, may_import_ray = _next_request()
    os.chdir(folder)
    sys.path.insert(0, folder)
    os.environ.clear()
    os.environ.update(environment)
    if with_ray:
        _stand_in_for_rays_server()
    if not may_import_ray:
        sys.modules["ray"] = None
    runpy.run_module("warptune.cli", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
