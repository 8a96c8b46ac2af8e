"""Reserves a run's shares of a cluster's nodes, checks each before it gets work, and gives them back."""

import contextlib
import os
import socket
import subprocess
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError

from warptune.orchestrator.cluster.pending_calls import PendingCalls, explain, start_actor
from warptune.orchestrator.cluster.placement import Cores
from warptune.orchestrator.cluster.session.head import NodeView
from warptune.orchestrator.cluster.shares import Share
from warptune.tasks.builder.compile import toolchain_of
from warptune.tasks.core.devices import GpuSlot, Kind, devices_of, gpu_slots
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.host import physical_cores, scratch_folder
from warptune.tasks.core.platform import HOST, platform_of, platforms

_PLACING_LIMIT_S = 150  # a GPU's check may take 90 s
_REMOVE_AT_EOF = 'exec 3<&0; (cat <&3; rm -rf -- "$0") &'


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """What one node of the cluster offers."""

    id: str
    host: str
    scratch: Path
    compiles_for: frozenset[str]  # see `compile_capability`
    cores: Cores
    gpus: tuple[GpuSlot, ...]
    boot_id: str = ""  # the same for all containers of one machine
    usable_cores: int = 0  # of `cores`, under a CPU quota
    faults: tuple[str, ...] = ()  # of GPUs that were left out


def describe_node(scratch: Path, compilers: Sequence[str], kinds: Sequence[Kind], beside: Sequence[Kind] = ()) -> Node:
    """Describes this process's node, with its GPUs of the given kinds. `beside`: the run's other kinds."""
    anywhere = {one.kind for one in platforms() if one.cross_compiles}
    native = {one.kind for one in platforms() if one.kind in (HOST, *kinds, *compilers)} - anywhere
    return Node(
        id=ray.get_runtime_context().get_node_id(),
        host=socket.gethostname(),
        scratch=scratch,
        compiles_for=frozenset([*anywhere, *(device.compile_target for kind in native for device in devices_of(kind))]),
        cores=physical_cores(),
        gpus=gpu_slots(kinds, beside),
    )


def checked(node: Node, toolchains: Mapping[str, str]) -> Node:
    """Runs those of `doctor`'s checks that the run depends on. Takes out a faulty GPU, and raises for other faults."""
    from warptune.tasks.doctor import State

    for compiler, wanted in toolchains.items():
        if (found := toolchain_of(compiler)) != wanted:
            raise SetupError(f"the driver compiles with {wanted}; there: {found}")
    for platform in platforms():
        gpus = {f"{platform.name} {slot}": (kind, slot) for kind, slot in node.gpus if kind == platform.kind}
        for finding in platform.check() if gpus or platform.kind in toolchains else ():
            if finding.state == State.FAULT:
                fault = f"{finding.check}: {' '.join(finding.detail.splitlines())}"
                if finding.check not in gpus:
                    raise SetupError(fault)
                healthy = tuple(gpu for gpu in node.gpus if gpu != gpus[finding.check])
                node = replace(node, gpus=healthy, faults=(*node.faults, fault))
    if node.faults and not node.gpus:
        raise SetupError(node.faults[0])
    return node


