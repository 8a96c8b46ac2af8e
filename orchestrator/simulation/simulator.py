"""A shell with no Ray: runs the real scheduler on a virtual clock, for replay and for studies of scale."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, assert_never

from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.scheduling import commands
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.core.devices import Device
from warptune.tasks.core.records import Final, Record, Trial
from warptune.tasks.runner.messages import Batch, Job, Outcome, RankInfo, Report

_FINAL_ROUNDS = 9


class World(Protocol):
    """What simulated compilers and ranks find."""

    def compile(self, request: commands.Compile) -> tuple[str, float]:
        """The binary's digest, empty if there is none, and the seconds taken."""

    def trial(self, problem: Problem, job: Job, rank: int) -> tuple[Outcome, float]:
        """A trial's outcome, and the seconds taken."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Costs:
    """What the simulated machinery takes, in seconds. The driver does one thing at a time."""

    call_s: float = 0.0  # the driver's, for each call and each report
    trial_s: float = 0.0  # the driver's, for each result
    latency_s: float = 0.0  # of each message
    setup_s: float = 0.0  # a rank's, for each geometry that it meets
    model_job_s: float = 0.0  # of each of a strategy's jobs, which run one at a time


@dataclass(eq=False)
class SimulatedProcess:
    """A rank's present process."""

    batches: deque[Batch] = field(default_factory=deque)
    problems: set[int] = field(default_factory=set)
    busy: bool = False


