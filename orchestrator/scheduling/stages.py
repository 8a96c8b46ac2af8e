"""Takes each problem from its first proposals, through its final, to its end."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from warptune.orchestrator.problem import DeviceOperation, Problem, Stage, Task
from warptune.orchestrator.scheduling import contest, crossing
from warptune.orchestrator.scheduling.commands import Command, FitModel, Forget, Prepare
from warptune.orchestrator.scheduling.dispatching import InFlightBatch, Rank
from warptune.orchestrator.scheduling.pipeline import Pipeline
from warptune.orchestrator.scheduling.window import Window
from warptune.tasks.dataset import RECHECK_SEED, SEARCH_SEED
from warptune.tasks.errors import SpecError
from warptune.tasks.messages import GeometryFailure, Outcome

_UNGUIDED_LOOKAHEAD = 1024  # candidates on their way, per problem and rank that it may have
_GUIDED_LOOKAHEAD = 4  # each further one is proposed knowing less
_LATEST_KEPT = 64


class Stages:
    def __init__(self, outbox: list[Command], pipeline: Pipeline, windows: dict[str, Window]) -> None:
        self._outbox, self._pipeline, self._windows = outbox, pipeline, windows
        self._moved: dict[Problem, None] = {}
        self.latest: deque[Problem] = deque(maxlen=_LATEST_KEPT)  # finished in this run

    def window_of(self, problem: Problem) -> Window:
        return self._windows[problem.device_op.record.device]

    def admit(self, problem: Problem) -> None:
        """Once it has recalled what the db knows. If that leaves nothing to do, it ends here."""
        if problem.stage == Stage.DONE:
            return
        problem.propose([*problem.defaults, *problem.incumbents])
        if not problem.device_op.is_retiming:
            problem.propose([*problem.substitutes, *filter(problem.is_worth_retrying, problem.lacked_memory)])
        if problem.device_op.is_retiming or not problem.solvers:
            problem.exhausted = True
        elif not problem.pending and (
            problem.device_op.ignores_results or problem.spent >= (problem.budget or math.inf)
        ):
            self._pipeline.ask(problem, 1)
        problem.reserved = 0 if problem.exhausted else crossing.reserve_for(problem)
        if problem.exhausted and not problem.pending:
            wanted = contest.finalists(problem)
            if contest.is_settled(problem, wanted) if wanted else not contest.withdrawal(problem):
                return problem.end(None if wanted else nothing_works(problem))
        self.window_of(problem).add(problem)

    def open(self, window: Window, now: float) -> None:
        problem = window.open_next(now)
        self.prepare(problem, SEARCH_SEED)
        self.move(problem)
        self.advance()

    def unpark(self, window: Window, is_full: bool) -> bool:
        """Lets searches end once all winners are known, or to make room. Returns whether any did."""
        parked = [problem for problem in window.open if problem.parked]
        if window.next:
            parked = parked[: (len(parked) + 1) // 2] if is_full else []
        elif any(problem.reserved and not problem.parked for problem in window.open):
            parked = []
        for problem in parked:
            problem.propose(crossing.others_winners(problem))
            problem.parked, problem.reserved = False, 0
            problem.exhausted = problem.budget is None  # the strategy gets what is left of a budget
            self.move(problem)
        return bool(parked)

    def prepare(self, problem: Problem, seed: int) -> None:
        if seed not in problem.datasets:
            problem.datasets[seed] = False
            self._outbox.append(Prepare(problem, seed))

    def move(self, problem: Problem) -> None:
        """Something has happened to it, so the next `advance` looks at it."""
        self._moved[problem] = None

    def advance(self) -> None:
        while self._moved:
            problem = next(iter(self._moved))
            del self._moved[problem]
            if problem.stage == Stage.FINAL and any(map(_has_failed, problem.finalists)):
                problem.stage, problem.finalists = Stage.SEARCHING, []
            if problem.stage == Stage.SEARCHING:
                try:
                    self._search(problem)
                except SpecError as error:
                    self.close(problem, GeometryFailure(str(error), bad_spec=True))

    def requeue(self, problem: Problem, tasks: Sequence[Task], final: bool) -> None:
        """A final is held again from the start, with whoever leads then."""
        if final and problem.stage == Stage.FINAL:
            problem.stage = Stage.SEARCHING
        elif problem.stage == Stage.SEARCHING:
            problem.ready.extendleft(reversed(tasks))
        self.move(problem)

    def conclude(self, rank: Rank, batch: InFlightBatch, outcomes: Sequence[Outcome]) -> None:
        problem = batch.problem
        final = contest.decide(problem, {batch.tasks[one.job].candidate: one for one in outcomes})
        self._outbox.append(replace(final, rank=rank.number, host=rank.account.info.host))
        rank.account.finals += 1
        winner = final.contestants[final.winner]
        problem.best, problem.best_us = problem.device_op.candidate(winner.solver, winner.config), winner.time_us
        problem.default_us = None if final.default is None else final.contestants[final.default].time_us
        self.window_of(problem).saw_final(batch.seconds)
        self.close(problem)

    def close(self, problem: Problem, failure: GeometryFailure | None = None) -> None:
        window = self.window_of(problem)
        window.close(problem)
        problem.end(failure)
        self.latest.append(problem)
        if not window.control.uses(problem):
            self._outbox.append(Forget(problem))

    def _search(self, problem: Problem) -> None:
        device_op = problem.device_op
        if problem.before_edit:
            self._pipeline.top_up(problem, 0)
            if problem.compiling:
                return
            if not problem.pending and not problem.cut_short:
                # The edit left the defaults' and the winner's binaries as they were, so the old search is replayed.
                problem.propose(problem.before_edit)
                problem.exhausted, problem.reserved = True, 0
            problem.before_edit = []
        self._pipeline.top_up(problem, 0 if problem.paused else self._lookahead(problem))
        self._start_model_jobs(device_op)
        if problem.exhausted and problem.pending:
            self.prepare(problem, RECHECK_SEED)
        if problem.pending or (not problem.exhausted and (problem.paused or device_op.model_jobs)):
            return
        if problem.reserved:
            problem.parked = True
            return
        wanted = contest.finalists(problem, self.window_of(problem).is_pressed(problem))
        if not wanted:
            self._outbox += filter(None, [contest.withdrawal(problem)])
            self.close(problem, nothing_works(problem))
        elif contest.is_settled(problem, wanted):
            self.close(problem)
        elif final := contest.carried_over(problem, wanted):
            self._outbox.append(final)
            self.close(problem)
        else:
            self.prepare(problem, RECHECK_SEED)
            problem.stage, problem.exhausted = Stage.FINAL, True
            problem.finalists = [self._pipeline.enter_final(problem, candidate) for candidate in wanted]
            self.move(problem)

    def _lookahead(self, problem: Problem) -> int:
        window = self.window_of(problem)
        if problem.device_op.ignores_results:
            return _UNGUIDED_LOOKAHEAD * max(1, len(window.ranks) // len(window.open))
        compilers = self._pipeline.compilers * any(
            problem.device_op.builds[solver].is_compiled for solver in problem.solvers
        )
        return max(_GUIDED_LOOKAHEAD, math.ceil((compilers + 2 * len(window.ranks)) / window.most_open))

    def _start_model_jobs(self, device_op: DeviceOperation) -> None:
        while device_op.modeller and (job := device_op.modeller.next_job()):
            device_op.model_jobs += 1
            self._outbox.append(FitModel(device_op, job))


def _has_failed(task: Task) -> bool:
    return task.problem.results[task.candidate].time_us is None


def nothing_works(problem: Problem) -> GeometryFailure:
    if not problem.solvers:
        device_op = problem.device_op
        refusers: dict[str, list[str]] = {}
        for build in device_op.builds[: device_op.chosen]:
            refusers.setdefault(build.solver.refusal(device_op.device, problem.g), []).append(build.name)
        reasons = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in refusers.items() if reason)
        return GeometryFailure(f"no solver applies to it ({reasons})")
    if not problem.results:
        return GeometryFailure("`valid` allows no config for it")
    statuses = sorted({result.status for result in problem.results.values() if result.time_us is None})
    return GeometryFailure(f"all {len(problem.results):,} configs failed ({', '.join(statuses) or 'wrong_result'})")
