"""Which rank gets which work, and in batches of what size."""

import math
from collections.abc import Iterable, Sequence

from warptune.orchestrator.scheduling.commands import Dispatch, SchedulerCommand
from warptune.orchestrator.scheduling.finals import incumbent_jobs
from warptune.orchestrator.scheduling.pipeline import Pipeline
from warptune.orchestrator.scheduling.ranks import InFlightBatch, Purpose, Rank
from warptune.orchestrator.scheduling.stages import Stages
from warptune.orchestrator.scheduling.state import Phase, SearchState, Task
from warptune.orchestrator.scheduling.window import Window
from warptune.tasks.core.records import Objective
from warptune.tasks.runner.messages import Batch, GeometryFailure, Job

_BATCHES_PER_RANK = 2  # the second hides the round trip to the driver
# With many ranks, batches and reports grow longer, so that the driver's calls per second stay about the same.
_BATCH_S, _BATCH_S_PER_RANK = 0.25, 0.016
_REPORTS_PER_BATCH, _LONGEST_SILENCE_S = 2.5, 1.0
_LAST_BATCHES = 4
_FIRST_BATCH = 4
_LARGEST_BATCH = 512
# When compilers set the pace, single trials would cost more in calls than in measuring.
_WORTHWHILE_BATCH = 8
_LINGER_S = 1.0


class BatchDispatcher:
    """Hands ready tasks, finals and canaries to a device's ranks."""

    def __init__(self, outbox: list[SchedulerCommand], pipeline: Pipeline, stages: Stages) -> None:
        self._outbox, self._pipeline, self._stages = outbox, pipeline, stages
        self.expects_ranks = False  # some are still starting

    def dispatch(self, window: Window, now: float) -> bool:
        """Fills the ranks' queues. Returns whether some rank is left without work."""
        self._send_canaries(window, now)
        self._send_gang(window, now)
        offered = {state: None for state in window.time.in_order(window.open) if self._has_work(window, state, now)}
        seconds = _batch_seconds(len(window.ranks), None if window.next else window.open)
        awaits_quiet = bool(self._pipeline.waiting) and not window.time.is_late
        for depth in range(_BATCHES_PER_RANK):
            for rank in window.ranks if offered else ():
                if len(rank.batches) != depth or not _is_available(rank, window):
                    continue
                state = _choose(rank, offered, awaits_quiet, window.time.takes_turns)
                if state and not (self._take(window, rank, state, seconds, now) and self._has_work(window, state, now)):
                    del offered[state]
        return any(len(rank.batches) < _BATCHES_PER_RANK and _is_available(rank, window) for rank in window.ranks)

    def send(self, rank: Rank, batch: InFlightBatch, now: float) -> None:
        state, problem, is_canary = batch.state, batch.state.problem, batch.purpose == Purpose.CANARY
        if not rank.batches:
            rank.heard_at = now
        rank.batches.append(batch)
        state.residency.on_dispatched(now)
        if not is_canary:
            state.residency.holders.add(rank.number)
        batch_s = _batch_seconds(len(self._stages.window_of(state).ranks), None)
        message = Batch(
            problem=problem.id,
            operation=state.device_op.operation.name,
            geometry=problem.geometry,
            jobs=tuple(map(_job, batch.tasks.values())),
            leader_us=None if is_canary else state.best_us,
            final=batch.final,
            incumbents=incumbent_jobs(state, batch.tasks.values()) if batch.final else (),
            with_energy=state.device_op.record.objective == Objective.ENERGY and not is_canary,
            release=tuple(rank.releases),
            report_every_s=min(_LONGEST_SILENCE_S, batch_s / _REPORTS_PER_BATCH),
        )
        rank.releases.clear()
        self._outbox.append(Dispatch(rank.number, message, tuple(peer.number for peer in batch.gang)))

    def _has_work(self, window: Window, state: SearchState, now: float) -> bool:
        residency = state.residency
        if not residency.is_prepared:
            return False
        if state.phase == Phase.FINAL:
            return bool(state.finalists) and not state.compiling
        is_compile_bound = state.plan.ignores_results and state.compiling >= self._pipeline.compile_room
        fewest = _WORTHWHILE_BATCH if is_compile_bound and now - residency.dispatched_at < _LINGER_S else 1
        return len(state.ready) >= fewest and state not in window.time.held

    def _take(self, window: Window, rank: Rank, state: SearchState, seconds: float, now: float) -> bool:
        """Makes a batch of a problem's tasks. Returns False if the problem must wait."""
        purpose = Purpose.FINAL if state.phase == Phase.FINAL else Purpose.SEARCH
        tasks = state.take(_batch_size(state, len(window.ranks), seconds))
        width = max(task.width for task in tasks)
        if width == 1:
            self.send(rank, InFlightBatch(tasks, purpose), now)
            return True
        if width <= len(window.ranks) and not window.gathering:
            window.gathering = InFlightBatch(tasks, purpose, _pick_gang(rank, window.ranks, width))
            self._send_gang(window, now)
            return True
        if width > len(window.ranks) and not self.expects_ranks:
            reason = f"a trial needs {width} ranks at once, and the run has {len(window.ranks)}. Raise --ranks"
            self._stages.close(state, GeometryFailure(reason))
        else:
            state.put_back(tasks)
        return False

    def _send_gang(self, window: Window, now: float) -> None:
        if not (batch := window.gathering):
            return
        if batch.state.has_ended or any(rank not in window.ranks for rank in batch.gang):
            window.gathering = None
            self._stages.requeue(batch.state, list(batch.tasks.values()), batch.final)
        elif all(rank.up and not rank.batches and not rank.lent for rank in batch.gang):
            window.gathering = None
            for rank in batch.gang:
                rank.lent = True
            self.send(batch.gang[0], batch, now)

    def _send_canaries(self, window: Window, now: float) -> None:
        canary, task = window.canary, window.canary.task
        if task is None or len(window.ranks) < 2 or not window or not task.state.residency.is_prepared:
            return
        for rank in window.ranks:
            is_due = canary.is_due(rank.number, now) or (rank.suspects and not canary.is_failing(rank.number))
            is_free = rank.up and not rank.lent and len(rank.batches) < _BATCHES_PER_RANK
            if is_due and is_free and not any(batch.purpose == Purpose.CANARY for batch in rank.batches):
                batch = InFlightBatch([self._pipeline.repeat(task)], Purpose.CANARY)
                batch.suspects = rank.take_suspects()
                self.send(rank, batch, now)


