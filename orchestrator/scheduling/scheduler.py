"""The scheduler: a state machine with no Ray, no clock and no I/O."""

from collections.abc import Iterator, Sequence

from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.model.results import OUT_OF_TIME
from warptune.orchestrator.scheduling.commands import Compile, Retire, SchedulerCommand
from warptune.orchestrator.scheduling.dispatch import BatchDispatcher
from warptune.orchestrator.scheduling.faults import MOST_STRIKES, FaultAttribution
from warptune.orchestrator.scheduling.pipeline import Ledger, Pipeline
from warptune.orchestrator.scheduling.ranks import InFlightBatch, Purpose, Rank
from warptune.orchestrator.scheduling.stages import Stages
from warptune.orchestrator.scheduling.state import SearchPlan, SearchState
from warptune.orchestrator.scheduling.time_budget import TimeBudget
from warptune.orchestrator.scheduling.window import Window
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.builder.compile import Kernels
from warptune.tasks.core.records import Status
from warptune.tasks.runner.messages import GeometryFailure, Outcome, PostMortem, RankInfo, Report

_MOST_LOST_DATASETS = 8
_LEAST_COST_S = 1e-3
_COST_UNDER_A_BUDGET = 0.03  # an exponent
_NEVER_OPENED = GeometryFailure(f"{OUT_OF_TIME} before its turn")


