"""Decides whose fault a failure is: a config's, a geometry's, a rank's, or nobody's."""

from collections.abc import Sequence

from warptune.orchestrator.problem import Measurement, Task
from warptune.orchestrator.scheduling.dispatching import InFlightBatch, Purpose, Rank, SuspectedFailure
from warptune.orchestrator.scheduling.pipeline import Pipeline
from warptune.orchestrator.scheduling.stages import Stages
from warptune.orchestrator.scheduling.window import Window
from warptune.tasks.messages import GeometryFailure, Outcome, PostMortem

MOST_STRIKES = 3
_HOPELESS_STRIKES = 6  # it keeps dying in company, and never when that is looked into
_MOST_HELD = 64


class Blame:
    def __init__(self, pipeline: Pipeline, stages: Stages) -> None:
        self._pipeline, self._stages = pipeline, stages

    def suspect_config(self, rank: Rank, task: Task, outcome: Outcome, final: bool) -> None:
        """Where there are other ranks, a failure counts only once this one has passed a control."""
        suspected = SuspectedFailure(task, Measurement(outcome, rank.number, rank.account.info.host), final)
        if len(self._stages.window_of(task.problem).ranks) > 1:
            rank.suspects.append(suspected)
        else:
            self.uphold(rank, [suspected])

    def uphold(self, rank: Rank, suspects: Sequence[SuspectedFailure]) -> None:
        for task, measurement, final in suspects:
            if not task.problem.is_open:
                continue
            if final:
                self._pipeline.overturn(task, measurement)
            else:
                rank.account.trials += 1
                self._pipeline.record(task, measurement)
            self._stages.requeue(task.problem, [], final)

    def dismiss(self, suspects: Sequence[SuspectedFailure]) -> None:
        for task, _, final in suspects:
            self._stages.requeue(task.problem, [task], final)

    def settle_without_control(self, window: Window, is_quiet: bool) -> bool:
        """Upholds what no control is going to test. Returns whether there was any."""
        holders = [rank for rank in window.ranks if rank.suspects]
        fails_everywhere = all(len(rank.suspects) >= _MOST_HELD for rank in window.ranks)
        hopeless = window.control.task is None and (is_quiet or fails_everywhere)
        if not holders or not (hopeless or len(window.ranks) == 1):
            return False
        for rank in holders:
            self.uphold(rank, rank.take_suspects())
        return True

    def investigate(self, rank: Rank, batches: Sequence[InFlightBatch], death: PostMortem) -> list[InFlightBatch]:
        """Takes out of `batches` what is guilty or suspected. Returns what the new process must run first."""
        batches = [batch for batch in batches if batch.problem.is_open]
        batch = next((batch for batch in batches if death.job in batch.tasks), None)
        if batch is None or death.job is None:
            self._died_between_jobs(rank, batches, death)
            return []
        task, problem = batch.tasks[death.job], batch.problem
        problem.strikes[task.candidate] += 1
        if death.doubtful and problem.strikes[task.candidate] < MOST_STRIKES:
            is_guilty = False  # it may have been killed from outside
        elif batch.purpose == Purpose.PROBE:
            is_guilty = True
        else:
            # Unless it was alone in a new process, an earlier config may have done the damage.
            is_guilty = death.first or problem.strikes[task.candidate] >= _HOPELESS_STRIKES
        if not is_guilty and (task.width > 1 or batch.purpose == Purpose.PROBE):
            return []
        finalists = list(batch.tasks.values())
        for other in batches if batch.purpose == Purpose.PROBE else [batch]:
            if other.purpose == batch.purpose:
                other.settle(task)
        if is_guilty:
            culprit = finalists[0] if batch.purpose == Purpose.PROBE else task
            victim = "" if culprit is task else f"after it had run, {problem.device_op.describe(task.candidate)} died: "
            self.suspect_config(
                rank, culprit, Outcome(culprit.id, death.status, detail=victim + death.detail), batch.final
            )
            return []
        return (
            self._probes(task, finalists) if batch.final else [InFlightBatch(problem, {task.id: task}, Purpose.SEARCH)]
        )

    def _probes(self, suspect: Task, finalists: Sequence[Task]) -> list[InFlightBatch]:
        """The suspect alone, then behind each of the others. If one of these dies, its first config is guilty."""
        groups = [[suspect], *([other, suspect] for other in finalists if other is not suspect)]
        copies = [list(map(self._pipeline.repeat, group)) for group in groups]
        return [InFlightBatch(suspect.problem, {task.id: task for task in group}, Purpose.PROBE) for group in copies]

    def _died_between_jobs(self, rank: Rank, batches: Sequence[InFlightBatch], death: PostMortem) -> None:
        problem = next((batch.problem for batch in batches if batch.problem.id == death.problem), None)
        if problem is None or death.job is not None:
            rank.strikes += 1
            return
        problem.strikes[None] += 1
        if problem.strikes[None] >= MOST_STRIKES:
            self._stages.close(problem, GeometryFailure(f"ranks keep dying while they set it up: {death.detail}"))