def _is_available(rank: Rank, window: Window) -> bool:
    """Whether a rank may get new work. One under suspicion gets none until a canary has cleared it."""
    if window.canary.task:
        suspected = window.canary.is_failing(rank.number)
    else:  # the other ranks go on until one finds a config that works; once all have failed, all go on
        suspected = bool(rank.suspects) and not all(other.suspects for other in window.ranks)
    suspected = suspected or any(batch.suspects for batch in rank.batches)
    return rank.up and not rank.lent and not suspected and not (window.gathering and rank in window.gathering.gang)


def _choose(rank: Rank, states: Iterable[SearchState], awaits_quiet: bool, in_turn: bool) -> SearchState | None:
    """The oldest problem whose arrays the rank has; else one that no rank has; else the fullest, to steal from.

    With `in_turn`, the first two kinds count alike. With `awaits_quiet`, no final shares its cores with compilers.
    """
    unheld = fullest = None
    most = 0.0
    for state in states:
        holders = state.residency.holders
        if state in rank.refusals or (state.phase == Phase.FINAL and rank.shares_cores and awaits_quiet):
            continue
        if rank.number in holders or (in_turn and not holders):
            return state
        if not holders:
            unheld = unheld or state
        elif (backlog := (len(state.ready) or len(state.finalists)) / len(holders)) > most:
            fullest, most = state, backlog
    return unheld or (None if rank.batches else fullest)


def _batch_seconds(ranks: int, last: Iterable[SearchState] | None) -> float:
    """How long a batch should take. Once the open problems are the `last`, it shrinks with what is left."""
    seconds = _BATCH_S_PER_RANK * ranks
    if seconds > _BATCH_S and last is not None:
        left_s = sum((state.planned - state.spent) * (state.residency.trial_s or 1.0) for state in last)
        seconds = min(seconds, max(seconds / _LAST_BATCHES, left_s / (ranks * _LAST_BATCHES)))
    return max(_BATCH_S, seconds)


def _batch_size(state: SearchState, ranks: int, seconds: float) -> int:
    """How many tasks to send: enough to hide the call, and near the end few enough for the ranks to finish together."""
    trial_s, sharers = state.residency.trial_s, min(ranks, len(state.residency.holders) + 1)
    size = _FIRST_BATCH if trial_s is None else int(seconds / max(trial_s, 1e-9))
    return max(1, min(size, _LARGEST_BATCH, math.ceil(len(state.ready) / sharers)))


def _pick_gang(leader: Rank, ranks: Sequence[Rank], width: int) -> list[Rank]:
    """Picks `width` ranks on as few nodes as may be: the fullest node first, and of equals the leader's own."""
    nodes: dict[str, list[Rank]] = {leader.node: []}
    for rank in sorted(ranks, key=lambda rank: (rank.lent, len(rank.batches))):
        nodes.setdefault(rank.node, []).append(rank)
    return [rank for node in sorted(nodes.values(), key=lambda node: -min(len(node), width)) for rank in node][:width]


def _job(task: Task) -> Job:
    config = vars(task.build.space.values(task.candidate.config))
    is_default = task.candidate in task.state.problem.defaults
    return Job(task.id, task.build.name, config, task.binary, task.launches, is_default, task.workspace)
