"""Starts a Ray of its own: on loopback, with a token, and asking nothing of the network.

That takes Ray's private parts, which any version may change. So each process is checked before it starts.
"""

import contextlib
import ipaddress
import os
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, services, worker
from ray._private.accelerators.tpu import TPUAcceleratorManager
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray._private.node import Node
from ray.util import serialization_addons

from warptune.orchestrator.cluster.session import joining
from warptune.orchestrator.cluster.session.fork_server import ForkServer
from warptune.tasks.core.errors import IsolationError
from warptune.tasks.core.host import usable_memory_bytes

SYSTEM_CONFIG = {
    "worker_niceness": 0,  # by default 15, at which any other program disturbs timings
    "enable_metrics_collection": False,  # and with it, no dashboard agent
    "object_spilling_threshold": 1.0,  # by default it writes datasets to disk while a fifth of the store is free
    "enable_pipe_based_agent_to_parent_health_check": True,
    "raylet_client_connect_timeout_milliseconds": 20,
    "raylet_client_num_connect_attempts": 500,
}
_AGENT_PORTS = (
    "--metrics-agent-port",
    "--metrics_export_port",
    "--runtime_env_agent_port",
    "--dashboard_agent_listen_port",
)
_AGENT_COMMANDS = ("--runtime_env_agent_command", "--dashboard_agent_command")
_WORKER_COMMANDS = ("--python_worker_command", "--java_worker_command", "--cpp_worker_command")
_IDLE_AGENT = "sh -c cat"  # the raylet insists on a live agent, and this is one until the raylet's end closes its pipe
_START_LIMIT_S = 60
_END_LIMIT_S = 5
_QUOTED_CHARACTERS = 400
_ASK_FOR_NODES = "import sys, ray._raylet as r; r.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=30)"


def object_store_bytes() -> int:
    return usable_memory_bytes() * 3 // 10


@contextlib.contextmanager
def started(folder: Path, processes: int, server: ForkServer) -> Iterator[None]:
    """A Ray of two processes and its workers. Raises IsolationError, or AttributeError if a private part is gone."""
    family = [psutil.Process(server.pid)]
    with contextlib.ExitStack() as stack:
        # Also for a host program that imported Ray before the environment was set.
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        stack.enter_context(mock.patch.object(serialization_addons, "apply", _nothing))  # it imports pydantic
        _require_token()
        unused_port = stack.enter_context(socket.socket())
        unused_port.bind(("127.0.0.1", 0))
        host_programs_own = _listening([psutil.Process()])
        stack.callback(_shut_down, family)
        with (
            trimmed(unused_port.getsockname()[1], family, server.client),
            _without_connections(),
            mock.patch.object(worker, "listen_error_messages", _nothing),  # it prints each worker's death on stdout
            mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        ):
            joining.connect(
                address="local",
                include_dashboard=False,
                num_cpus=processes,
                num_gpus=0,  # ranks are told their GPU
                object_store_memory=object_store_bytes(),
                _memory=usable_memory_bytes(),  # nothing asks for any, and Ray's own guess fails on a busy machine
                _temp_dir=str(folder),
                _system_config=dict(SYSTEM_CONFIG),
            )
        _require_loopback(_listening([psutil.Process(), *family]) - host_programs_own)
        yield


def self_test() -> None:
    """Raises unless the running Ray's workers keep to loopback too, and it serves only a client with its token."""
    worker_id = ray.get(ray.remote(lambda: os.getpid()).options(num_cpus=0).remote(), timeout=_START_LIMIT_S)
    _require_loopback(_listening([psutil.Process(worker_id)]))
    command = [sys.executable, "-P", "-c", _ASK_FOR_NODES, ray.get_runtime_context().gcs_address]
    for mode, should_serve in [("token", True), ("disabled", False)]:
        environment = os.environ | {"RAY_AUTH_MODE": mode} | ({} if should_serve else {"RAY_AUTH_TOKEN": "wrong"})
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_START_LIMIT_S)
        if (done.returncode == 0) != should_serve:
            raise IsolationError("its token cannot be checked" if should_serve else "it serves a client with no token")


def confine_new_workers(cpus: tuple[int, ...]) -> None:
    """Pins the raylet, and so the workers that it starts, so that a spare's imports do not run on a rank's core."""
    node: Any = worker._global_node
    (raylet,) = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    with contextlib.suppress(OSError):
        os.sched_setaffinity(raylet.process.pid, cpus)