class _Reservation:
    """Holds CPUs and GPUs of a node, so that ranks and their spares need none of their own."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()

    def describe(self, drivers_version: str, toolchains: Mapping[str, str], kinds: Sequence[Kind]) -> Node:
        if (ours := version("warptune")) != drivers_version:
            raise SetupError(f"it has warptune {ours}, not {drivers_version}.")
        counted = [kind for kind in kinds if platform_of(kind).is_ray_gpu]
        others = [kind for kind in kinds if kind not in counted]
        reserved = sorted(map(str, ray.get_runtime_context().get_accelerator_ids().get("GPU", ())), key=_by_number)
        for platform in platforms():  # so that the checks touch no other job's GPU
            if platform.is_ray_gpu:
                os.environ[platform.visibility_variable] = ",".join(reserved)
        node = describe_node(self._scratch(), list(toolchains), others, counted)
        if len(counted) > 1:  # Ray does not say whose GPUs it reserved
            counted = [kind for kind in counted if devices_of(kind, may_initialise=False)]
        node = replace(
            node,
            gpus=(*((kind, gpu) for kind in counted[:1] for gpu in reserved), *node.gpus),
            cores=physical_cores(within_quota=False),
            usable_cores=len(node.cores),
            boot_id=Path("/proc/sys/kernel/random/boot_id").read_text(),
        )
        return checked(node, toolchains)

    def claim(self, cores: Cores, count: int) -> Cores:
        """The first `count` cores that no other run has claimed, or failing that the first.

        A claim is the name of an abstract socket, which needs no file or permission, and ends with its process.
        """
        ours: list[tuple[int, ...]] = []
        for core in cores:
            if len(ours) < count:
                with contextlib.suppress(OSError):
                    self._held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0warptune-core-{core[0]}")
                    ours.append(core)
        return tuple(sorted([*ours, *(core for core in cores if core not in ours)][:count]))

    def _scratch(self) -> Path:
        """A folder that a shell removes once this process has ended, which it never does by itself."""
        folder = self._held.enter_context(scratch_folder())
        command, quiet = ["sh", "-c", _REMOVE_AT_EOF, str(folder)], subprocess.DEVNULL
        self._remover = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )
        return folder


def _by_number(gpu: str) -> tuple[int, str]:
    return len(gpu), gpu


@dataclass(eq=False)
class Holding:
    """A share that the run has reserved, or is reserving."""

    share: Share
    actor: Any
    call: Any = None
    node: Node | None = None  # once it has passed its checks


class Reservations:
    """A run's holdings, and the nodes that it must not use."""

    def __init__(
        self,
        calls: PendingCalls,
        toolchains: Mapping[str, str],
        kinds: Sequence[Kind],
        on_ready: Callable[[Holding, Node], None],
        note: Callable[[str], None],
    ) -> None:
        self._calls, self._toolchains, self._kinds = calls, toolchains, kinds
        self._on_ready, self._note = on_ready, note
        self._reservation = ray.remote(_Reservation)
        self.holdings: list[Holding] = []
        self.left_out: set[str] = set()  # nodes

    @property
    def is_placing(self) -> bool:
        return any(holding.call is not None for holding in self.holdings)

    def reserve(self, share: Share) -> None:
        actor = start_actor(self._reservation, share.node.id, num_cpus=share.cpus, num_gpus=share.gpus)
        self.holdings.append(holding := Holding(share, actor))
        self._await(holding, actor.describe.remote(version("warptune"), self._toolchains, self._kinds), self._described)

    def release(self, holding: Holding) -> None:
        self._calls.forget(holding.call)
        self.holdings.remove(holding)
        ray.kill(holding.actor)

    def leave_out(self, node: NodeView, reason: str) -> None:
        """Has the run reserve no more of a node. One that is restarted is a new node, and is checked afresh."""
        self.left_out.add(node.id)
        self._note(f"left out the node {node.host} ({node.id[:8]}): {reason}")

    def _await(self, holding: Holding, call: Any, on_value: Callable[[Holding, Any], None]) -> None:
        holding.call, if_late = call, f"it did not pass its checks in {_PLACING_LIMIT_S} s"
        self._calls.expect(call, partial(on_value, holding), partial(self._failed, holding), _PLACING_LIMIT_S, if_late)

    def _described(self, holding: Holding, node: Node) -> None:
        """Picks the node's cores. Containers of one machine often see all of its cores, so they take different ones."""
        for fault in node.faults:
            self._note(f"left out a GPU of the node {node.host}. {fault}")
        neighbours = (other.node for other in self.holdings if other.node and other.node.boot_id == node.boot_id)
        uses = Counter(core for neighbour in neighbours for core in neighbour.cores)
        cores = tuple(sorted(node.cores, key=lambda core: uses[core]))
        count = max(1, min(node.usable_cores, holding.share.cpus // len(cores[0])))
        holding.node = replace(node, cores=cores[:count])
        self._await(holding, holding.actor.claim.remote(cores, count), self._claimed)

    def _claimed(self, holding: Holding, cores: Cores) -> None:
        assert holding.node is not None
        holding.call, holding.node = None, replace(holding.node, cores=cores)
        self._on_ready(holding, holding.node)

    def _failed(self, holding: Holding, error: Exception) -> None:
        self.release(holding)
        if not isinstance(error, ActorUnschedulableError):  # or another job was quicker
            self.leave_out(holding.share.node, explain(error))
