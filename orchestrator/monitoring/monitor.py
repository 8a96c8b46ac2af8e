"""Turns the scheduler's state into progress reports."""

import time
from collections import deque
from typing import NamedTuple

from warptune.orchestrator.monitoring.progress import GeometryProgress, Observer, Progress, RankProgress
from warptune.orchestrator.scheduling.ranks import Rank
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.scheduling.state import SearchState

_EVERY_S = 0.25
_RATE_WINDOW_S, _RATE_EVENTS = 5.0, 5  # a rate looks back at least this far, and over this many
_WARM_UP_S = 6.0  # before that, set-up and an empty pipeline make any estimate far too long
_LONGEST_WINDOW_S = 300.0


class ProgressMonitor:
    """Tells observers of progress, a few times a second, and of each note once."""

    def __init__(self, observer: Observer | None, scheduler: Scheduler, started: float) -> None:
        self._observers, self._scheduler, self._started = [observer] if observer is not None else [], scheduler, started
        self._notes_shown = 0
        self._reported_at = 0.0
        self._rates = RateEstimator()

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

    def report(self, phase: str, binaries: int | None = None, force: bool = False) -> None:
        """Reports progress if that is due. `binaries` is how many a --compile-only run has to get."""
        now, scheduler, ledger = time.monotonic(), self._scheduler, self._scheduler.ledger
        if now - self._reported_at < _EVERY_S and not force:
            return
        self._reported_at = now
        self.show_notes()
        plans = scheduler.plans
        done = sum(plan.spent for plan in plans) if binaries is None else ledger.compiled + ledger.cached
        planned = sum(plan.planned for plan in plans) if binaries is None else binaries
        if phase != "starting":
            self._rates.add(Counts(now, done, ledger.measured, ledger.compiled))
        progress = Progress(
            phase=phase,
            elapsed_s=now - self._started,
            left_s=None if phase == "saving" else self._left_s(now, planned - done),
            planned=planned,
            done=done,
            measured=ledger.measured,
            reused=ledger.reused,
            compiled=ledger.compiled,
            cached=ledger.cached,
            compilers=scheduler.compilers,
            compiles_per_s=self._rates.rate("compiled", events=0),
            trials_per_s=self._rates.rate("measured"),
            geometries_total=len(scheduler.states),
            geometries_done=sum(plan.ended for plan in plans),
            failures=dict(ledger.by_status),
            nodes=ledger.nodes,
            nodes_in_use=ledger.nodes_in_use,
            waiting_for=ledger.waiting_for,
            ranks=tuple(_rank_progress(rank, now) for rank in scheduler.ranks.values()),
            geometries=tuple(map(_geometry_progress, scheduler.recent())),
        )
        for observer in self._observers:
            observer.progress(progress)

    def _left_s(self, now: float, remaining: int) -> float | None:
        left_s, deadline = self._rates.left_s(remaining), self._scheduler.deadline
        return min(left_s, max(0.0, deadline - now)) if left_s is not None and deadline else left_s


def _rank_progress(rank: Rank, now: float) -> RankProgress:
    if rank.left_at is not None:
        activity = f"left: {rank.detail}" if rank.detail else "released"
    elif not rank.up:
        activity = "restarting"
    elif rank.batches and (task := next(iter(rank.batches[0].tasks.values()), None)):
        what = "final" if rank.batches[0].final else task.state.device_op.describe(task.candidate)
        activity = f"{task.state.problem.text} {what}"
    else:
        activity = "idle"
    wall_s = rank.summary(now).wall_s
    return RankProgress(
        rank=rank.number,
        host=rank.info.host,
        device=rank.info.device.id,
        activity=activity,
        trials=rank.trials,
        busy=rank.busy_s / wall_s if wall_s else 0.0,
        silent_s=max(0.0, now - rank.heard_at) if rank.batches else 0.0,
        left=bool(rank.detail),
    )


def _geometry_progress(state: SearchState) -> GeometryProgress:
    return GeometryProgress(
        operation=state.device_op.operation.name,
        device=state.device_op.device.id,
        geometry=state.problem.text,
        state="searching" if state.is_before_final else state.phase,
        done=state.spent,
        planned=state.planned,
        best=state.device_op.describe(state.best) if state.best else "",
        best_us=state.best_us,
        default_us=state.default_us,
        points=state.problem.work.points,
    )


class Counts(NamedTuple):
    """A run's totals at one moment."""

    at: float
    done: int
    measured: int
    compiled: int


class RateEstimator:
    """How fast a run goes, and how long it has left."""

    def __init__(self) -> None:
        self._points: deque[Counts] = deque()
        self._began = 0.0

    def add(self, point: Counts) -> None:
        if not self._points:
            self._began = point.at
        self._points.append(point)
        while point.at - self._points[0].at > _LONGEST_WINDOW_S:
            self._points.popleft()

    def rate(self, count: str, window_s: float = _RATE_WINDOW_S, events: int = _RATE_EVENTS) -> float:
        """The recent rate, per second, of one field of `Counts`."""
        seconds, amount = 0.0, 0
        for point in reversed(self._points):
            last = self._points[-1]
            seconds, amount = last.at - point.at, getattr(last, count) - getattr(point, count)
            if seconds >= window_s and amount >= events:
                break
        return amount / seconds if seconds else 0.0

    def left_s(self, remaining: int) -> float | None:
        """The time left, by the rate in the later half of the run. None early on, and when only finals remain."""
        age_s = self._points[-1].at - self._began if self._points else 0.0
        if age_s < _WARM_UP_S or remaining <= 0:
            return None
        pace = self.rate("done", age_s / 2)
        return remaining / pace if pace > 0 else None