@contextlib.contextmanager
def trimmed(port: int, family: list[psutil.Process], launcher: Sequence[str] = ()) -> Iterator[None]:
    """Leaves out the dashboard, which asks cloud metadata addresses where it is, as does the look-up of TPUs.

    The monitors and agents go too: they are half of the start-up time, and outlive a killed driver by a minute.
    `launcher` goes before each worker's command.
    """
    start_process: Callable[..., Any] = services.start_ray_process
    start_raylet: Callable[..., None] = Node.start_raylet

    def start_without_agents(command: list[str], kind: str, **options: Any) -> Any:
        _check_process(command, kind)
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            flags = dict.fromkeys(_AGENT_COMMANDS, _IDLE_AGENT) | dict.fromkeys(_AGENT_PORTS, str(port))
            command = [part for part in command if part.partition("=")[0] not in flags]
            command += [f"{name}={value}" for name, value in flags.items()]
            workers = f"{_WORKER_COMMANDS[0]}="
            command = [part.replace(workers, f"{workers}{shlex.join(launcher)} ", 1) for part in command]
        info = start_process(command, kind, **options)
        family.append(psutil.Process(info.process.pid))
        return info

    def start_raylet_and_wait(node: Any, *arguments: Any, **options: Any) -> None:
        """Starts the raylet and polls for it, since Ray looks for the new node only once a second."""
        start_raylet(node, *arguments, **options)
        deadline = time.monotonic() + _START_LIMIT_S
        while not node.get_gcs_client().get_all_node_info(timeout=_START_LIMIT_S):
            if time.monotonic() > deadline or family[-1].status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError(f"its raylet did not come up{_raylet_error(Path(node.get_logs_dir_path()))}")
            time.sleep(0.01)

    with (
        mock.patch.multiple(Node, start_api_server=_nothing, start_monitor=_nothing, start_log_monitor=_nothing),
        # Out of the driver's process group, so that a signal to that group leaves Ray to the driver's orderly end.
        mock.patch.object(services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True)),
        mock.patch.object(Node, "start_raylet", start_raylet_and_wait),
        mock.patch.object(services, "start_ray_process", start_without_agents),
        mock.patch.object(services, "node_ip_address_from_perspective", _refuse_network_address),
        mock.patch.object(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 0),
    ):
        yield


def _raylet_error(logs: Path) -> str:
    """The start of the raylet's error log, which is deleted with the run's folder."""
    try:
        log = " ".join((logs / "raylet.err").read_text(errors="replace").split())[:_QUOTED_CHARACTERS]
    except OSError:
        return ""
    return f", and said: {log}" if log else ""


def _require_token() -> None:
    if not is_token_auth_enabled():  # Ray read the environment when the host program imported it
        ray._raylet.Config.initialize("")  # type: ignore[attr-defined]
    if not is_token_auth_enabled():
        raise IsolationError("it would ask for no token")


def _check_process(command: list[str], kind: str) -> None:
    """Raises IsolationError unless a process is known, and told to listen on loopback and to start nothing unknown."""
    if kind == ray_constants.PROCESS_TYPE_REAPER:  # it has no socket
        return
    if kind not in (ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET):
        raise IsolationError(f"it would start a {kind} process")
    flags = {name.replace("-", "_"): value for name, _, value in (part.partition("=") for part in command)}
    if not _is_loopback(host := flags.get("__node_ip_address", "")):
        raise IsolationError(f"its {kind} would listen on {host or 'an unknown address'}")
    known = {name.replace("-", "_") for name in (*_AGENT_COMMANDS, *_WORKER_COMMANDS)}
    if unknown := sorted(name for name in flags.keys() - known if name.startswith("__") and name.endswith("_command")):
        raise IsolationError(f"its {kind} would start a {unknown[0][2:].removesuffix('_command')} process")


def _require_loopback(addresses: set[tuple[str, int]]) -> None:
    for host, _ in addresses:
        if not _is_loopback(host):
            raise IsolationError(f"it listens on {host}")


def _refuse_network_address(*_: object) -> NoReturn:
    raise IsolationError("it would use this machine's network address")


@contextlib.contextmanager
def _without_connections() -> Iterator[None]:
    """Takes the network from Python code on this thread and on those that it starts, in case a version adds a probe."""
    threads, start = {threading.current_thread()}, threading.Thread.start

    def start_and_note(thread: threading.Thread) -> None:
        if threading.current_thread() in threads:
            threads.add(thread)
        start(thread)

    def guarded(function: Callable[..., Any], is_local: Callable[[Any], bool]) -> Callable[..., Any]:
        def call(host: Any, *more: Any, **options: Any) -> Any:
            if threading.current_thread() in threads and not is_local(host):
                raise OSError("no connection is made, and no name is looked up, while Ray starts")
            return function(host, *more, **options)

        return call

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(threading.Thread, "start", start_and_note))
        for name in ("connect", "connect_ex", "sendto"):
            method = guarded(getattr(socket.socket, name), lambda one: one.family == socket.AF_UNIX)
            stack.enter_context(mock.patch.object(socket.socket, name, method))
        for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
            function = guarded(getattr(socket, name), lambda host: host in (None, "localhost") or _is_loopback(host))
            stack.enter_context(mock.patch.object(socket, name, function))
        yield


def _listening(processes: list[psutil.Process]) -> set[tuple[str, int]]:
    name = "net_connections" if psutil.version_info >= (6,) else "connections"
    sockets = [one for process in processes for one in getattr(process, name)("tcp")]
    return {(one.laddr[0], one.laddr[-1]) for one in sockets if one.status == psutil.CONN_LISTEN}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _shut_down(family: list[psutil.Process]) -> None:
    """Ends Ray and all its descendants at once. Ray's own shutdown waits for workers, and leaves their compilers."""
    descendants: list[psutil.Process] = []
    for process in family:
        with contextlib.suppress(psutil.Error):
            descendants += process.children(recursive=True)
    kill_all: Callable[..., None] = Node.kill_all_processes
    at_once = {"check_alive": False, "allow_graceful": False, "wait": True}
    with mock.patch.object(Node, "kill_all_processes", lambda node, **_: kill_all(node, **at_once)):
        joining.disconnect()
    for process in [*descendants, *family]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _END_LIMIT_S
    while any(map(_is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _nothing(*_: object, **__: object) -> None:
    pass
