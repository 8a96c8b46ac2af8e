"""Talks to a cluster's head, on a thread of its own: a call to a head that has died does not return."""

import contextlib
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warptune.orchestrator.cluster.session.connect import head_patience_s
from warptune.orchestrator.cluster.session.joining import free_resources
from warptune.tasks.core.errors import ClusterError, describe_exception

_POLL_S = 0.5
_STALE_S = 5.0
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


class Growth(Enum):
    """Which nodes a cluster's autoscaler may add."""

    NONE = auto()
    CPUS = auto()
    ANY = auto()


class HeadMonitor:
    """Keeps a recent view of the nodes, and shows the autoscaler what the run lacks.

    A demand is a pending placement group. Unlike `request_resources`, that adds to other jobs' demands in place of
    replacing them, and ends with a driver that is killed.
    """

    def __init__(self, asks_growth: bool = False) -> None:
        self.nodes: list[NodeView] | None = None  # a new list after each answer
        self.demand: Demand | None = None
        self.growth: Growth | None = None  # found out with the first demand, or if `asks_growth`
        self._asks_growth = asks_growth
        self._refusal = ""  # why the demand could not be shown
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

    def require_answer(self, note: Callable[[str], None]) -> None:
        """Raises ClusterError once the head has been silent for too long."""
        patience_s = head_patience_s()
        if self.silent_s > patience_s:
            raise ClusterError(
                f"the Ray cluster's head has not answered for {patience_s:g} s. It has died, or this machine is cut "
                "off from it. Start the cluster again, or mend the network.",
                retryable=True,
            )
        if self.silent_s > patience_s / 3:
            note(f"the Ray cluster's head is silent. The run gives it {patience_s:g} s.")
        if self._refusal:
            note(f"cannot ask the cluster's autoscaler for nodes: {self._refusal}")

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
                    self._refusal = describe_exception(error)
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
        if self.growth is None and (demand or self._asks_growth):
            self.growth = _growth(self._question)

    @cached_property
    def _question(self) -> Any:
        return _ask_for_autoscaler()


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


def _ask_for_autoscaler() -> Any:
    """Ray has no call for this, and runs the same monitor on every head. Only a real autoscaler has a config."""

    def kinds_of_node() -> list[dict[str, float]]:  # local, so that the head needs no warptune to run it
        import psutil
        import yaml  # type: ignore[import-untyped]

        for process in psutil.process_iter(["cmdline", "cwd"]):
            for flag, _, path in (word.partition("=") for word in process.info["cmdline"] or ()):
                if flag == "--autoscaling-config" and path:
                    config = yaml.safe_load(Path(process.info["cwd"] or "", Path(path).expanduser()).read_text())
                    return [kind.get("resources") or {} for kind in config["available_node_types"].values()]
        return []

    head = next(node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
    there = NodeAffinitySchedulingStrategy(head["NodeID"], soft=False)
    return ray.remote(kinds_of_node).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()


def _growth(question: Any) -> Growth | None:
    """What the head has answered, if it has."""
    if not ray.wait([question], timeout=0)[0]:
        return None
    try:
        kinds = ray.get(question)
    except RayTaskError:  # a config that cannot be read
        return Growth.ANY
    except RayError:
        kinds = []
    if not kinds:  # KubeRay's autoscaler runs out of sight of the head's workers, but its nodes belong to groups
        return Growth.ANY if any("ray.io/node-group" in node["Labels"] for node in ray.nodes()) else Growth.NONE
    # A config need not list resources: Ray finds them when the node starts.
    return Growth.ANY if any(kind.get("GPU") or "CPU" not in kind for kind in kinds) else Growth.CPUS
