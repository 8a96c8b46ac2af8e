"""Talks to a cluster's head, on a thread of its own: a call to a head that has died does not return."""

import contextlib
import random
import threading
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warptune.orchestrator.cluster.session.joining import free_resources
from warptune.tasks.core.errors import describe_exception

_POLL_S = 0.5
_STALE_S = 5.0
_QUESTION_LIMIT_S = 30
# After a demand was met, the run reserves what it freed. The pause is random, so that waiting runs take turns.
_DEMAND_PAUSE_S = (4.0, 8.0)
_MOST_DEMANDS = 64  # at once; the rest follow as those are met


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeView:
    """What the head knows of one node."""

    id: str
    host: str
    address: str = ""
    is_alive: bool = True
    cpus: int = 0
    gpus: int = 0
    free_cpus: int = 0
    free_gpus: int = 0
    store_bytes: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """The ranks that a run lacks."""

    cpus: int  # of each
    gpus: int
    needed: int  # all at once
    further: int = 0  # each as it comes
    apart: bool = False  # each on a node of its own
    not_on: frozenset[str] = frozenset()  # nodes


class HeadMonitor:
    """Keeps a recent view of the nodes, and shows the autoscaler what the run lacks.

    A demand is a pending placement group. Unlike `request_resources`, that adds to other jobs' demands in place of
    replacing them, and ends with a driver that is killed.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeView] | None = None  # a new list after each answer
        self.demand: Demand | None = None
        self.autoscales = False  # found out with the first demand
        self.refusal = ""  # why the demand could not be shown
        self._asked_at: float | None = None  # of a question that has no answer yet
        self._paused_until = 0.0
        self._groups: list[Any] = []
        self._shown: Demand | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._live, name="warptune-head", daemon=True)
        self._thread.start()

    @property
    def silent_s(self) -> float:
        asked_at = self._asked_at
        return 0.0 if asked_at is None else time.monotonic() - asked_at

    def close(self) -> bool:
        """Withdraws the demand. Returns whether the head answered."""
        self._closing.set()
        self._thread.join(max(0.0, _STALE_S - self.silent_s))
        return not self._thread.is_alive()

    def _live(self) -> None:
        while True:
            is_last, self._asked_at = self._closing.is_set(), self._asked_at or time.monotonic()
            with contextlib.suppress(Exception):  # Ray raises many kinds. A head that goes on failing counts as silent
                self.nodes = _nodes()
                try:
                    self._show(None if is_last else self.demand)
                except Exception as error:  # a run can do without its demand
                    self.refusal = describe_exception(error)
                self._asked_at = None
            if is_last:
                return
            self._closing.wait(_POLL_S)

    def _show(self, demand: Demand | None) -> None:
        is_met = any(placement_group_table(group)["state"] == "CREATED" for group in self._groups)
        if is_met:
            self._paused_until = time.monotonic() + random.uniform(*_DEMAND_PAUSE_S)
        while self._groups and (is_met or demand != self._shown):
            remove_placement_group(self._groups.pop())
        if demand and not self._groups and time.monotonic() > self._paused_until:
            self._shown = demand
            for size in filter(None, [demand.needed, *[1] * min(demand.further, _MOST_DEMANDS)]):
                self._groups.append(_group(demand, size))
        if demand and not self.autoscales:
            self.autoscales = _is_launched() or _says_yes(self._question, 0)

    @cached_property
    def _question(self) -> Any:
        return _ask_head_for_autoscaler()


def expects_gpus() -> bool:
    """Whether the cluster has a GPU, or may get one: it had one, it autoscales, or none of its workers is up yet."""
    nodes = _nodes()
    if any(node.gpus for node in nodes) or not any(node.is_alive and node.cpus for node in nodes):
        return True
    return _is_launched() or _says_yes(_ask_head_for_autoscaler(), _QUESTION_LIMIT_S)


def _nodes() -> list[NodeView]:
    free = free_resources()
    return [
        NodeView(
            id=node["NodeID"],
            host=node["NodeManagerHostname"],
            address=node["NodeManagerAddress"],
            is_alive=node["Alive"],
            cpus=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            free_cpus=int(free.get(node["NodeID"], {}).get("CPU", 0)),
            free_gpus=int(free.get(node["NodeID"], {}).get("GPU", 0)),
            store_bytes=int(node["Resources"].get("object_store_memory", 0)),
        )
        for node in ray.nodes()
    ]


def _group(demand: Demand, size: int) -> Any:
    bundle = {name: float(count) for name, count in (("CPU", demand.cpus), ("GPU", demand.gpus)) if count}
    selector = {"ray.io/node-id": f"!in({','.join(sorted(demand.not_on))})"} if demand.not_on else {}
    strategy = "STRICT_SPREAD" if demand.apart else "PACK"
    return placement_group([bundle] * size, strategy, bundle_label_selector=[selector] * size)


def _is_launched() -> bool:
    """Whether the nodes belong to groups, as KubeRay's do. Its autoscaler runs out of sight of the head's workers."""
    return any("ray.io/node-group" in node["Labels"] for node in ray.nodes())


def _ask_head_for_autoscaler() -> Any:
    """Ray has no call for this, and runs the same monitor on every head. Only a real autoscaler has a config."""

    def has_autoscaler() -> bool:  # local, so that the head needs no warptune to run it
        import psutil

        commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
        return any(word.startswith("--autoscaling-config") for command in commands for word in command)

    head = next(node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
    there = NodeAffinitySchedulingStrategy(head["NodeID"], soft=False)
    return ray.remote(has_autoscaler).options(num_cpus=0, scheduling_strategy=there).remote()


def _says_yes(question: Any, limit_s: float) -> bool:
    try:
        return bool(ray.wait([question], timeout=limit_s)[0] and ray.get(question))
    except RayError:
        return False
