"""Finds the nodes that a run may use, and what each has."""

import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray

from warptune.orchestrator.cluster.pending_calls import PendingCalls, explain, start_actor
from warptune.orchestrator.cluster.placement import Cores
from warptune.orchestrator.cluster.session.joining import free_resources
from warptune.tasks.builder.compile import toolchain_of
from warptune.tasks.core.devices import GpuSlot, Kind, devices_of, gpu_slots
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.host import physical_cores, scratch_folder
from warptune.tasks.core.platform import HOST, platform_of, platforms

_POLL_S = 1.0
_PLACING_LIMIT_S = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """What one node of the cluster offers."""

    id: str
    host: str
    version: str
    scratch: Path
    compiles_for: frozenset[str]  # see `compile_capability`
    cores: Cores
    gpus: tuple[GpuSlot, ...]
    toolchains: dict[str, str]  # by compiler; or why there is none


def describe_node(scratch: Path, compilers: Sequence[str], kinds: Sequence[Kind]) -> Node:
    """Describes this process's node, with its GPUs of the given kinds."""
    toolchains = {}
    for compiler in compilers:
        try:
            toolchains[compiler] = toolchain_of(compiler)
        except SetupError as error:
            toolchains[compiler] = str(error)
    anywhere = {one.kind for one in platforms() if one.cross_compiles}
    native = {one.kind for one in platforms() if one.kind in (HOST, *kinds, *compilers)} - anywhere
    return Node(
        id=ray.get_runtime_context().get_node_id(),
        host=socket.gethostname(),
        version=version("warptune"),
        scratch=scratch,
        compiles_for=frozenset([*anywhere, *(device.compile_target for kind in native for device in devices_of(kind))]),
        cores=physical_cores(),
        gpus=gpu_slots(kinds),
        toolchains=toolchains,
    )


class _Reservation:
    """Holds a node's CPUs and GPUs for the whole run, so that ranks and their spares need none of their own."""

    def describe(self, compilers: Sequence[str], kinds: Sequence[Kind]) -> Node:
        self._cleanup = contextlib.ExitStack()
        counted = [kind for kind in kinds if platform_of(kind).is_ray_gpu]
        others = [kind for kind in kinds if kind not in counted]
        node = describe_node(self._cleanup.enter_context(scratch_folder()), compilers, others)
        if len(counted) > 1:  # Ray does not say whose GPUs it reserved
            counted = [kind for kind in counted if devices_of(kind, may_initialise=False)]
        reserved = ray.get_runtime_context().get_accelerator_ids().get("GPU", ())
        return replace(node, gpus=(*((kind, str(gpu)) for kind in counted[:1] for gpu in reserved), *node.gpus))

    def clean(self) -> None:
        self._cleanup.close()


class NodeWatcher:
    """Watches a cluster for nodes with something free, and reserves it."""

    def __init__(
        self,
        calls: PendingCalls,
        compilers: Sequence[str],
        kinds: Sequence[Kind],
        on_node: Callable[[Node], None],
        note: Callable[[str], None],
    ) -> None:
        self._calls, self._compilers, self._kinds = calls, compilers, kinds
        self._want_gpus = any(platform_of(kind).is_ray_gpu for kind in kinds)
        self._on_node, self._note = on_node, note
        self._reservation = ray.remote(_Reservation)
        self._reservations: dict[str, Any] = {}
        self._placing: set[str] = set()  # nodes whose reservation has not answered yet
        self._left_out: set[str] = set()
        self._cores_taken: dict[str, int] = {}  # by host, which may hold several nodes
        self._polled_at = -_POLL_S

    @property
    def is_placing(self) -> bool:
        return bool(self._placing)

    def poll(self, now: float) -> None:
        if now - self._polled_at < _POLL_S:
            return
        self._polled_at, free = now, free_resources()
        for node in ray.nodes():
            id, resources = node["NodeID"], free.get(node["NodeID"], {})
            cpus, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0)) if self._want_gpus else 0
            if self._want_gpus and node["Resources"].get("GPU") and not gpus:
                continue  # a node is reserved only once, so not while other jobs hold all of its GPUs
            if node["Alive"] and id not in self._reservations and id not in self._left_out and (cpus or gpus):
                reservation = self._reservations[id] = start_actor(self._reservation, id, num_cpus=cpus, num_gpus=gpus)
                call = reservation.describe.remote(self._compilers, self._kinds)
                self._placing.add(id)
                failed = partial(self._failed, id, node["NodeManagerHostname"])
                if_late = f"no actor could be placed there in {_PLACING_LIMIT_S} s"
                self._calls.expect(call, partial(self._placed, cpus), failed, _PLACING_LIMIT_S, if_late)

    def leave_out(self, node: str, host: str, reason: str) -> None:
        self._note(f"left out the node {host} ({node[:8]}): {reason}")
        self._left_out.add(node)
        self._release([self._reservations.pop(node)])

    def close(self) -> None:
        self._release(list(self._reservations.values()))

    def _release(self, reservations: list[Any]) -> None:
        if calls := [reservation.clean.remote() for reservation in reservations]:
            ray.wait(calls, num_returns=len(calls), timeout=_POLL_S)
        for reservation in reservations:
            ray.kill(reservation)

    def _placed(self, cpus: int, node: Node) -> None:
        self._placing.remove(node.id)
        if node.version != (ours := version("warptune")):
            return self.leave_out(node.id, node.host, f"it has warptune {node.version}, not {ours}.")
        first = self._cores_taken.get(node.host, 0) % len(node.cores)
        count = max(1, cpus // len(node.cores[0]))
        self._cores_taken[node.host] = first + count
        self._on_node(replace(node, cores=(*node.cores[first:], *node.cores[:first])[:count]))

    def _failed(self, node: str, host: str, error: Exception) -> None:
        self._placing.remove(node)
        missing = "No module named 'warptune'" in str(error)
        self.leave_out(node, host, "warptune is not installed there." if missing else explain(error))
