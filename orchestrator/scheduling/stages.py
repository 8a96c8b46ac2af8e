"""Takes each problem from its first proposals, through its final, to its end."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from warptune.orchestrator.scheduling import finals
from warptune.orchestrator.scheduling.commands import FitModel, Forget, Prepare, SchedulerCommand
from warptune.orchestrator.scheduling.pipeline import Pipeline
from warptune.orchestrator.scheduling.ranks import InFlightBatch, Rank
from warptune.orchestrator.scheduling.state import Phase, SearchState, Task
from warptune.orchestrator.scheduling.window import Window
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.records import SHARED_CORE, SHARED_WITH_COMPILERS
from warptune.tasks.core.values import distance
from warptune.tasks.runner.messages import GeometryFailure, Outcome
from warptune.tasks.spec.dataset import RECHECK_SEED, SEARCH_SEED

_UNGUIDED_LOOKAHEAD = 1024  # candidates on their way, per problem and rank that it may have
_LOOKAHEAD = 4  # for a strategy that heeds results: each further one is proposed knowing less
_TURN_GROWTH = 12  # results, for a problem to propose one more in each turn
_LATEST_KEPT = 64

_MOST_TRANSFERS = 8
_OWN_TRIALS, _BUDGET_SHARE = 12, 4  # they come out of a --budget: a quarter of what exceeds the first dozen
_CONSIDERED = 128  # geometries on either side in the list, so that the cost is linear


class Stages:
    """Decides when each problem moves to its next phase."""

    def __init__(self, outbox: list[SchedulerCommand], pipeline: Pipeline, windows: dict[str, Window]) -> None:
        self._outbox, self._pipeline, self._windows = outbox, pipeline, windows
        self._woken: dict[SearchState, None] = {}
        self._turns: dict[Window, dict[SearchState, int]] = {}  # how many candidates each may have on their way
        self.latest: deque[SearchState] = deque(maxlen=_LATEST_KEPT)  # finished in this run

    def window_of(self, state: SearchState) -> Window:
        return self._windows[state.device_op.record.device]

    def admit(self, state: SearchState) -> None:
        """Queues a resumed problem in its window, or ends it if the db leaves nothing to do."""
        problem, is_retiming = state.problem, state.device_op.is_retiming
        state.propose([*problem.defaults, *state.finals.incumbents])
        if not is_retiming:
            state.propose([*problem.substitutes, *state.past.retries])
        if is_retiming or not problem.solvers or (not state.plan.ignores_results and state.has_tried_all):
            state.drain()
        elif not state.pending and (state.plan.ignores_results or state.spent >= (problem.budget or math.inf)):
            state.ask(1)
        if state.phase == Phase.SEARCHING:
            state.reserve(reserve_for(state))
        elif not state.pending:
            wanted = finals.finalists(state)
            if finals.is_settled(state, wanted) if wanted else not finals.withdrawal(state):
                return state.end(None if wanted else nothing_works(state))
        self.window_of(state).add(state)

    def open(self, window: Window, now: float) -> None:
        state = window.open_next(now)
        self.prepare(state, SEARCH_SEED)
        self.prepare(state, RECHECK_SEED)  # a config must pass on both before it leads
        self.wake(state)
        self.advance()

    def unpark(self, window: Window, is_full: bool) -> bool:
        """Lets parked searches end once all winners are known, or to make room. Returns whether any did."""
        parked = [state for state in window.open if state.phase == Phase.PARKED]
        if window.next:
            parked = parked[: (len(parked) + 1) // 2] if is_full else []
        elif any(state.reserved and state.phase != Phase.PARKED for state in window.open):
            parked = []
        for state in parked:
            state.unpark(others_winners(state))
            self.wake(state)
        return bool(parked)

    def prepare(self, state: SearchState, seed: int) -> None:
        if seed not in state.residency.datasets:
            state.residency.on_requested(seed)
            self._outbox.append(Prepare(state.problem, seed))

    def wake(self, state: SearchState) -> None:
        """Has the next `advance` look at a problem to which something has happened."""
        self._woken[state] = None

    def advance(self) -> None:
        while True:
            for window in self._windows.values():
                self._deal_turns(window)
            if not self._woken:
                return
            self._advance_woken()

    def _deal_turns(self, window: Window) -> None:
        """Lets only the model-guided searches with the fewest results propose, and just enough to keep all busy.

        So the geometries move on together, and each pick is made knowing nearly all that came before it.
        """
        searching = [state for state in window.open if state.phase == Phase.SEARCHING and state.plan.takes_turns]
        before, workers = self._turns.get(window, {}), self._workers(window, searching)
        due = heapq.nsmallest(workers + 1, searching, key=lambda s: (not s.residency.is_prepared, s.spent))
        self._turns[window] = turns = {}
        for state in due:
            turns[state] = max(math.ceil(workers / len(due)), 1 + state.spent // _TURN_GROWTH if searching[1:] else 1)
            if state.problem.budget is not None:  # idle compilers are no reason to spend it before there is a model
                turns[state] = min(turns[state], max(_LOOKAHEAD, state.spent, 2 * len(window.ranks) // len(due)))
            if turns[state] > before.get(state, 0):
                self.wake(state)

    def _workers(self, window: Window, states: Sequence[SearchState]) -> int:
        """How many candidates keep the ranks and the compilers busy."""
        ranks = max(1, len(window.ranks))
        compiles = any(state.device_op.builds[n].is_compiled for state in states for n in state.problem.solvers)
        return ranks + max(ranks, self._pipeline.compilers * compiles)

    def _advance_woken(self) -> None:
        while self._woken:
            state = next(iter(self._woken))
            del self._woken[state]
            if any(state.results[task.candidate].time_us is None for task in state.finalists):
                state.cancel_final()
            if state.is_before_final:
                try:
                    self._search(state)
                except SpecError as error:
                    self.close(state, GeometryFailure(str(error), bad_spec=True))

    def requeue(self, state: SearchState, tasks: Sequence[Task], final: bool) -> None:
        """Puts back tasks that got no result. A final is held again from the start."""
        if final and state.phase == Phase.FINAL:
            state.cancel_final()
        elif state.is_before_final:
            state.put_back(tasks)
        self.wake(state)

    def conclude(self, rank: Rank, batch: InFlightBatch, outcomes: Sequence[Outcome]) -> None:
        """Stores a final's verdict and ends its problem, unless what it has shown calls for other finalists."""
        if inexact := list(filter(batch.state.is_inexact, outcomes)):
            for outcome in inexact:  # the final is held again when its batch is complete
                self._pipeline.overturn(batch.tasks[outcome.job], rank.sign(outcome))
            return
        timed = {batch.tasks[one.job].candidate: one for one in outcomes}
        if exposed := [one for candidate, one in timed.items() if finals.is_exposed(batch.state, candidate, one)]:
            for outcome in exposed:
                self._pipeline.overturn(batch.tasks[outcome.job], rank.sign(outcome))
            is_pressed = self.window_of(batch.state).time.is_pressed(batch.state)
            if not timed.keys() >= set(finals.finalists(batch.state, is_pressed)):
                return
        final = finals.decide(batch.state, timed)
        if rank.shares_cores and self._pipeline.compilers and any(b.is_compiled for b in batch.state.device_op.builds):
            final = replace(final, throttle=final.throttle.replace(SHARED_CORE, SHARED_WITH_COMPILERS))
        self._outbox.append(replace(final, rank=rank.number, host=rank.info.host))
        rank.finals += 1
        batch.state.accept_final(final)
        self.window_of(batch.state).time.saw_final(batch.seconds)
        self.close(batch.state)

    def close(self, state: SearchState, failure: GeometryFailure | None = None, out_of_time: bool = False) -> None:
        window = self.window_of(state)
        window.close(state)
        state.end(failure, out_of_time)
        self.latest.append(state)
        if not window.canary.uses(state):
            self._outbox.append(Forget(state.problem))

    def _search(self, state: SearchState) -> None:
        if state.before_edit:
            self._pipeline.top_up(state, 0)
            if state.compiling:
                return
            state.settle_edit()
        lookahead = self._lookahead(state)
        self._pipeline.top_up(state, lookahead)
        while job := state.plan.next_model_job():
            self._outbox.append(FitModel(state.plan, job))
        if state.pending or (state.phase == Phase.SEARCHING and (not lookahead or state.plan.model_jobs)):
            return
        if state.reserved:
            return state.park()
        wanted = finals.finalists(state, self.window_of(state).time.is_pressed(state))
        if not wanted:
            self._outbox += filter(None, [finals.withdrawal(state)])
            self.close(state, nothing_works(state))
        elif finals.is_settled(state, wanted):
            self.close(state)
        elif final := finals.carried_over(state, wanted):
            self._outbox.append(final)
            self.close(state)
        else:
            state.begin_final([self._pipeline.start(state, candidate) for candidate in wanted])
            self.wake(state)

    def _lookahead(self, state: SearchState) -> int:
        """How many candidates a problem may have on their way. None while it is paused, or waits for its turn."""
        window = self.window_of(state)
        if state in window.time.paused:
            return 0
        if state.plan.takes_turns:
            return self._turns[window].get(state, 0)
        if state.plan.ignores_results:
            return _UNGUIDED_LOOKAHEAD * max(1, len(window.ranks) // len(window.open))
        return max(_LOOKAHEAD, math.ceil((self._workers(window, [state]) + len(window.ranks)) / window.most_open))


def nothing_works(state: SearchState) -> GeometryFailure:
    """Says why a problem has no working config."""
    if not state.problem.solvers:
        device_op = state.device_op
        refusers: dict[str, list[str]] = {}
        for build in device_op.builds[: device_op.chosen]:
            refusers.setdefault(build.solver.refusal(device_op.device, state.problem.g), []).append(build.name)
        reasons = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in refusers.items() if reason)
        return GeometryFailure(f"no solver applies to it ({reasons})")
    if not state.results:
        return GeometryFailure("`valid` allows no config for it")
    if errors := [result.error or 0.0 for result in state.results.values() if state.is_inexact(result)]:
        return GeometryFailure(f"no config is within --max-error: the least error is {min(errors):.2g}")
    statuses = sorted({result.status for result in state.results.values() if result.time_us is None})
    return GeometryFailure(f"all {len(state.results):,} configs failed ({', '.join(statuses) or 'wrong_result'})")


def reserve_for(state: SearchState) -> int:
    """How many trials a model-guided search keeps back, to try the other geometries' winners at its end."""
    if state.plan.ignores_results or len(state.plan.states) < 2:
        return 0
    budget = state.problem.budget
    return _MOST_TRANSFERS if budget is None else min(_MOST_TRANSFERS, max(0, budget - _OWN_TRIALS) // _BUDGET_SHARE)


def others_winners(state: SearchState) -> list[Candidate]:
    """The other geometries' winners that a problem has not tried, the nearest geometries' first.

    Trying them finds what an early finisher could not know, and gives `publish` the times that its rules are fitted to.
    """
    problem = state.problem
    nearest: dict[Candidate, float] = {}
    for other in state.plan.states[max(0, problem.number - _CONSIDERED) : problem.number + _CONSIDERED]:
        if other.best and other.best.solver in problem.solvers and not state.is_tried(other.best):
            gap = distance(problem.geometry, other.problem.geometry)
            nearest[other.best] = min(gap, nearest.get(other.best, gap))
    room = state.reserved if problem.budget is None else min(state.reserved, problem.budget - state.spent)
    return heapq.nsmallest(room, filter(problem.is_valid, nearest), key=nearest.__getitem__)