class Simulation:
    """A discrete-event simulation of the driver, compilers and ranks around a real scheduler."""

    patience_s = 3600.0
    tick_s = 0.1  # the longest that the scheduler goes without a step

    def __init__(
        self, scheduler: Scheduler, world: World, store: Callable[[Record], object], compilers: int, costs: Costs
    ) -> None:
        self.scheduler, self.world, self.costs, self._store = scheduler, world, costs, store
        self.now = self.driver_busy_s = 0.0
        self.compiled = 0
        self.processes: dict[int, SimulatedProcess] = {}
        self._compilers_free_at = [0.0] * compilers
        self._driver_free_at = self._modeller_free_at = self._stored_at = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._inbox: list[Callable[[], object]] = []
        self._order = itertools.count()
        self._problems = {problem.id: problem for problem in scheduler.states}
        scheduler.on_capacity(compilers, 1 << 62, expects_ranks=False)

    def add_rank(self, device: Device, node: str = "") -> int:
        number = len(self.scheduler.ranks)
        self.processes[number] = SimulatedProcess()
        info = RankInfo(device=device, host=node or "simulated", slot="", capacity_bytes=1 << 62)
        self.scheduler.on_rank_ready(number, info, self.now, node)
        return number

    def run(self) -> None:
        """Like the real driver, takes all the answers that have come, steps, and carries out the commands."""
        while True:
            answers, self._inbox = self._inbox, []
            self._driver_free_at = self.now
            for answer in answers:
                answer()
            while due := self.scheduler.step(self.now):
                for command in due:
                    self._execute(command)
            if self.scheduler.is_finished:
                return
            if self.now - self._stored_at > self.patience_s:
                raise RuntimeError(f"the scheduler has work left, but has stored nothing for {self.patience_s} s")
            self._pass_time()

    def at(self, time: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def answer(self, delay_s: float, event: Callable[[], object]) -> None:
        """Schedules an event, which reaches the scheduler when the driver next looks."""
        self.at(self.now + delay_s + self.costs.latency_s, lambda: self._inbox.append(event))

    def reports(self, rank: int, batch: Batch) -> Iterator[tuple[float, Report]]:
        """A batch's reports, each after the seconds that it takes."""
        problem, held = self._problems[batch.problem], self.processes[rank].problems
        setup_s, spent_s, outcomes = 0.0 if batch.problem in held else self.costs.setup_s, 0.0, list[Outcome]()
        held.add(batch.problem)
        for job in batch.jobs:
            outcome, seconds = self.world.trial(problem, job, rank)
            if batch.final and outcome.time_us is not None:
                outcome = outcome._replace(samples_us=(outcome.time_us,) * _FINAL_ROUNDS)
            outcomes.append(outcome)
            spent_s += seconds
            if (last := job is batch.jobs[-1]) or (spent_s > batch.report_every_s and not batch.final):
                sections = {"setup": setup_s, "finals" if batch.final else "timing": spent_s}
                yield setup_s + spent_s, Report(outcomes=tuple(outcomes), last=last, sections=sections)
                setup_s, spent_s, outcomes = 0.0, 0.0, []

    def _pass_time(self) -> None:
        tick = self.now + self.tick_s
        while self._events and self._events[0][0] <= max(self._driver_free_at, 0.0 if self._inbox else tick):
            time, _, event = heapq.heappop(self._events)
            self.now = max(self.now, time)
            event()
        self.now = max(self._driver_free_at, self.now if self._inbox else tick)

    def spend(self, seconds: float) -> float:
        """Charges the driver some time. Returns how long from now it is done."""
        self.driver_busy_s += seconds
        self._driver_free_at += seconds
        return self._driver_free_at - self.now

    def _execute(self, command: commands.SchedulerCommand) -> None:
        scheduler = self.scheduler
        match command:
            case Trial() | Final():
                self.spend(self.costs.trial_s)
                self._stored_at = self.now
                self._store(command)
            case commands.ProgramTrial(trial, _):
                self._execute(trial)  # sections need the id that only a db gives
            case commands.CopyTrial(history, row, changes):
                self._store(replace(history.trial(row), **changes))
            case commands.Dispatch(rank, batch, _):
                arrives = self.now + self.spend(self.costs.call_s) + self.costs.latency_s
                self.at(arrives, partial(self._receive, rank, self.processes.get(rank), batch))
            case commands.Compile():
                self.compiled += 1
                digest, seconds = self.world.compile(command)
                done = max(self.now + self.spend(self.costs.call_s), heapq.heappop(self._compilers_free_at)) + seconds
                heapq.heappush(self._compilers_free_at, done)
                self.answer(done - self.now, partial(scheduler.on_compiled, command, digest, "", seconds, {}))
            case commands.Prepare(problem, seed):
                self.answer(self.spend(self.costs.call_s), partial(scheduler.on_prepared, problem, seed, 1))
            case commands.FitModel(plan, job):
                self._modeller_free_at = max(self.now, self._modeller_free_at) + self.costs.model_job_s
                self.answer(self._modeller_free_at - self.now, partial(scheduler.on_model_fitted, plan, job()))
            case commands.Retire(rank):
                self.processes.pop(rank, None)
            case commands.Forget():
                pass
            case _:
                assert_never(command)

    def _receive(self, rank: int, process: SimulatedProcess | None, batch: Batch) -> None:
        if process and self.processes.get(rank) is process:
            process.batches.append(batch)
            if not process.busy:
                self._work(rank, process, iter(()))

    def _work(self, rank: int, process: SimulatedProcess, reports: Iterator[tuple[float, Report]]) -> None:
        """Works towards the next report, of this batch or of the next."""
        if self.processes.get(rank) is not process:
            return
        step = next(reports, None)
        if step is None and process.batches and self.processes.get(rank) is process:  # a subclass may have crashed it
            reports = self.reports(rank, process.batches.popleft())
            step = next(reports, None)
        process.busy = step is not None
        if step:
            self.answer(step[0], partial(self._report, rank, process, step[1]))
            self.at(self.now + step[0], partial(self._work, rank, process, reports))

    def _report(self, rank: int, process: SimulatedProcess, report: Report) -> None:
        self.spend(self.costs.call_s)
        if self.processes.get(rank) is process and self.scheduler.ranks[rank].left_at is None:
            self.scheduler.on_report(rank, report)
