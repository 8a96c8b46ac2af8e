"""The scheduler: a state machine with no Ray, no clock and no I/O.

A shell reports events through the `on_` methods, and carries out the commands that `step` returns.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from warptune.orchestrator import contest, dispatching
from warptune.orchestrator.commands import Command, Compile, Dispatch, Forget, Prepare, Retire
from warptune.orchestrator.dispatching import FLIGHTS_PER_RANK, Flight, Rank
from warptune.orchestrator.ledger import Ledger, RankAccount
from warptune.orchestrator.pipeline import Pipeline
from warptune.orchestrator.problem import Measurement, Problem, Stage, Target, Task
from warptune.orchestrator.window import Window
from warptune.tasks.dataset import RECHECK_SEED, SEARCH_SEED
from warptune.tasks.errors import SpecError
from warptune.tasks.messages import GeometryFailure, Outcome, PostMortem, RankInfo, Report

_LOOKAHEAD = 1024  # candidates on their way, per problem and rank that it may have
_MOST_STRIKES = 3
_LATEST_KEPT = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    timeout_s: float
    deadline: float | None = None  # on the clock that `step` is given


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.ledger = limits, Ledger()
        # The shell keeps these two up to date.
        self.compilers = 1
        self.host_bytes = 1 << 62  # for datasets that wait off the ranks
        self.targets: list[Target] = []
        self.ranks: dict[int, Rank] = {}
        self.windows: dict[str, Window] = {}  # by device
        self.latest: deque[Problem] = deque(maxlen=_LATEST_KEPT)  # finished in this run
        self._outbox: list[Command] = []
        self._pipeline = Pipeline(self._outbox, self.ledger, limits.timeout_s)
        self._moved: dict[Problem, None] = {}
        self._now = 0.0

    @property
    def is_finished(self) -> bool:
        return not any(self.windows.values()) and not self._outbox

    def add_target(self, target: Target) -> None:
        self.targets.append(target)
        self._window(target.device.id)

    def add_problem(self, problem: Problem) -> None:
        """Once it has recalled what the db knows. If that leaves nothing to do, it ends here."""
        self.ledger.reused += problem.spent
        problem.propose([*problem.defaults, *problem.incumbents])
        if not problem.pending and not self._pipeline.ask(problem, 1) and problem.exhausted:
            wanted = contest.finalists(problem)
            if not wanted or contest.is_settled(problem, wanted):
                return problem.end(None if wanted else _nothing_works(problem))
        self._window(problem.target.device.id).waiting.append(problem)

    def step(self, now: float) -> list[Command]:
        self._now = now
        for window in self.windows.values():
            self._keep_time(window)
            self._advance()
            starved = self._dispatch(window)
            while window.may_open(starved, self.compilers, self.host_bytes):
                self._open(window)
                starved = self._dispatch(window)
        return self.drain()

    def drain(self) -> list[Command]:
        """The commands that events have led to so far."""
        commands, self._outbox[:] = self._outbox[:], []
        return commands

    def on_compiled(self, request: Compile, digest: str, log: str = "") -> None:
        """`digest` is the binary's; empty if there is none."""
        self._moved.update(dict.fromkeys(self._pipeline.on_compiled(request, digest, log)))

    def on_prepared(self, problem: Problem, seed: int, footprint: int) -> None:
        problem.datasets[seed], problem.footprint = True, max(1, footprint)
        self._window(problem.target.device.id).saw_footprint(footprint)

    def on_geometry_failed(self, problem: Problem, failure: GeometryFailure) -> None:
        if problem.is_open:
            self._close(problem, failure)

    def on_rank_ready(self, number: int, info: RankInfo, now: float, shares_cores: bool = False) -> None:
        rank = self.ranks[number] = Rank(RankAccount(number, info, now), shares_cores)
        self._window(info.device.id).ranks.append(rank)

    def on_report(self, number: int, report: Report) -> None:
        rank = self.ranks[number]
        flight = rank.flights[0]
        problem = flight.problem
        rank.account.add(report, problem.work)
        for warning in report.warnings:
            self.ledger.note(f"rank {number} on {rank.account.info.host}: {warning}")
        if report.outcomes and problem.is_open:
            rank.strikes = problem.strikes[None] = 0
            (self._take_final if flight.final else self._take_trials)(rank, flight, report)
            self._moved[problem] = None
        if report.failure:
            self.on_geometry_failed(problem, report.failure)
        if report.lost_dataset is not None and problem.datasets.get(report.lost_dataset) and problem.is_open:
            del problem.datasets[report.lost_dataset]
            self._prepare(problem, report.lost_dataset)
        if report.last:
            self._requeue(rank.flights.popleft())

    def on_rank_down(self, number: int) -> None:
        """Its work waits for `on_rank_restarted` or `on_rank_lost`: only they can tell whose fault it was."""
        rank = self.ranks[number]
        rank.up, rank.releases = False, []
        for problem in self._window(rank.account.info.device.id).open:
            problem.holders.discard(number)

    def on_rank_restarted(self, number: int, death: PostMortem | None) -> None:
        """`death` is None if the shell replaced a healthy process."""
        rank = self.ranks[number]
        flights, rank.flights, rank.up = rank.flights, deque(), True
        rank.account.restarts += 1
        suspect = self._investigate(rank, flights, death) if death else None
        for flight in reversed(flights):
            self._requeue(flight)
        if suspect:
            self._send(rank, suspect.problem, [suspect], final=False)
        elif rank.strikes >= _MOST_STRIKES:
            self._outbox.append(Retire(number))
            self.on_rank_lost(number, f"it died {rank.strikes} times in a row with no config to blame")

    def on_rank_lost(self, number: int, reason: str) -> None:
        """Its work is redone elsewhere, and nothing is blamed."""
        rank = self.ranks[number]
        self.on_rank_down(number)
        self._window(rank.account.info.device.id).ranks.remove(rank)
        rank.account.left_at, rank.account.detail = self._now, reason
        self.ledger.note(f"rank {number} on {rank.account.info.host} has left the run: {reason}.")
        while rank.flights:
            self._requeue(rank.flights.pop())

    def give_up(self, device: str, reason: str) -> None:
        """Ends every unfinished problem of a device."""
        window = self.windows[device]
        for problem in list(window.open):
            self._close(problem, GeometryFailure(reason))
        while window.waiting:
            window.waiting.pop().end(GeometryFailure(reason))

    def _window(self, device: str) -> Window:
        if device not in self.windows:
            self.windows[device] = Window()
        return self.windows[device]

    @property
    def _compile_room(self) -> int:
        return 2 * self.compilers + 2

    def _keep_time(self, window: Window) -> None:
        if self.limits.deadline is None:
            return
        for problem in window.out_of_time(self._now, self.limits.deadline):
            self._pipeline.drop_optional(problem)
            self._moved[problem] = None
        while window.waiting and self._now > self.limits.deadline:
            problem = window.waiting.pop()
            problem.cut_short = True
            problem.end(GeometryFailure("--time ran out before its turn"))

    def _open(self, window: Window) -> None:
        problem = window.open_next(self._now)
        self._prepare(problem, SEARCH_SEED)
        self._moved[problem] = None
        self._advance()

    def _prepare(self, problem: Problem, seed: int) -> None:
        if seed not in problem.datasets:
            problem.datasets[seed] = False
            self._outbox.append(Prepare(problem, seed))

    def _advance(self) -> None:
        while self._moved:
            problem = next(iter(self._moved))
            del self._moved[problem]
            if problem.stage == Stage.FINAL and any(_has_failed(task) for task in problem.finalists):
                problem.stage, problem.finalists = Stage.SEARCHING, []
            if problem.stage == Stage.SEARCHING:
                try:
                    self._search(problem)
                except SpecError as error:
                    self._close(problem, GeometryFailure(str(error), bad_spec=True))

    def _search(self, problem: Problem) -> None:
        window = self._window(problem.target.device.id)
        self._pipeline.top_up(problem, _LOOKAHEAD * max(1, len(window.ranks) // len(window.open)), self._compile_room)
        if problem.exhausted and problem.pending:
            self._prepare(problem, RECHECK_SEED)
        if problem.pending:
            return
        wanted = contest.finalists(problem)
        if not wanted:
            self._close(problem, _nothing_works(problem))
        elif contest.is_settled(problem, wanted):
            self._close(problem)
        elif final := contest.carried_over(problem, wanted):
            self._outbox.append(final)
            self._close(problem)
        else:
            self._prepare(problem, RECHECK_SEED)
            problem.stage, problem.exhausted = Stage.FINAL, True
            problem.finalists = [self._pipeline.enter_final(problem, candidate) for candidate in wanted]
            self._moved[problem] = None

    def _close(self, problem: Problem, failure: GeometryFailure | None = None) -> None:
        for number in problem.holders:
            self.ranks[number].releases.append(problem.id)
        del self._window(problem.target.device.id).open[problem]
        problem.end(failure)
        self.latest.append(problem)
        self._outbox.append(Forget(problem))

    def _dispatch(self, window: Window) -> bool:
        """Whether some rank is left without work."""
        offered = {p: None for p in window.open if dispatching.has_work(p, self._now, self._compile_room)}
        for flights in range(FLIGHTS_PER_RANK):
            for rank in window.ranks if offered else ():
                if not rank.up or len(rank.flights) != flights:
                    continue
                if problem := dispatching.choose(rank, offered, bool(self._pipeline.waiting)):
                    final = problem.stage == Stage.FINAL
                    tasks = problem.finalists if final else dispatching.take_batch(problem, len(window.ranks))
                    self._send(rank, problem, tasks, final)
                    if not dispatching.has_work(problem, self._now, self._compile_room):
                        del offered[problem]
        return any(rank.up and len(rank.flights) < FLIGHTS_PER_RANK for rank in window.ranks)

    def _send(self, rank: Rank, problem: Problem, tasks: list[Task], final: bool) -> None:
        problem.dispatched_at, problem.finalists = self._now, []
        self._outbox.append(Dispatch(rank.number, dispatching.board(rank, problem, tasks, final)))

    def _take_trials(self, rank: Rank, flight: Flight, report: Report) -> None:
        host = rank.account.info.host
        for outcome in report.outcomes:
            self._pipeline.record(flight.tasks.pop(outcome.job), Measurement(outcome, rank.number, host))
        rank.account.trials += len(report.outcomes)
        seconds = sum(seconds for name, seconds in report.sections.items() if name != "setup") / len(report.outcomes)
        flight.problem.trial_s = (seconds + (flight.problem.trial_s or seconds)) / 2

    def _take_final(self, rank: Rank, flight: Flight, report: Report) -> None:
        problem, host = flight.problem, rank.account.info.host
        failures = [outcome for outcome in report.outcomes if outcome.time_us is None]
        for outcome in failures:
            self._pipeline.overturn(flight.tasks[outcome.job], Measurement(outcome, rank.number, host))
        if failures:
            return  # it is held again, with the next in line
        final = contest.decide(problem, {flight.tasks[one.job].candidate: one.samples_us for one in report.outcomes})
        self._outbox.append(replace(final, rank=rank.number, host=host))
        rank.account.finals += 1
        winner = final.contestants[final.winner]
        problem.best, problem.best_us = problem.target.candidate(winner.solver, winner.config), winner.time_us
        problem.default_us = None if final.default is None else final.contestants[final.default].time_us
        self._window(final.device).saw_final(self._now - problem.dispatched_at)
        self._close(problem)

    def _requeue(self, flight: Flight) -> None:
        problem = flight.problem
        if flight.final and problem.stage == Stage.FINAL:
            problem.stage = Stage.SEARCHING
        elif problem.stage == Stage.SEARCHING:
            problem.ready.extendleft(reversed(flight.tasks.values()))
        self._moved[problem] = None

    def _investigate(self, rank: Rank, flights: Iterable[Flight], death: PostMortem) -> Task | None:
        """Blames what is proven guilty. Returns a config that is only suspected, to be run first in the new process."""
        flights = [flight for flight in flights if flight.problem.is_open]
        flight = next((flight for flight in flights if death.job in flight.tasks), None)
        if flight is None or death.job is None:
            problem = next((flight.problem for flight in flights if flight.problem.id == death.problem), None)
            if problem and death.job is None:
                problem.strikes[None] += 1
                if problem.strikes[None] >= _MOST_STRIKES:
                    self._close(problem, GeometryFailure(f"ranks keep dying while they set it up: {death.detail}"))
            else:
                rank.strikes += 1
            return None

        task = flight.tasks[death.job]
        task.problem.strikes[task.candidate] += 1
        repeated = task.problem.strikes[task.candidate] > 1
        outcome = Outcome(task.id, death.status, detail=death.detail)
        measurement = Measurement(outcome, rank.number, rank.account.info.host)
        if flight.final:
            if repeated:
                self._pipeline.overturn(task, measurement)
            return None
        del flight.tasks[task.id]
        if not (death.first and (repeated or not death.doubtful)):
            return task  # an earlier config may have damaged the process
        rank.account.trials += 1
        self._pipeline.record(task, measurement)
        return None


def _has_failed(task: Task) -> bool:
    return task.problem.results[task.candidate].time_us is None


def _nothing_works(problem: Problem) -> GeometryFailure:
    if not problem.solvers:
        return GeometryFailure("no solver applies to it")
    if not problem.results:
        return GeometryFailure("`valid` allows no config for it")
    statuses = sorted({result.status for result in problem.results.values() if result.time_us is None})
    return GeometryFailure(f"all {len(problem.results):,} configs failed ({', '.join(statuses) or 'wrong_result'})")
