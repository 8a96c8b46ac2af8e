"""The ranks' actors: starts them, streams their results, and replaces those that die or go silent."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayTaskError

from warptune.orchestrator.cluster.actors import NodeContext, RankActor
from warptune.orchestrator.cluster.pending_calls import PendingCalls, explain, start_actor
from warptune.orchestrator.cluster.placement import Placement
from warptune.orchestrator.cluster.workers.binaries import Binaries
from warptune.orchestrator.cluster.workers.datasets import Datasets
from warptune.orchestrator.cluster.workers.pool import START_LIMIT_S, on_hosts
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.platform import platform_of
from warptune.tasks.runner.messages import FIRST_CALL_S, Batch, DeviceSlot, PostMortem, RankInfo, Report, RunnerSettings

_SILENCE_S = 60.0  # for setting a geometry up, besides its kernels' own time
_MOST_MODULES = 6000  # they are never unloaded, and a process may have 65,530 mappings
_START_ATTEMPTS = 2
_DEVICE_PAUSES_S = (0.5, 2.0, 6.0, 20.0)  # before each new attempt on a device that a dead rank may still hold
_PING_LIMIT_S = 10.0
NODE_LOST = "its node was lost"


@dataclass(eq=False)
class _Member:
    number: int
    context: NodeContext
    placement: Placement
    actor: Any = None
    spare: tuple[Any, Any] | None = None  # an actor, and its `prepare` call
    waiting_for: Any = None
    streams: deque[Any] = field(default_factory=deque)
    loaded: set[str] = field(default_factory=set)
    gang: tuple[int, ...] = ()  # of its latest batch
    joined: bool = False
    healthy_exit: bool = False  # its last process was replaced only for its age or its size
    killed: bool = False  # its last process was ended for its silence
    failed_starts: int = 0
    capacity_bytes: int = 0

    def __str__(self) -> str:
        return f"rank {self.number} on {self.context.host}"


class RankPool:
    """Starts the ranks' actors, sends them batches, and replaces those that die."""

    def __init__(
        self,
        calls: PendingCalls,
        scheduler: Scheduler,
        settings: RunnerSettings,
        binaries: Binaries,
        datasets: Datasets,
        on_device: Callable[[Device], None],
    ) -> None:
        self._calls, self._scheduler, self._settings = calls, scheduler, settings
        self._binaries, self._datasets, self._on_device = binaries, datasets, on_device
        self._actor: Any = ray.remote(RankActor)
        self._members: dict[int, _Member] = {}
        self.placed = 0
        self.last_loss = ""

    def __len__(self) -> int:
        return len(self._members)

    @property
    def is_starting(self) -> bool:
        return not all(member.joined for member in self._members.values())

    def add(self, context: NodeContext, placement: Placement) -> None:
        member = self._members[self.placed] = _Member(self.placed, context, placement)
        self.placed += 1
        self._start(member)

    def dispatch(self, number: int, batch: Batch, gang: tuple[int, ...]) -> None:
        member = self._members[number]
        member.gang = gang
        if gang:
            peers = (self._members[peer] for peer in gang)
            slots = (DeviceSlot(peer.context.host, peer.placement.gpu, peer.placement.cpus) for peer in peers)
            batch = replace(batch, gang=tuple(slots))
        unsent = {job.binary for job in batch.jobs if job.binary} - member.loaded
        member.loaded |= unsent
        binaries = {name: self._binaries.read(name) for name in unsent}
        member.streams.append(member.actor.run.remote(batch, binaries, self._datasets.of(batch.problem)))
        if len(member.streams) == 1:
            self._listen(member)

    def retire(self, number: int) -> None:
        if (member := self._members.pop(number, None)) is None:
            return
        if (rank := self._scheduler.ranks.get(number)) and rank.detail:
            self.last_loss = f"The last was {member}: {rank.detail}"
        self._calls.forget(member.waiting_for)
        for actor in (member.actor, *(member.spare or ())[:1]):
            ray.kill(actor)

    def on(self, context: NodeContext) -> list[int]:
        return [member.number for member in self._members.values() if member.context is context]

    def drop(self, context: NodeContext, fault: str | None) -> None:
        """Ends the ranks of this context: for a fault of their node, or with none because they are no longer needed."""
        for number in self.on(context):
            if self._members[number].joined:
                self._scheduler.on_rank_lost(number, fault) if fault else self._scheduler.release(number)
            self.retire(number)

    def close(self) -> None:
        for number in list(self._members):
            self.retire(number)

    def _spawn(self, member: _Member) -> tuple[Any, Any]:
        actor = start_actor(self._actor, member.context.node)
        return actor, actor.prepare.remote(member.context, member.placement, self._settings)

    def _start(self, member: _Member, pause_s: float = 0.0) -> None:
        (member.actor, preparing), member.spare = member.spare or self._spawn(member), None
        member.streams, member.loaded = deque(), set()
        call = member.actor.start.remote(member.number, member.killed, member.capacity_bytes, pause_s, preparing)
        self._await(member, call, START_LIMIT_S + pause_s, self._started, self._start_failed)

    def _started(self, member: _Member, answer: tuple[RankInfo, PostMortem]) -> None:
        info, death = answer
        member.waiting_for, member.failed_starts, member.spare = None, 0, self._spawn(member)
        member.capacity_bytes = info.capacity_bytes
        if member.joined:
            healthy, member.healthy_exit = member.healthy_exit, False
            return self._scheduler.on_rank_restarted(member.number, None if healthy else death)
        member.joined = True
        self._on_device(info.device)
        node, shares_cores = member.context.node, member.placement.shares_cores
        self._scheduler.on_rank_ready(member.number, info, time.monotonic(), node, shares_cores)

    def _start_failed(self, member: _Member, error: Exception) -> None:
        """Retries a failed start once, since a spare may have died; more often if the device refuses."""
        ray.kill(member.actor)
        member.failed_starts += 1
        is_refused = isinstance(error, RayTaskError) and isinstance(error.cause, SetupError)
        if is_refused and member.joined and member.failed_starts <= len(_DEVICE_PAUSES_S):
            return self._start(member, _DEVICE_PAUSES_S[member.failed_starts - 1])
        if member.failed_starts < _START_ATTEMPTS and not isinstance(error, RayTaskError | TimeoutError):
            return self._start(member)
        self.retire(member.number)
        is_explained = isinstance(error, RayTaskError | TimeoutError)
        reason = explain(error) if is_explained else f"{NODE_LOST}, or its process dies on starting"
        self.last_loss = f"{member} could not start: {reason}"
        if member.joined:
            self._scheduler.on_rank_lost(member.number, reason)
        else:
            self._scheduler.ledger.note(self.last_loss)

    def _listen(self, member: _Member) -> None:
        """Awaits a rank's next report, with a deadline for when it cannot enforce its kernels' own."""
        limit_s = _SILENCE_S + 4 * self._settings.timeout_s + self._settings.cooldown_s
        limit_s += FIRST_CALL_S if platform_of(member.placement.kind).is_gpu else 0.0
        self._await(member, member.streams[0], limit_s, self._reported, self._died)

    def _reported(self, leader: _Member, report: Report) -> None:
        """Takes a report. After a gang's failure it pings the idle peers, whose node may have gone."""
        gang = leader.gang if any(outcome.time_us is None for outcome in report.outcomes) else ()
        node = leader.context.node
        peers = [peer for number in gang if (peer := self._members.get(number)) and peer.context.node != node]
        asked = [(peer, peer.actor, peer.actor.__ray_ready__.remote()) for peer in peers if peer.waiting_for is None]
        self._await_peers(leader, report, asked, time.monotonic() + _PING_LIMIT_S)

    def _await_peers(
        self, leader: _Member, report: Report, asked: list[tuple[_Member, Any, Any]], deadline: float
    ) -> None:
        """Holds back the leader's reports until each peer's actor has answered its call. Other ranks go on."""
        if not asked:
            return self._deliver(leader, report)
        peer, actor, call = asked[0]

        def answered(*_: object) -> None:
            self._await_peers(leader, report, asked[1:], deadline)

        def silent(*_: object) -> None:
            if peer.number in self._members and peer.actor is actor:  # or its loss is known already
                self._died(peer, None)
            answered()

        self._await(leader, call, max(0.1, deadline - time.monotonic()), answered, silent)

    def _deliver(self, member: _Member, report: Report) -> None:
        member.waiting_for = None
        if report.last:
            member.streams.popleft()
        if member.streams:
            self._listen(member)
        if report.failure and member.context.is_joined and not report.failure.bad_machine:
            reason = on_hosts(report.failure.reason, member.context.host)
            report = replace(report, failure=replace(report.failure, reason=reason))
        self._scheduler.on_report(member.number, report)
        if report.leaked_bytes:
            self._scheduler.ledger.note(f"{member} was replaced, since its memory kept growing. A kernel may leak.")
        if report.leaked_bytes or (report.last and len(member.loaded) > _MOST_MODULES):
            member.healthy_exit = True
            self._died(member, None)

    def _died(self, member: _Member, error: Exception | None) -> None:
        self._calls.forget(member.waiting_for)
        ray.kill(member.actor)
        if isinstance(error, RayTaskError):
            self._scheduler.ledger.note(f"{member} was restarted: {explain(error)}")
        self._scheduler.on_rank_down(member.number)
        member.killed = isinstance(error, TimeoutError)
        self._start(member)

    def _await(
        self,
        member: _Member,
        call: Any,
        limit_s: float,
        on_value: Callable[[_Member, Any], None],
        on_error: Callable[[_Member, Exception], None],
    ) -> None:
        member.waiting_for = call
        self._calls.expect(call, partial(on_value, member), partial(on_error, member), limit_s, "it stopped answering")
