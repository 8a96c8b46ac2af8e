"""The scheduler: a state machine with no Ray, no clock and no I/O.

A shell reports events through the `on_` methods, and carries out the commands that `step` returns.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial

from warptune.orchestrator.problem import DeviceOperation, Measurement, Problem
from warptune.orchestrator.results import OUT_OF_TIME
from warptune.orchestrator.scheduling.blame import MOST_STRIKES, Blame
from warptune.orchestrator.scheduling.commands import Command, Compile, Retire
from warptune.orchestrator.scheduling.dispatcher import Dispatcher
from warptune.orchestrator.scheduling.dispatching import InFlightBatch, Purpose, Rank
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
        self.device_ops: list[DeviceOperation] = []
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

    def add_device_op(self, device_op: DeviceOperation) -> None:
        self.device_ops.append(device_op)
        window = self._window(device_op.record.device)
        device_op.cost_s = partial(self._pipeline.cost_s, window.ranks)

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

    def on_model_fitted(self, device_op: DeviceOperation, result: object) -> None:
        assert device_op.modeller is not None
        device_op.model_jobs -= 1
        device_op.modeller.job_done(result)
        for problem in self.windows[device_op.record.device].open:
            if problem.device_op is device_op and (problem.awaits_strategy or not problem.pending):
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
        batch = rank.batches[0]
        problem = batch.problem
        rank.account.add(report, problem.work)
        batch.seconds += sum(report.sections.values())
        for peer in batch.peers[1:]:
            peer.account.add(Report(sections=report.sections), problem.work)
        for warning in report.warnings:
            self.ledger.note(f"rank {number} on {rank.account.info.host}: {warning}")
        if report.last:
            rank.batches.popleft()
        if report.outcomes:
            self._take_outcomes(rank, batch, report)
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
            self._land(batch)

    def on_rank_down(self, number: int) -> None:
        """Its work waits for `on_rank_restarted` or `on_rank_lost`: only they can tell whose fault it was."""
        rank = self.ranks[number]
        rank.up, rank.releases = False, []
        for problem in self._window_of(rank).open:
            problem.holders.discard(number)

    def on_rank_restarted(self, number: int, death: PostMortem | None) -> None:
        """`death` is None if the shell replaced a healthy process."""
        rank = self.ranks[number]
        batches, rank.batches, rank.up = list(rank.batches), deque(), True
        rank.account.restarts += 1
        control = next((f for f in batches if f.purpose == Purpose.CONTROL and death and death.job in f.tasks), None)
        inquiries = self._blame.investigate(rank, batches, death) if death and not control else []
        for batch in reversed(batches):
            self._land(batch)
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
        self._blame.dismiss(rank.take_suspects())
        while rank.batches:
            self._land(rank.batches.pop())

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
        if starved and window.next and not window.next.device_op.ignores_results:
            # A model's picks for one more geometry would mostly need new binaries, and be made knowing less.
            starved = len(self._pipeline.waiting) < self._pipeline.compile_room
        if window.may_open(starved, self.compilers, self._host_bytes):
            self._stages.open(window, self._now)
            return True
        if self._stages.unpark(window, is_full=not window.may_open(True, len(window), self._host_bytes)):
            return True
        return any(rank.suspects for rank in window.ranks) and self._blame.settle_without_control(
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

    def _take_outcomes(self, rank: Rank, batch: InFlightBatch, report: Report) -> None:
        problem, outcomes = batch.problem, report.outcomes
        seconds = sum(seconds for name, seconds in report.sections.items() if name != "setup")
        if batch.purpose == Purpose.CONTROL:
            return self._judge_control(rank, batch, outcomes[0], seconds)
        if not problem.is_open:
            return
        rank.strikes = problem.strikes[None] = problem.lost_datasets = 0
        if batch.purpose == Purpose.PROBE:
            if any(other.purpose == Purpose.PROBE for other in rank.batches):
                batch.tasks = {}  # only the last one's landing has the final held again
            return
        failures = [(batch.tasks[one.job], one) for one in outcomes if one.time_us is None]
        if batch.final and not failures:
            return self._stages.conclude(rank, batch, outcomes)
        if not all(peer.up for peer in batch.peers):  # they are run again when the batch lands
            outcomes, failures = tuple(one for one in outcomes if one.time_us is not None), []
        for task, outcome in failures[: 1 if batch.final else None]:
            batch.settle(task)
            self._blame.suspect_config(rank, task, outcome, batch.final)
        if batch.final or not outcomes:
            return
        control, host = self._window_of(rank).control, rank.account.info.host
        for outcome in outcomes:
            if outcome.time_us is not None:
                task = batch.tasks.pop(outcome.job)
                control.adopt(task)
                problem.strikes.pop(task.candidate, None)
                self._pipeline.record(task, Measurement(outcome, rank.number, host))
        rank.account.trials += len(outcomes) - len(failures)
        problem.trial_s = (seconds / len(outcomes) + (problem.trial_s or seconds / len(outcomes))) / 2
        self._stages.move(problem)

    def _judge_control(self, rank: Rank, batch: InFlightBatch, outcome: Outcome, cost_s: float) -> None:
        window = self._window_of(rank)
        if window.control.task is None or window.control.task.problem is not batch.problem:
            return
        numbers = [other.number for other in window.ranks]
        if outcome.time_us is None:
            reason = window.control.failed(rank.number, outcome.detail.partition("\n")[0], numbers, self._now)
        else:
            suspects, batch.suspects = batch.suspects, ()
            self._blame.uphold(rank, suspects)
            reason = window.control.passed(rank.number, outcome.time_us, cost_s, numbers, self._now)
        if reason:
            self._set_aside(rank, reason)

    def _land(self, batch: InFlightBatch) -> None:
        suspects, batch.suspects = batch.suspects, ()
        self._blame.dismiss(suspects)
        self._dispatcher.land(batch)

    def _set_aside(self, rank: Rank, reason: str) -> None:
        self._outbox.append(Retire(rank.number))
        self.on_rank_lost(rank.number, reason)
