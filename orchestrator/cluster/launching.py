"""The only code that reaches into Ray's private parts. A renamed one fails loudly, and Ray's version is bounded."""

import contextlib
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, services, worker
from ray._private.accelerators.tpu import TPUAcceleratorManager
from ray._private.node import Node

from warptune.tasks.machine import usable_memory_bytes

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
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
_IDLE_AGENT = "sh -c cat"  # the raylet insists on a live agent, and this is one until the raylet's end closes its pipe
_START_LIMIT_S = 60
_CONNECT_LIMIT_S = 5


def object_store_bytes() -> int:
    return usable_memory_bytes() * 3 // 10


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    host, colon, port = address.rpartition(":")
    if colon and "://" not in address:  # Ray itself would retry for minutes
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_LIMIT_S).close()
    with _silenced():
        ray.init(address=address, **_QUIET)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def embedded(folder: Path, processes: int) -> Iterator[None]:
    """A Ray of two processes and its workers, on loopback, that asks nothing of the network."""
    family: list[psutil.Process] = []
    with contextlib.ExitStack() as stack:
        # Also for a host program that imported Ray before the environment was set.
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        unused_port = stack.enter_context(socket.socket())
        unused_port.bind(("127.0.0.1", 0))
        stack.callback(_shut_down, family)
        with _silenced(), trimmed(unused_port.getsockname()[1], family):
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=processes,
                num_gpus=0,  # ranks are told their GPU
                object_store_memory=object_store_bytes(),
                _memory=usable_memory_bytes(),  # nothing asks for any, and Ray's own guess fails on a busy machine
                _temp_dir=str(folder),
                _system_config=dict(SYSTEM_CONFIG),
                **_QUIET,
            )
        yield


def confine_new_workers(cpus: tuple[int, ...]) -> None:
    """Of an embedded Ray, so that a spare's imports do not run on a rank's core. They inherit this from the raylet."""
    node: Any = worker._global_node
    (raylet,) = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    with contextlib.suppress(OSError):
        os.sched_setaffinity(raylet.process.pid, cpus)


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    resources: dict[str, dict[str, float]] = ray._private.state.available_resources_per_node()
    return resources


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Ray prints each worker's death on the driver's stdout, whatever its logging settings."""
    with (
        mock.patch.object(worker, "listen_error_messages", _nothing),
        mock.patch.object(sys, "excepthook", sys.excepthook),
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


@contextlib.contextmanager
def trimmed(port: int, family: list[psutil.Process]) -> Iterator[None]:
    """Leaves out the dashboard, which asks cloud metadata addresses where it is, as does the look-up of TPUs.

    The monitors and agents go too: they are half of the start-up time, and outlive a killed driver by a minute.
    """
    start_process: Callable[..., Any] = services.start_ray_process
    start_raylet: Callable[..., None] = Node.start_raylet

    def start_without_agents(command: list[str], kind: str, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            flags = dict.fromkeys(("--runtime_env_agent_command", "--dashboard_agent_command"), _IDLE_AGENT)
            flags |= dict.fromkeys(_AGENT_PORTS, str(port))
            command = [part for part in command if part.partition("=")[0] not in flags]
            command += [f"{name}={value}" for name, value in flags.items()]
        started = start_process(command, kind, **options)
        family.append(psutil.Process(started.process.pid))
        return started

    def start_raylet_and_wait(node: Any, *arguments: Any, **options: Any) -> None:
        """Ray looks for the new node only once a second."""
        start_raylet(node, *arguments, **options)
        deadline = time.monotonic() + _START_LIMIT_S
        while not node.get_gcs_client().get_all_node_info(timeout=_START_LIMIT_S):
            if time.monotonic() > deadline or family[-1].status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError("its raylet did not come up")
            time.sleep(0.01)

    with (
        mock.patch.multiple(Node, start_api_server=_nothing, start_monitor=_nothing, start_log_monitor=_nothing),
        # Out of the driver's process group, so that a signal to that group leaves Ray to the driver's orderly end.
        mock.patch.object(services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True)),
        mock.patch.object(Node, "start_raylet", start_raylet_and_wait),
        mock.patch.object(services, "start_ray_process", start_without_agents),
        mock.patch.object(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 0),
    ):
        yield


def _shut_down(family: list[psutil.Process]) -> None:
    """Ray's own shutdown waits for its workers, and leaves compilers that they started."""
    descendants: list[psutil.Process] = []
    for process in family:
        with contextlib.suppress(psutil.Error):
            descendants += process.children(recursive=True)
    kill_all: Callable[..., None] = Node.kill_all_processes
    with mock.patch.object(Node, "kill_all_processes", lambda node, **_: kill_all(node, False, False, True)):
        ray.shutdown()
    for process in [*descendants, *family]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _CONNECT_LIMIT_S
    while any(map(_is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _nothing(*_: object, **__: object) -> None:
    pass
