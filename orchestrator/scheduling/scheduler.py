"""The scheduler: a state machine with no Ray, no clock and no I/O.

A shell reports events through the `on_` methods, and carries out the commands that `step` returns.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial

from warptune.orchestrator.problem import Measurement, Problem, Target
from warptune.orchestrator.results import OUT_OF_TIME
from warptune.orchestrator.scheduling.blame import MOST_STRIKES, Blame
from warptune.orchestrator.scheduling.commands import Command, Compile, Retire
from warptune.orchestrator.scheduling.dispatcher import Dispatcher
from warptune.orchestrator.scheduling.dispatching import Flight, Purpose, Rank
from warptune.orchestrator.scheduling.ledger import Ledger, RankAccount
from warptune.orchestrator.scheduling.pipeline import Pipeline
from warptune.orchestrator.scheduling.stages import Stages
from warptune.orchestrator.scheduling.window import Window
from warptune.tasks.messages import GeometryFailure, Outcome, PostMortem, RankInfo, Report

_MOST_LOST_DATASETS = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    timeout_s: float
    deadline: float | None = None  # on the clock that `step` is given


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.ledger = limits, Ledger()
        self.targets: list[Target] = []
        self.ranks: dict[int, Rank] = {}
        self.windows: dict[str, Window] = {}  # by device
        self._outbox: list[Command] = []
        self._pipeline = Pipeline(self._outbox, self.ledger, limits.timeout_s)
        self._stages = Stages(self._outbox, self._pipeline, self.windows)
        self._dispatcher = Dispatcher(self._outbox, self._pipeline, self._stages)
        self._blame = Blame(self._pipeline, self._stages)
        self._host_bytes = 1 << 62
        self._now = 0.0

    @property
    def is_finished(self) -> bool:
        return not any(self.windows.values()) and not self._outbox

    @property
    def compilers(self) -> int:
        return self._pipeline.compilers

    @property
    def latest(self) -> deque[Problem]:
        """The last problems to finish."""
        return self._stages.latest

    def add_target(self, target: Target) -> None:
        self.targets.append(target)
        window = self._window(target.record.device)
        target.cost_s = partial(self._pipeline.cost_s, window.ranks)

    def add_problem(self, problem: Problem) -> None:
        self.ledger.reused += problem.spent
        self._stages.admit(problem)

    def step(self, now: float) -> list[Command]:
        self._now = now
        for window in self.windows.values():
            self._keep_time(window)
            while self._turn(window):
                pass
        return self.drain()

    def drain(self) -> list[Command]:
        """The commands that events have led to so far."""
        commands, self._outbox[:] = self._outbox[:], []
        return commands

    def on_capacity(self, compilers: int, host_bytes: int, expects_ranks: bool) -> None:
        """`host_bytes`: room for datasets off the ranks. `expects_ranks`: some are still starting."""
        self._pipeline.compilers, self._host_bytes = max(1, compilers), host_bytes
        self._dispatcher.expects_ranks = expects_ranks

    def on_compiled(self, request: Compile, digest: str, log: str, seconds: float) -> None:
        """`digest` is the binary's; empty if there is none."""
        for problem in self._pipeline.on_compiled(request, digest, log, seconds):
            self._stages.move(problem)

    def on_prepared(self, problem: Problem, seed: int, footprint: int) -> None:
        if not problem.footprint:
            problem.preparing_s = self._now - problem.opened_at
        problem.datasets[seed], problem.footprint = True, max(1, footprint)
        self._stages.window_of(problem).saw_footprint(footprint)

    def on_thought(self, target: Target, result: object) -> None:
        assert target.modeller is not None
        target.thinking -= 1
        target.modeller.job_done(result)
        for problem in self.windows[target.record.device].open:
            if problem.target is target and (problem.awaits_strategy or not problem.pending):
                self._stages.move(problem)

    def on_geometry_failed(self, problem: Problem, failure: GeometryFailure) -> None:
        if problem.is_open:
            self._stages.close(problem, failure)
        if (control := self._stages.window_of(problem).control).uses(problem):
            control.drop()

    def on_rank_ready(
        self, number: int, info: RankInfo, now: float, node: str = "", shares_cores: bool = False
    ) -> None:
        rank = self.ranks[number] = Rank(RankAccount(number, info, now), node, shares_cores)
        self._window(info.device.id).ranks.append(rank)

    def on_report(self, number: int, report: Report) -> None:
        rank = self.ranks[number]
        flight = rank.flights[0]
        problem = flight.problem
        rank.account.add(report, problem.work)
        flight.seconds += sum(report.sections.values())
        for mate in flight.mates[1:]:
            mate.account.add(Report(sections=report.sections), problem.work)
        for warning in report.warnings:
            self.ledger.note(f"rank {number} on {rank.account.info.host}: {warning}")
        if report.last:
            rank.flights.popleft()
        if report.outcomes:
            self._take_outcomes(rank, flight, report)
        if report.failure:
            self.on_geometry_failed(problem, report.failure)
        is_needed = problem.is_open or self._stages.window_of(problem).control.uses(problem)
        if report.lost_dataset is not None and problem.datasets.get(report.lost_dataset) and is_needed:
            del problem.datasets[report.lost_dataset]
            problem.lost_datasets += 1
            if problem.lost_datasets < _MOST_LOST_DATASETS:
                self._stages.prepare(problem, report.lost_dataset)
            else:
                self.on_geometry_failed(
                    problem, GeometryFailure("ranks cannot fetch its inputs from Ray's object store")
                )
        if report.last:
            self._land(flight)

    def on_rank_down(self, number: int) -> None:
        """Its work waits for `on_rank_restarted` or `on_rank_lost`: only they can tell whose fault it was."""
        rank = self.ranks[number]
        rank.up, rank.releases = False, []
        for problem in self._window_of(rank).open:
            problem.holders.discard(number)

    def on_rank_restarted(self, number: int, death: PostMortem | None) -> None:
        """`death` is None if the shell replaced a healthy process."""
        rank = self.ranks[number]
        flights, rank.flights, rank.up = list(rank.flights), deque(), True
        rank.account.restarts += 1
        control = next((f for f in flights if f.purpose == Purpose.CONTROL and death and death.job in f.tasks), None)
        inquiries = self._blame.investigate(rank, flights, death) if death and not control else []
        for flight in reversed(flights):
            self._land(flight)
        if control and death:
            self._judge_control(rank, control, Outcome(0, death.status, detail=death.detail), 0.0)
        elif inquiries:
            for inquiry in inquiries:
                self._dispatcher.send(rank, inquiry, self._now)
        elif rank.strikes >= MOST_STRIKES:
            self._set_aside(rank, f"it died {rank.strikes} times in a row with no config to blame")

    def on_rank_lost(self, number: int, reason: str) -> None:
        """Its work is redone elsewhere, and nothing is blamed."""
        rank = self.ranks[number]
        self.on_rank_down(number)
        self._window_of(rank).ranks.remove(rank)
        rank.account.left_at, rank.account.detail = self._now, reason
        self.ledger.note(f"rank {number} on {rank.account.info.host} has left the run: {reason}.")
        self._blame.dismiss(rank.take_accusations())
        while rank.flights:
            self._land(rank.flights.pop())

    def give_up(self, device: str, reason: str) -> None:
        """Ends every unfinished problem of a device."""
        window = self.windows[device]
        for problem in window.abandon_waiting():
            problem.end(GeometryFailure(reason))
        for problem in list(window.open):
            self._stages.close(problem, GeometryFailure(reason))

    def _window(self, device: str) -> Window:
        if device not in self.windows:
            self.windows[device] = Window(timed=self.limits.deadline is not None)
        return self.windows[device]

    def _window_of(self, rank: Rank) -> Window:
        return self.windows[rank.account.info.device.id]

    def _turn(self, window: Window) -> bool:
        """Returns whether another would do more."""
        self._stages.advance()
        starved = self._dispatcher.dispatch(window, self._now)
        if starved and window.next and not window.next.target.is_blind:
            # A model's picks for one more geometry would mostly need new binaries, and be made knowing less.
            starved = len(self._pipeline.waiting) < self._pipeline.compile_room
        if window.may_open(starved, self.compilers, self._host_bytes):
            self._stages.open(window, self._now)
            return True
        if self._stages.unpark(window, is_full=not window.may_open(True, len(window), self._host_bytes)):
            return True
        return any(rank.accusations for rank in window.ranks) and self._blame.settle_without_control(
            window, self._dispatcher.is_quiet(window)
        )

    def _keep_time(self, window: Window) -> None:
        if self.limits.deadline is None:
            return
        for problem in window.out_of_time(self._now, self.limits.deadline):
            self._pipeline.drop_optional(problem)
            self._stages.move(problem)
        for problem in window.focus():
            self._stages.move(problem)
        for problem in window.abandon_waiting() if self._now > self.limits.deadline else ():
            problem.cut_short = True
            problem.end(GeometryFailure(f"{OUT_OF_TIME} before its turn"))
        for problem in window.overdue(self._now, self.limits.deadline):
            problem.cut_short = True
            self._stages.close(problem, GeometryFailure(f"{OUT_OF_TIME} before its final"))

    def _take_outcomes(self, rank: Rank, flight: Flight, report: Report) -> None:
        problem, outcomes = flight.problem, report.outcomes
        seconds = sum(seconds for name, seconds in report.sections.items() if name != "setup")
        if flight.purpose == Purpose.CONTROL:
            return self._judge_control(rank, flight, outcomes[0], seconds)
        if not problem.is_open:
            return
        rank.strikes = problem.strikes[None] = problem.lost_datasets = 0
        if flight.purpose == Purpose.PROBE:
            if any(other.purpose == Purpose.PROBE for other in rank.flights):
                flight.tasks = {}  # only the last one's landing has the final held again
            return
        failures = [(flight.tasks[one.job], one) for one in outcomes if one.time_us is None]
        if flight.final and not failures:
            return self._stages.conclude(rank, flight, outcomes)
        if not all(mate.up for mate in flight.mates):  # they are run again when the flight lands
            outcomes, failures = tuple(one for one in outcomes if one.time_us is not None), []
        for task, outcome in failures[: 1 if flight.final else None]:
            flight.settle(task)
            self._blame.accuse(rank, task, outcome, flight.final)
        if flight.final or not outcomes:
            return
        control, host = self._window_of(rank).control, rank.account.info.host
        for outcome in outcomes:
            if outcome.time_us is not None:
                task = flight.tasks.pop(outcome.job)
                control.adopt(task)
                problem.strikes.pop(task.candidate, None)
                self._pipeline.record(task, Measurement(outcome, rank.number, host))
        rank.account.trials += len(outcomes) - len(failures)
        problem.trial_s = (seconds / len(outcomes) + (problem.trial_s or seconds / len(outcomes))) / 2
        self._stages.move(problem)

    def _judge_control(self, rank: Rank, flight: Flight, outcome: Outcome, cost_s: float) -> None:
        window = self._window_of(rank)
        if window.control.task is None or window.control.task.problem is not flight.problem:
            return
        numbers = [other.number for other in window.ranks]
        if outcome.time_us is None:
            reason = window.control.failed(rank.number, outcome.detail.partition("\n")[0], numbers, self._now)
        else:
            accusations, flight.accusations = flight.accusations, ()
            self._blame.uphold(rank, accusations)
            reason = window.control.passed(rank.number, outcome.time_us, cost_s, numbers, self._now)
        if reason:
            self._set_aside(rank, reason)

    def _land(self, flight: Flight) -> None:
        accusations, flight.accusations = flight.accusations, ()
        self._blame.dismiss(accusations)
        self._dispatcher.land(flight)

    def _set_aside(self, rank: Rank, reason: str) -> None:
        self._outbox.append(Retire(rank.number))
        self.on_rank_lost(rank.number, reason)
