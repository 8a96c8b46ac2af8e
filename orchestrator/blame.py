"""Decides whose fault a failure is: a config's, a geometry's, a rank's, or nobody's."""

from collections.abc import Sequence

from warptune.orchestrator.dispatching import Accusation, Flight, Purpose, Rank
from warptune.orchestrator.pipeline import Pipeline
from warptune.orchestrator.problem import Measurement, Task
from warptune.orchestrator.stages import Stages
from warptune.orchestrator.window import Window
from warptune.tasks.messages import GeometryFailure, Outcome, PostMortem

MOST_STRIKES = 3


class Blame:
    def __init__(self, pipeline: Pipeline, stages: Stages) -> None:
        self._pipeline, self._stages = pipeline, stages

    def accuse(self, rank: Rank, task: Task, outcome: Outcome, final: bool) -> None:
        """Where there are other ranks, a failure counts only once this one has passed a control."""
        accusation = Accusation(task, Measurement(outcome, rank.number, rank.account.info.host), final)
        if len(self._stages.window_of(task.problem).ranks) > 1:
            rank.accusations.append(accusation)
        else:
            self.uphold(rank, [accusation])

    def uphold(self, rank: Rank, accusations: Sequence[Accusation]) -> None:
        for task, measurement, final in accusations:
            if not task.problem.is_open:
                continue
            if final:
                self._pipeline.overturn(task, measurement)
            else:
                rank.account.trials += 1
                self._pipeline.record(task, measurement)
            self._stages.requeue(task.problem, [], final)

    def dismiss(self, accusations: Sequence[Accusation]) -> None:
        for task, _, final in accusations:
            self._stages.requeue(task.problem, [task], final)

    def settle_without_control(self, window: Window, is_quiet: bool) -> bool:
        """Upholds what no control will ever test. Returns whether there was any."""
        accusers = [rank for rank in window.ranks if rank.accusations]
        hopeless = window.control.task is None and (is_quiet or len(accusers) == len(window.ranks))
        if not accusers or not (hopeless or len(window.ranks) == 1):
            return False
        for rank in accusers:
            self.uphold(rank, rank.take_accusations())
        return True

    def investigate(self, rank: Rank, flights: Sequence[Flight], death: PostMortem) -> Task | None:
        """Returns a config that is only suspected, to be run first in the new process. Takes it out of its flight."""
        flights = [flight for flight in flights if flight.problem.is_open]
        flight = next((flight for flight in flights if death.job in flight.tasks), None)
        if flight is None or death.job is None:
            self._died_between_jobs(rank, flights, death)
            return None
        task, final = flight.tasks[death.job], flight.purpose == Purpose.FINAL
        task.problem.strikes[task.candidate] += 1
        # Alone in a new process, one death is proof. Otherwise an earlier config may have done the damage, and a
        # death without a signal may have come from outside.
        needed = MOST_STRIKES if death.doubtful else 2 if final else 1
        is_guilty = task.problem.strikes[task.candidate] >= needed and (final or death.first)
        if is_guilty or not final:
            flight.settle(task)
        if is_guilty:
            self.accuse(rank, task, Outcome(task.id, death.status, detail=death.detail), final)
        return None if is_guilty or final else task

    def _died_between_jobs(self, rank: Rank, flights: Sequence[Flight], death: PostMortem) -> None:
        problem = next((flight.problem for flight in flights if flight.problem.id == death.problem), None)
        if problem is None or death.job is not None:
            rank.strikes += 1
            return
        problem.strikes[None] += 1
        if problem.strikes[None] >= MOST_STRIKES:
            self._stages.close(problem, GeometryFailure(f"ranks keep dying while they set it up: {death.detail}"))
