"""Joins a running Ray cluster. Nothing here depends on Ray's private parts being there."""

import contextlib
import gc
import logging
import socket
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil
import ray

from warptune.tasks.core.errors import ClusterError

_CONNECT_LIMIT_S = 5
_SELF_TEST_LIMIT_S = 60


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    host, colon, port = address.rpartition(":")
    if colon and "://" not in address:  # Ray itself would retry for minutes
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_LIMIT_S).close()
        if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
            raise ClusterError(
                f"this machine is no node of the Ray cluster at {address}, and a run's driver must be on one. Either "
                f"make it a node that gets no work:\n  ray start --address {address} --num-cpus 0 --num-gpus 0\n"
                "or run the command on a node, with ssh or as a Ray Job:\n"
                "  ray job submit --working-dir . -- warptune tune ..."
            )
    connect(address=address)
    try:
        yield
    finally:
        disconnect()


def connect(**options: Any) -> None:
    """Calls `ray.init`, quietly, and keeps the program's handler of uncaught exceptions."""
    with mock.patch.object(sys, "excepthook", sys.excepthook):
        ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **options)


def disconnect() -> None:
    """Calls `ray.shutdown` with the cycle collector off: a generator that is collected meanwhile ends the process."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if was_enabled:
            gc.enable()


def free_resources() -> dict[str, dict[str, float]]:
    """Each node's free resources, by id. Ray's public calls give only their sum, the fallback's bound for each node.

    Reserving by trial is no substitute: a request that does not fit stays pending, and makes an autoscaler add nodes.
    """
    try:
        from ray._private.state import available_resources_per_node
    except ImportError:
        free = ray.available_resources()
        return {
            node["NodeID"]: {name: min(total, free.get(name, 0)) for name, total in node["Resources"].items()}
            for node in ray.nodes()
        }
    resources: dict[str, dict[str, float]] = available_resources_per_node()
    return resources


def self_test() -> None:
    """Raises unless an actor streams its results, as a rank does."""

    class Counter:  # local, so that a node needs no warptune to run it
        def count(self) -> Iterator[int]:
            yield 0
            yield 1

    actor: Any = ray.remote(Counter).options(num_cpus=0).remote()
    try:
        stream = actor.count.remote()
        ray.get(stream.completed(), timeout=_SELF_TEST_LIMIT_S)
        if (results := ray.get(list(stream))) != [0, 1]:
            raise RuntimeError(f"an actor that yields 0 and 1 gave {results}")
    finally:
        ray.kill(actor)
