"""Keeps a run's part of a joined cluster in step with its work: takes nodes, sets sick ones aside, gives them back."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from warptune.orchestrator.cluster.actors import NodeContext
from warptune.orchestrator.cluster.nodes import Holding, Node, Reservations
from warptune.orchestrator.cluster.pending_calls import PendingCalls
from warptune.orchestrator.cluster.rank_pool import NODE_LOST, RankPool
from warptune.orchestrator.cluster.session.head import Demand, Growth, HeadMonitor, NodeView
from warptune.orchestrator.cluster.shares import Request, Share
from warptune.orchestrator.cluster.workers.pool import WorkerPool
from warptune.orchestrator.model.options import Options, parse_duration
from warptune.orchestrator.scheduling.pipeline import Ledger
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.core.devices import Kind
from warptune.tasks.core.errors import ClusterError

_WAIT_S, _AUTOSCALED_WAIT_S = 60.0, 600.0  # a cloud's node takes minutes to boot
_IDLE_S = 2.0  # before a holding is given back
_MOST_LEFT_OUT = 8  # past this, new nodes are likely to fail too, so the autoscaler is asked for no more
_SHORTEST_ID = 8
_TICK_S = 0.1


class Membership:
    """A run's nodes. `use` starts ranks and compilers on a share that has passed its checks."""

    def __init__(
        self,
        calls: PendingCalls,
        scheduler: Scheduler,
        pools: tuple[RankPool, WorkerPool],
        options: Options,
        request: Request,
        toolchains: Mapping[str, str],
        kinds: Sequence[Kind],
        use: Callable[[Node, Share], NodeContext],
    ) -> None:
        self._scheduler, self._ledger, (self._ranks, self._workers) = scheduler, scheduler.ledger, pools
        self._request, self._use = request, use
        self._excluded = [name.strip() for names in options.exclude for name in names.split(",") if name.strip()]
        self._wait_s = _chosen_wait_s(options)
        self._reservations = Reservations(calls, toolchains, kinds, self._on_ready, self._ledger.note)
        self._contexts: dict[Holding, NodeContext] = {}
        self._needed_at: dict[Holding, float] = {}
        self._given_back: set[str] = set()  # nodes
        self._nodes: list[NodeView] | None = None
        self._head = HeadMonitor()
        self.store_bytes = 0

    @property
    def is_placing(self) -> bool:
        return self._nodes is None or self._reservations.is_placing

    @property
    def wait_s(self) -> float:
        """How long the run goes without the nodes that it needs."""
        usual_s = _WAIT_S if self._head.growth in (None, Growth.NONE) else _AUTOSCALED_WAIT_S
        return usual_s if self._wait_s is None else self._wait_s

    @property
    def may_recover(self) -> bool:
        """Whether time alone may bring a node: not if all that could serve have failed or are excluded."""
        suitable = [node for node in self._nodes or () if node.is_alive and self._suits(node)]
        return not suitable or any(map(self._is_usable, suitable))

    def obstacles(self) -> str:
        """Why the run has no more ranks."""
        ours = {holding.share.node.id for holding in self._reservations.holdings}
        states: Counter[str] = Counter()
        for node in filter(self._suits, self._nodes or ()):
            if not node.is_alive:
                states["lost"] += 1
            elif not self._is_usable(node):
                states["excluded" if self._is_excluded(node) else "left out"] += 1
            else:
                is_free = node.free_gpus if self._request.gpus else node.free_cpus
                states["in use by this run" if node.id in ours else "free" if is_free else "held by other jobs"] += 1
        if not states:
            return "the Ray cluster has no GPU" if self._request.gpus else "no node of the Ray cluster has a CPU"
        return ", ".join(f"{n} {'node is' if n == 1 else 'nodes are'} {state}" for state, n in states.items())

    def poll(self) -> None:
        """Acts on the head's latest view. Raises ClusterError once the head has been silent for too long."""
        self._head.require_answer(self._ledger.note)
        if (nodes := self._head.nodes) is None or nodes is self._nodes:
            return
        for name in self._excluded if self._nodes is None else ():
            if not any(_is_named(node, name) for node in nodes):
                self._ledger.note(f"--exclude {name}: the cluster has no such node now.")
        self._nodes, alive = nodes, {node.id: node for node in nodes if node.is_alive}
        for holding in list(self._reservations.holdings):
            self._review(holding, holding.share.node.id in alive)
        self._grow(list(alive.values()))
        in_use = {holding.share.node.id for holding in self._contexts}
        self.store_bytes = sum(alive[id].store_bytes for id in in_use)
        self._ledger.nodes_in_use = len(in_use)
        self._ledger.nodes = sum(id in in_use or self._suits(node) for id, node in alive.items())

    def close(self) -> None:
        """Gives everything back, unless the head is gone: then the calls would hang, and the nodes end anyway."""
        if self._head.close():
            self._ranks.close()
            self._workers.close()
            for holding in list(self._reservations.holdings):
                self._reservations.release(holding)

    def _on_ready(self, holding: Holding, node: Node) -> None:
        if self._ledger.measured:
            self._ledger.note(f"the node {node.host} ({node.id[:8]}) has joined the run.")
        share = holding.share
        self.store_bytes = self.store_bytes or share.node.store_bytes
        self._contexts[holding] = context = self._use(node, share)
        others = max(0, len(self._ranks.on(context)) - share.gpus - share.cpu_ranks)
        holding.share = share._replace(other_ranks=others)  # it was a guess
        self._needed_at[holding] = time.monotonic()

    def _review(self, holding: Holding, is_alive: bool) -> None:
        node, context = holding.share.node, self._contexts.get(holding)
        if not is_alive:
            self._ledger.note(f"the node {node.host} ({node.id[:8]}) was lost. Its work is redone elsewhere.")
            return self._drop(holding, NODE_LOST)
        if context is None:
            return
        ranks, fault = self._ranks.on(context), self._workers.faults.get(node.id)
        if fault or (holding.share.ranks and not ranks):
            self._reservations.leave_out(node, fault or "none of its ranks is left.")
            return self._drop(holding, "its node was set aside")
        # Ranks need no Ray resources, so a holding's GPUs go back together or not at all.
        is_spare = self._request.measures and self._scheduler.can_spare(ranks) and self._workers.can_spare(context)
        if not is_spare:
            self._needed_at[holding] = time.monotonic()
        elif time.monotonic() - self._needed_at[holding] > _IDLE_S:
            self._given_back.add(node.id)
            self._drop(holding, None)

    def _drop(self, holding: Holding, fault: str | None) -> None:
        if context := self._contexts.pop(holding, None):
            del self._needed_at[holding]
            self._ranks.drop(context, fault)
            self._workers.drop(context)
        self._reservations.release(holding)

    def _grow(self, nodes: Sequence[NodeView]) -> None:
        scheduler, reservations = self._scheduler, self._reservations
        if self._request.measures and not (scheduler.wants_ranks or self._workers.lacks_capability()):
            self._head.demand = None
            return
        if scheduler.is_short_of_ranks or any(window and not window.ranks for window in scheduler.windows.values()):
            self._given_back.clear()
        unusable = frozenset(node.id for node in nodes if not self._is_usable(node) or node.id in self._given_back)
        request = replace(self._request, fewest=max(1, self._request.fewest - scheduler.released))
        held = [holding.share for holding in reservations.holdings]
        for share in request.shares([node for node in nodes if node.id not in unusable], held):
            reservations.reserve(share)
        may_ask = not reservations.is_placing and len(reservations.left_out) < _MOST_LEFT_OUT
        self._head.demand = request.demand(held, unusable) if may_ask else None

    def _suits(self, node: NodeView) -> bool:
        return bool(node.gpus if self._request.gpus else node.cpus)

    def _is_usable(self, node: NodeView) -> bool:
        return node.id not in self._reservations.left_out and not self._is_excluded(node)

    def _is_excluded(self, node: NodeView) -> bool:
        return any(_is_named(node, name) for name in self._excluded)


