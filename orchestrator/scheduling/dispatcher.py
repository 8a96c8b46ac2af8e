"""Hands a device's ready work to its ranks."""

from warptune.orchestrator.problem import Problem, Stage
from warptune.orchestrator.scheduling import dispatching
from warptune.orchestrator.scheduling.commands import Command, Dispatch
from warptune.orchestrator.scheduling.dispatching import BATCHES_PER_RANK, InFlightBatch, Purpose, Rank
from warptune.orchestrator.scheduling.pipeline import Pipeline
from warptune.orchestrator.scheduling.stages import Stages
from warptune.orchestrator.scheduling.window import Window
from warptune.tasks.dataset import SEARCH_SEED
from warptune.tasks.messages import GeometryFailure


class Dispatcher:
    def __init__(self, outbox: list[Command], pipeline: Pipeline, stages: Stages) -> None:
        self._outbox, self._pipeline, self._stages = outbox, pipeline, stages
        # A batch that waits for all of its ranks to be idle. A device has one at a time, so two cannot deadlock.
        self._gatherings: dict[Window, InFlightBatch] = {}
        self._batch_s = 0.0
        self.expects_ranks = False  # some are still starting

    def dispatch(self, window: Window, now: float) -> bool:
        """Returns whether some rank is left without work."""
        self._send_controls(window, now)
        self._send_gang(window, now)
        room = self._pipeline.compile_room
        offered = {problem: None for problem in window.queue() if dispatching.has_work(problem, now, room)}
        self._batch_s = dispatching.batch_seconds(len(window.ranks), None if window.next else window.open)
        awaits_quiet = bool(self._pipeline.waiting) and not window.is_late
        for batches in range(BATCHES_PER_RANK):
            for rank in window.ranks if offered else ():
                if len(rank.batches) != batches or not _is_available(rank, window):
                    continue
                problem = dispatching.choose(rank, offered, awaits_quiet, window.is_timed)
                if problem and not (
                    self._take(window, rank, problem, now) and dispatching.has_work(problem, now, room)
                ):
                    del offered[problem]
        return any(len(rank.batches) < BATCHES_PER_RANK and _is_available(rank, window) for rank in window.ranks)

    def land(self, batch: InFlightBatch) -> None:
        """Frees a finished or abandoned batch's ranks, and puts back what it did not do."""
        for peer in batch.peers:
            peer.lent = False
        if batch.tasks and batch.purpose != Purpose.CONTROL:
            self._stages.requeue(batch.problem, list(batch.tasks.values()), batch.final)

    def is_quiet(self, window: Window) -> bool:
        """Whether no event is on its way."""
        waits = (p.compiling or p.device_op.model_jobs or not all(p.datasets.values()) for p in window.open)
        return not any(waits) and all(rank.up and not rank.batches for rank in window.ranks)

    def _take(self, window: Window, rank: Rank, problem: Problem, now: float) -> bool:
        """False if the problem must wait."""
        purpose = Purpose.FINAL if problem.stage == Stage.FINAL else Purpose.SEARCH
        tasks = dispatching.take_batch(problem, len(window.ranks), self._batch_s)
        width = max(task.width for task in tasks)
        if width == 1:
            self.send(rank, InFlightBatch(problem, {task.id: task for task in tasks}, purpose), now)
            return True
        if width <= len(window.ranks) and window not in self._gatherings:
            gang = dispatching.pick_gang(rank, window.ranks, width)
            self._gatherings[window] = InFlightBatch(problem, {task.id: task for task in tasks}, purpose, gang)
            self._send_gang(window, now)
            return True
        if width > len(window.ranks) and not self.expects_ranks:
            reason = f"a trial needs {width} ranks at once, and the run has {len(window.ranks)}. Raise --ranks"
            self._stages.close(problem, GeometryFailure(reason))
        elif purpose == Purpose.FINAL:
            problem.finalists = tasks
        else:
            problem.ready.extendleft(reversed(tasks))
        return False

    def _send_gang(self, window: Window, now: float) -> None:
        batch = self._gatherings.get(window)
        if batch is None:
            return
        gang = batch.peers
        is_possible = batch.problem.is_open and all(rank in window.ranks for rank in gang)
        window.gathering = set(gang) if is_possible else set()
        if not is_possible:
            del self._gatherings[window]
            self._stages.requeue(batch.problem, list(batch.tasks.values()), batch.final)
        elif all(rank.up and not rank.batches and not rank.lent for rank in gang):
            del self._gatherings[window]
            window.gathering = set()
            for rank in gang:
                rank.lent = True
            self.send(gang[0], batch, now)

    def _send_controls(self, window: Window, now: float) -> None:
        task = window.control.task
        if task is None or len(window.ranks) < 2 or not window or not task.problem.datasets.get(SEARCH_SEED):
            return
        for rank in window.ranks:
            is_due = window.control.is_due(rank.number, now) or (
                rank.suspects and not window.control.is_failing(rank.number)
            )
            is_free = rank.up and not rank.lent and len(rank.batches) < BATCHES_PER_RANK
            if is_due and is_free and not any(batch.purpose == Purpose.CONTROL for batch in rank.batches):
                copy = self._pipeline.repeat(task)
                self.send(
                    rank, InFlightBatch(task.problem, {copy.id: copy}, Purpose.CONTROL, (), rank.take_suspects()), now
                )

    def send(self, rank: Rank, batch: InFlightBatch, now: float) -> None:
        batch.problem.dispatched_at = now
        peers = tuple(peer.number for peer in batch.peers)
        self._outbox.append(
            Dispatch(
                rank.number, dispatching.board(rank, batch, len(self._stages.window_of(batch.problem).ranks)), peers
            )
        )


def _is_first_to_fail(rank: Rank, window: Window) -> bool:
    """With no control yet, the other ranks go on until one finds a config that works. Once all have failed, all do."""
    return bool(rank.suspects) and not all(other.suspects for other in window.ranks)


def _is_available(rank: Rank, window: Window) -> bool:
    """A rank under suspicion gets nothing new until a control has cleared it."""
    suspected = window.control.is_failing(rank.number) if window.control.task else _is_first_to_fail(rank, window)
    suspected = suspected or any(batch.suspects for batch in rank.batches)
    return rank.up and not rank.lent and not suspected and rank not in window.gathering
