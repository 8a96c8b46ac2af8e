"""Turns the scheduler's state into progress reports."""

import time

from warptune.orchestrator.pace import Pace, Point
from warptune.orchestrator.problem import Problem, Stage
from warptune.orchestrator.progress import GeometryProgress, Observer, Progress, RankProgress
from warptune.orchestrator.scheduling.dispatching import Rank
from warptune.orchestrator.scheduling.scheduler import Scheduler

_EVERY_S = 0.25


class ProgressMonitor:
    def __init__(self, observer: Observer, scheduler: Scheduler, started: float) -> None:
        self._observers, self._scheduler, self._started = [observer], scheduler, started
        self._notes_shown = 0
        self._reported_at = 0.0
        self._pace = Pace()

    def add_observer(self, observer: Observer) -> None:
        for note in self._scheduler.ledger.notes[: self._notes_shown]:
            observer.note(note)
        self._observers.append(observer)

    def show_notes(self) -> None:
        notes = self._scheduler.ledger.notes
        for note in notes[self._notes_shown :]:
            for observer in self._observers:
                observer.note(note)
        self._notes_shown = len(notes)

    def report(
        self, phase: str, compiled: int = 0, cached: int = 0, binaries: int | None = None, force: bool = False
    ) -> None:
        """`binaries`: how many a --compile-only run has to get."""
        now, scheduler, ledger = time.monotonic(), self._scheduler, self._scheduler.ledger
        if now - self._reported_at < _EVERY_S and not force:
            return
        self._reported_at = now
        self.show_notes()
        problems = [problem for device_op in scheduler.device_ops for problem in device_op.problems]
        done = sum(problem.spent for problem in problems) if binaries is None else compiled + cached
        planned = sum(max(problem.planned, problem.spent) for problem in problems) if binaries is None else binaries
        if phase != "starting":
            self._pace.add(Point(now, done, ledger.measured, compiled))
        opened = [problem for window in scheduler.windows.values() for problem in window.open]
        progress = Progress(
            phase=phase,
            elapsed_s=now - self._started,
            left_s=None if phase == "saving" else self._left_s(now, planned - done),
            planned=planned,
            done=done,
            measured=ledger.measured,
            reused=ledger.reused,
            compiled=compiled,
            cached=cached,
            compilers=scheduler.compilers,
            compiles_per_s=self._pace.rate("compiled", events=0),
            trials_per_s=self._pace.rate("measured"),
            geometries_total=len(problems),
            geometries_done=sum(problem.stage in (Stage.DONE, Stage.FAILED) for problem in problems),
            failures=dict(ledger.by_status),
            ranks=tuple(_rank_progress(rank, now) for rank in scheduler.ranks.values()),
            geometries=tuple(map(_geometry_progress, [*opened, *reversed(scheduler.latest)])),
        )
        for observer in self._observers:
            observer.progress(progress)

    def _left_s(self, now: float, remaining: int) -> float | None:
        left_s, deadline = self._pace.left_s(remaining), self._scheduler.limits.deadline
        return min(left_s, max(0.0, deadline - now)) if left_s is not None and deadline else left_s


def _rank_progress(rank: Rank, now: float) -> RankProgress:
    account = rank.account
    if account.left_at is not None:
        activity = f"left: {account.detail}"
    elif not rank.up:
        activity = "restarting"
    elif rank.batches and (task := next(iter(rank.batches[0].tasks.values()), None)):
        what = "final" if rank.batches[0].final else task.problem.device_op.describe(task.candidate)
        activity = f"{task.problem.text} {what}"
    else:
        activity = "idle"
    wall_s = account.summary(now).wall_s
    return RankProgress(
        rank=account.number,
        host=account.info.host,
        device=account.info.device.id,
        activity=activity,
        trials=account.trials,
        busy=account.busy_s / wall_s if wall_s else 0.0,
    )


def _geometry_progress(problem: Problem) -> GeometryProgress:
    return GeometryProgress(
        operation=problem.device_op.operation.name,
        device=problem.device_op.device.id,
        geometry=problem.text,
        state=problem.stage,
        done=problem.spent,
        planned=max(problem.planned, problem.spent),
        best=problem.device_op.describe(problem.best) if problem.best else "",
        best_us=problem.best_us,
        default_us=problem.default_us,
        points=problem.work.points,
    )
