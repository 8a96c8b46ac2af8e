"""Decides whose fault a failure is: a config's, a geometry's, a rank's, or nobody's."""

from collections import Counter
from collections.abc import Sequence

from warptune.orchestrator.scheduling.pipeline import Pipeline
from warptune.orchestrator.scheduling.ranks import InFlightBatch, Purpose, Rank, SuspectedFailure
from warptune.orchestrator.scheduling.stages import Stages
from warptune.orchestrator.scheduling.state import SearchState, Task
from warptune.orchestrator.scheduling.window import Window
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.runner.messages import GeometryFailure, Outcome, PostMortem

MOST_STRIKES = 3
_HOPELESS_STRIKES = 6  # it keeps dying in company, and never when that is looked into
_MOST_HELD = 64


class FaultAttribution:
    """Holds failures until the rank has passed a canary, and reruns what a dead rank was doing."""

    def __init__(self, pipeline: Pipeline, stages: Stages) -> None:
        self._pipeline, self._stages = pipeline, stages
        self._strikes: Counter[tuple[SearchState, Candidate | None]] = Counter()  # deaths; None for those in set-up
        self._disproved: set[tuple[Rank, SearchState]] = set()  # refusals

    def clear_strikes(self, state: SearchState, candidate: Candidate | None) -> None:
        self._strikes.pop((state, candidate), None)

    def suspect(self, rank: Rank, task: Task, outcome: Outcome, final: bool) -> None:
        """Takes a config's failure. Where there are other ranks, it counts only once this one has passed a canary."""
        failure = SuspectedFailure(task, rank.sign(outcome), final)
        if len(self._stages.window_of(task.state).ranks) > 1:
            rank.suspects.append(failure)
        else:
            self.confirm(rank, [failure])

    def confirm(self, rank: Rank, suspects: Sequence[SuspectedFailure]) -> None:
        """Stores failures as their configs' fault."""
        for task, outcome, final in suspects:
            if task.state.has_ended:
                continue
            if final:
                self._pipeline.overturn(task, outcome)
            else:
                rank.trials += 1
                self._pipeline.record(task, outcome)
            self._stages.requeue(task.state, [], final)

    def dismiss(self, suspects: Sequence[SuspectedFailure]) -> None:
        """Has failed configs tried again."""
        for task, _, final in suspects:
            self._stages.requeue(task.state, [task], final)

    def refuse(self, rank: Rank, state: SearchState, failure: GeometryFailure) -> None:
        """Takes a rank's word that it cannot measure a geometry, which is left to the others."""
        rank.refusals[state] = failure
        if rank.number in state.residency.holders:
            state.residency.holders.remove(rank.number)
            rank.releases.append(state.problem.id)

    def disprove_refusals(self, rank: Rank, state: SearchState) -> list[tuple[Rank, str]]:
        """Notes that a rank has measured a geometry. Returns the ranks that keep refusing such, each with a reason."""
        rank.false_refusals, sick = 0, []
        for other in self._stages.window_of(state).ranks:
            if other is not rank and (failure := other.refusals.get(state)) and (other, state) not in self._disproved:
                self._disproved.add((other, state))
                other.false_refusals += 1
                if other.false_refusals >= MOST_STRIKES:
                    cause = failure.reason.partition("\n")[0]
                    sick.append((other, f"it was set aside, since geometries that others measure fail on it ({cause})"))
        return sick

    def confirm_refusals(self, window: Window) -> bool:
        """Ends the geometries that every rank has refused. Returns whether there were any."""
        first = window.ranks[0].refusals if window.ranks else {}
        for state in [state for state in first if state.has_ended]:
            del first[state]
        refused = [state for state in first if all(state in rank.refusals for rank in window.ranks)]
        for state in refused:
            self.fail(state, first.pop(state))
        return bool(refused)

    def fail(self, state: SearchState, failure: GeometryFailure) -> None:
        if not state.has_ended:
            self._stages.close(state, failure)
        if (canary := self._stages.window_of(state).canary).uses(state):
            canary.drop()

    def confirm_without_canary(self, window: Window) -> bool:
        """Confirms the failures that no canary is going to test. Returns whether there were any."""
        if not (holders := [rank for rank in window.ranks if rank.suspects]):
            return False
        fails_everywhere = all(len(rank.suspects) >= _MOST_HELD for rank in window.ranks)
        if len(window.ranks) > 1 and (window.canary.task or not (fails_everywhere or _is_quiet(window))):
            return False
        for rank in holders:
            self.confirm(rank, rank.take_suspects())
        return True

    def investigate(self, rank: Rank, batches: Sequence[InFlightBatch], death: PostMortem) -> list[InFlightBatch]:
        """Takes out of a dead rank's `batches` what is guilty or suspected. Returns what its successor runs first."""
        batches = [batch for batch in batches if not batch.state.has_ended]
        batch = next((batch for batch in batches if death.job in batch.tasks), None)
        if batch is None or death.job is None:
            self._died_between_jobs(rank, batches, death)
            return []
        task, state, is_probe = batch.tasks[death.job], batch.state, batch.purpose == Purpose.PROBE
        self._strikes[state, task.candidate] += 1
        strikes = self._strikes[state, task.candidate]
        # Unless it was alone in a new process, an earlier config may have done the damage.
        is_guilty = is_probe or death.first or strikes >= _HOPELESS_STRIKES
        if death.doubtful and strikes < MOST_STRIKES:
            is_guilty = False  # it may have been killed from outside
        if not is_guilty and (task.width > 1 or is_probe):
            return []
        finalists = list(batch.tasks.values())
        for other in batches if is_probe else [batch]:
            if other.purpose == batch.purpose:
                other.remove(task)
        if not is_guilty:
            return self._probes(task, finalists) if batch.final else [InFlightBatch([task], Purpose.SEARCH)]
        culprit = finalists[0] if is_probe else task
        victim = "" if culprit is task else f"after it had run, {state.device_op.describe(task.candidate)} died: "
        self.suspect(rank, culprit, Outcome(culprit.id, death.status, detail=victim + death.detail), batch.final)
        return []

    def _probes(self, suspect: Task, finalists: Sequence[Task]) -> list[InFlightBatch]:
        """Batches of the suspect alone, then behind each other finalist. If one dies, its first config is guilty."""
        groups = [[suspect], *([other, suspect] for other in finalists if other is not suspect)]
        return [InFlightBatch(list(map(self._pipeline.repeat, group)), Purpose.PROBE) for group in groups]

    def _died_between_jobs(self, rank: Rank, batches: Sequence[InFlightBatch], death: PostMortem) -> None:
        state = next((batch.state for batch in batches if batch.state.problem.id == death.problem), None)
        if state is None or death.job is not None:
            rank.strikes += 1
            return
        self._strikes[state, None] += 1
        if self._strikes[state, None] >= MOST_STRIKES:
            self.refuse(rank, state, GeometryFailure(f"ranks keep dying while they set it up: {death.detail}"))


def _is_quiet(window: Window) -> bool:
    """Whether no event is on its way."""
    waits = (s.compiling or s.plan.model_jobs or not all(s.residency.datasets.values()) for s in window.open)
    return not any(waits) and all(rank.up and not rank.batches for rank in window.ranks)