class Scheduler:
    """A shell reports events through the `on_` methods, and carries out the commands that `step` returns."""

    def __init__(self, timeout_s: float, deadline: float | None = None, min_ranks: int = 1) -> None:
        """Takes the limit on one run of a kernel, and the end of --time on the clock that `step` is given."""
        self.deadline, self.ledger = deadline, Ledger()
        self.min_ranks = min_ranks  # with fewer, no work is handed out
        self.released = 0  # ranks
        self.plans: list[SearchPlan] = []
        self.states: dict[Problem, SearchState] = {}
        self.ranks: dict[int, Rank] = {}
        self.windows: dict[str, Window] = {}  # by device
        self._outbox: list[SchedulerCommand] = []
        self._pipeline = Pipeline(self._outbox, self.ledger, timeout_s)
        self._stages = Stages(self._outbox, self._pipeline, self.windows)
        self._dispatcher = BatchDispatcher(self._outbox, self._pipeline, self._stages)
        self._faults = FaultAttribution(self._pipeline, self._stages)
        self._host_bytes = 1 << 62
        self._now = 0.0

    @property
    def is_finished(self) -> bool:
        return not any(self.windows.values()) and not self._outbox

    @property
    def compilers(self) -> int:
        return self._pipeline.compilers

    @property
    def rank_count(self) -> int:
        return sum(len(window.ranks) for window in self.windows.values())

    @property
    def is_short_of_ranks(self) -> bool:
        return self.rank_count < max(1, self.min_ranks - self.released)

    @property
    def wants_ranks(self) -> bool:
        """Whether one more rank could get work."""
        return self.is_short_of_ranks or any(len(one.ranks) < one.ranks_needed for one in self.windows.values())

    def can_spare(self, numbers: Sequence[int]) -> bool:
        """Whether the run would end as soon without these ranks, or with none given, without more compilers."""
        if not numbers or self.is_short_of_ranks or not self.ranks.keys() >= set(numbers):
            return not self.wants_ranks and not numbers
        for window in self.windows.values():
            leaving = [rank for rank in window.ranks if rank.number in numbers]
            is_idle = all(rank.up and not rank.batches for rank in leaving)
            if leaving and not (is_idle and len(window.ranks) - len(leaving) >= window.ranks_needed):
                return False
        return True

    def release(self, number: int) -> None:
        """Lets a rank go that `can_spare` has approved."""
        self.released += 1
        self._remove(self.ranks[number])

    def recent(self) -> Iterator[SearchState]:
        """The open problems, then the last to finish, newest first."""
        yield from (state for window in self.windows.values() for state in window.open)
        yield from reversed(self._stages.latest)

    def cost_s(self, state: SearchState, candidate: Candidate | None) -> float:
        """What a trial adds to the run's time; a typical one's if None. Under a budget of trials it counts for less."""
        problem, ranks = state.problem, len(self._stages.window_of(state).ranks)
        solver, config = candidate or (problem.solvers[0], -1)
        seconds = max(_LEAST_COST_S, (state.residency.trial_s or 0.0) / max(1, ranks))
        request = Compile(state.device_op.builds[solver], problem.defines[solver], config)
        seconds += self._pipeline.compile_cost_s(request)
        return seconds if problem.budget is None else float(seconds**_COST_UNDER_A_BUDGET)

    def add_plan(self, plan: SearchPlan) -> None:
        self.plans.append(plan)
        self.states |= {state.problem: state for state in plan.states}
        self.windows.setdefault(plan.device_op.record.device, Window(self.deadline))

    def admit(self, state: SearchState) -> None:
        """Takes on one of a plan's problems, once it has resumed."""
        self.ledger.reused += state.spent
        if not state.has_ended:
            self._stages.admit(state)

    def pass_over(self, state: SearchState) -> None:
        """Ends one of a plan's problems in place of admitting it, because --time has run out."""
        if not state.has_ended:
            state.end(_NEVER_OPENED, out_of_time=True)
        self.admit(state)

    def step(self, now: float) -> list[SchedulerCommand]:
        self._now, is_paused = now, self.min_ranks > 1 and self.is_short_of_ranks
        for window in self.windows.values():
            if isinstance(window.time, TimeBudget):
                self._keep_time(window, window.time)
            while not is_paused and self._turn(window):
                pass
        return self.drain()

    def drain(self) -> list[SchedulerCommand]:
        """The commands that events have led to so far."""
        commands, self._outbox[:] = self._outbox[:], []
        return commands

    def on_capacity(self, compilers: int, host_bytes: int, expects_ranks: bool) -> None:
        """Learns how many compilers there are, the room for datasets off the ranks, and whether ranks are starting."""
        self._pipeline.compilers, self._host_bytes = max(1, compilers), host_bytes
        self._dispatcher.expects_ranks = expects_ranks

    def on_compiled(self, request: Compile, digest: str, log: str, seconds: float, kernels: Kernels) -> None:
        """Takes a binary's digest, which is empty if it did not compile."""
        for state in self._pipeline.on_compiled(request, digest, log, seconds, kernels):
            self._stages.wake(state)

    def on_prepared(self, problem: Problem, seed: int, footprint: int) -> None:
        state = self.states[problem]
        state.residency.on_prepared(seed, footprint)
        self._stages.window_of(state).on_prepared(state, footprint)

    def on_model_fitted(self, plan: SearchPlan, result: object) -> None:
        plan.finish_model_job(result)
        for state in self.windows[plan.device_op.record.device].open:
            if state.plan is plan and (state.awaits_strategy or not state.pending):
                self._stages.wake(state)

    def on_geometry_failed(self, problem: Problem, failure: GeometryFailure) -> None:
        self._faults.fail(self.states[problem], failure)

    def on_rank_ready(
        self, number: int, info: RankInfo, now: float, node: str = "", shares_cores: bool = False
    ) -> None:
        rank = self.ranks[number] = Rank(number, info, now, node, shares_cores)
        self.windows.setdefault(info.device.id, Window(self.deadline)).ranks.append(rank)

    def on_report(self, number: int, report: Report) -> None:
        rank = self.ranks[number]
        if rank.left_at is not None:  # another rank's report has had it set aside, and the shell has yet to end it
            return
        batch = rank.batches.popleft() if report.last else rank.batches[0]
        problem = batch.state.problem
        rank.add(report, problem.work)
        rank.heard_at = self._now
        batch.seconds += sum(report.sections.values())
        for peer in batch.gang[1:]:
            peer.add(Report(sections=report.sections), problem.work)
        for warning in report.warnings:
            self.ledger.note(f"rank {number} on {rank.info.host}: {warning}")
        for note in report.notes:
            self.ledger.note_once(problem, note)
        if report.outcomes:
            self._take_outcomes(rank, batch, report)
        if report.failure:
            self._take_failure(rank, batch, report.failure)
        if report.lost_dataset is not None:
            self._replace_dataset(batch.state, report.lost_dataset)
        if report.last:
            self._complete(batch)

    def on_rank_down(self, number: int) -> None:
        """Holds a rank's work until `on_rank_restarted` or `on_rank_lost`: only they can tell whose fault it was."""
        rank = self.ranks[number]
        rank.up, rank.releases = False, []
        for state in self._window_of(rank).open:
            state.residency.holders.discard(number)

    def on_rank_restarted(self, number: int, death: PostMortem | None) -> None:
        """Looks into a rank's `death`, which is None if the shell replaced a healthy process."""
        rank = self.ranks[number]
        if rank.left_at is not None:
            return
        batches, rank.up = list(rank.batches), True
        rank.batches.clear()
        rank.restarts += 1
        canary = next((b for b in batches if b.purpose == Purpose.CANARY and death and death.job in b.tasks), None)
        reruns = self._faults.investigate(rank, batches, death) if death and not canary else []
        for batch in reversed(batches):
            self._complete(batch)
        for batch in reruns:
            self._dispatcher.send(rank, batch, self._now)
        if canary and death:
            self._judge_canary(rank, canary, Outcome(0, death.status, detail=death.detail), 0.0)
        elif not reruns and rank.strikes >= MOST_STRIKES:
            self._set_aside(rank, f"it died {rank.strikes} times in a row with no config to blame")

    def on_rank_lost(self, number: int, reason: str) -> None:
        """Has a rank's work redone elsewhere, and blames nothing."""
        rank = self.ranks[number]
        if rank.left_at is not None:
            return
        self._remove(rank)
        rank.detail = reason
        self.ledger.note(f"rank {number} on {rank.info.host} has left the run: {reason.removesuffix('.')}.")
        self._faults.dismiss(rank.take_suspects())
        while rank.batches:
            self._complete(rank.batches.pop())

    def give_up(self, device: str, reason: str) -> None:
        """Ends every unfinished problem of a device."""
        window = self.windows[device]
        for state in window.abandon_waiting():
            state.end(GeometryFailure(reason))
        for state in list(window.open):
            self._stages.close(state, GeometryFailure(reason))

    def _remove(self, rank: Rank) -> None:
        self.on_rank_down(rank.number)
        self._window_of(rank).ranks.remove(rank)
        rank.left_at = self._now

    def _window_of(self, rank: Rank) -> Window:
        return self.windows[rank.info.device.id]

    def _turn(self, window: Window) -> bool:
        """Does one round of a device's work. Returns whether another would do more."""
        self._stages.advance()
        starved = self._dispatcher.dispatch(window, self._now)
        if starved and window.next and not window.next.plan.ignores_results:
            # A model's picks for one more geometry would mostly need new binaries, and be made knowing less.
            starved = len(self._pipeline.waiting) < self._pipeline.compile_room
        if window.may_open(starved, self.compilers, self._host_bytes):
            self._stages.open(window, self._now)
            return True
        if not self._dispatcher.expects_ranks and self._faults.confirm_refusals(window):
            return True
        is_full = not window.may_open(True, len(window), self._host_bytes)
        return self._stages.unpark(window, is_full) or self._faults.confirm_without_canary(window)

    def _keep_time(self, window: Window, budget: TimeBudget) -> None:
        for state in budget.close_searches(self._now):
            state.cut_off()
            self._stages.wake(state)
        for state in budget.refocus():
            self._stages.wake(state)
        for state in window.abandon_waiting() if self._now > budget.deadline else ():
            state.end(_NEVER_OPENED, out_of_time=True)
        for state in budget.overdue(self._now):
            self._stages.close(state, GeometryFailure(f"{OUT_OF_TIME} before its final"), out_of_time=True)

    def _take_outcomes(self, rank: Rank, batch: InFlightBatch, report: Report) -> None:
        state, outcomes = batch.state, report.outcomes
        seconds = sum(seconds for name, seconds in report.sections.items() if name != "setup")
        if batch.purpose == Purpose.CANARY:
            return self._judge_canary(rank, batch, outcomes[0], seconds)
        if state.has_ended:
            return
        rank.strikes = 0
        state.residency.on_outcomes()
        self._faults.clear_strikes(state, None)
        for sick, reason in self._faults.disprove_refusals(rank, state):
            self._set_aside(sick, reason)
        if batch.purpose == Purpose.PROBE:
            if any(other.purpose == Purpose.PROBE for other in rank.batches):
                batch.tasks = {}  # only the last one's completion has the final held again
            return
        passes = [one for one in outcomes if one.time_us is not None]
        failures = [one for one in outcomes if one.time_us is None]
        if batch.final and not failures:
            return self._stages.conclude(rank, batch, outcomes)
        if not all(peer.up for peer in batch.gang):
            failures = []  # they are run again when the batch is complete
        for outcome in failures[: 1 if batch.final else None]:
            batch.remove(task := batch.tasks[outcome.job])
            self._faults.suspect(rank, task, outcome, batch.final)
        if batch.final or not (passes or failures):
            return
        for outcome in passes:
            task = batch.tasks.pop(outcome.job)
            self._window_of(rank).canary.adopt(task)
            self._faults.clear_strikes(state, task.candidate)
            self._pipeline.record(task, rank.sign(outcome))
        rank.trials += len(passes)
        state.residency.on_timed(seconds / (len(passes) + len(failures)))
        self._stages.wake(state)

    def _take_failure(self, rank: Rank, batch: InFlightBatch, failure: GeometryFailure) -> None:
        if failure.bad_machine:
            self._set_aside(rank, f"it was set aside, since {' '.join(failure.reason.splitlines()[:2])}")
        elif batch.purpose == Purpose.CANARY:
            self._judge_canary(rank, batch, Outcome(0, Status.LAUNCH_ERROR, detail=failure.reason), 0.0)
        elif batch.gang:  # any of its ranks may be the cause, and the next gang may have the same
            self._faults.fail(batch.state, failure)
        else:
            self._faults.refuse(rank, batch.state, failure)

    def _replace_dataset(self, state: SearchState, seed: int) -> None:
        residency = state.residency
        if residency.datasets.get(seed) and (not state.has_ended or self._stages.window_of(state).canary.uses(state)):
            residency.on_lost(seed)
            if residency.losses < _MOST_LOST_DATASETS:
                return self._stages.prepare(state, seed)
            failure = GeometryFailure("ranks cannot fetch its inputs from Ray's object store")
            self.on_geometry_failed(state.problem, failure)

    def _judge_canary(self, rank: Rank, batch: InFlightBatch, outcome: Outcome, cost_s: float) -> None:
        window = self._window_of(rank)
        if not window.canary.uses(batch.state):
            return
        numbers = [other.number for other in window.ranks]
        if outcome.time_us is None:
            reason = window.canary.failed(rank.number, outcome.detail.partition("\n")[0], numbers, self._now)
        else:
            self._faults.confirm(rank, batch.suspects)
            batch.suspects = ()
            reason = window.canary.passed(rank.number, outcome.time_us, cost_s, numbers, self._now)
        if reason:
            self._set_aside(rank, reason)

    def _complete(self, batch: InFlightBatch) -> None:
        """Frees a finished or abandoned batch's ranks, and puts back what it did not do."""
        self._faults.dismiss(batch.suspects)
        batch.suspects = ()
        for peer in batch.gang:
            peer.lent = False
        if batch.tasks and batch.purpose != Purpose.CANARY:
            self._stages.requeue(batch.state, list(batch.tasks.values()), batch.final)

    def _set_aside(self, rank: Rank, reason: str) -> None:
        self._outbox.append(Retire(rank.number))
        self.on_rank_lost(rank.number, reason)