def expects_gpus(options: Options, ledger: Ledger, goes_on: Callable[[], bool]) -> bool:
    """Whether a cluster has had a GPU, or its autoscaler may add one. With no worker yet, the first one decides.

    Nodes that are started by hand may come in any order, so a GPU gets the time that --wait gives.
    """
    started, wait_s = time.monotonic(), _WAIT_S if (chosen_s := _chosen_wait_s(options)) is None else chosen_s
    with contextlib.closing(HeadMonitor(asks_growth=True)) as head:
        while goes_on():
            head.require_answer(ledger.note)
            nodes, waited_s = head.nodes or [], time.monotonic() - started
            if any(node.gpus for node in nodes) or head.growth == Growth.ANY:
                break
            is_known = head.growth is not None or waited_s > _WAIT_S
            has_cpus = is_known and any(node.is_alive and node.cpus for node in nodes)
            if head.growth == Growth.CPUS or (has_cpus and waited_s >= (options.wait_s or 0)):
                ledger.waiting_for = ""
                return False
            if has_cpus:
                ledger.waiting_for = "a GPU: the Ray cluster has none"
                ledger.note(f"waiting for {ledger.waiting_for}. Its CPUs are tuned after --wait, or by --device cpu.")
            elif is_known:
                head.demand = Demand(cpus=0, gpus=1, needed=1)  # for an autoscaler that runs out of sight
                ledger.waiting_for = "a first node: the Ray cluster has no GPU and no free CPU"
                ledger.note(f"waiting for {ledger.waiting_for}. --wait limits how long.")
                if waited_s > wait_s:
                    problem = f"after {wait_s:g} s, the Ray cluster has no GPU and no free CPU"
                    raise ClusterError(f"{problem}. Add a node, or give a longer --wait.", retryable=True)
            time.sleep(_TICK_S)
    return True


def _chosen_wait_s(options: Options) -> float | None:
    text = os.environ.get("WARPTUNE_NODE_WAIT")
    return parse_duration(text, "WARPTUNE_NODE_WAIT") if options.wait_s is None and text else options.wait_s


def _is_named(node: NodeView, name: str) -> bool:
    """Whether `name` is a node's host, with or without its domain, its address, or the start of its id."""
    host, name = node.host.lower(), name.lower()
    is_host = name == host or name == host.partition(".")[0] or host == name.partition(".")[0]
    return is_host or name == node.address or (len(name) >= _SHORTEST_ID and node.id.startswith(name))
