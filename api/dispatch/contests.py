"""What is known of one geometry, and which implementation to try next. The caller holds the lock."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from warptune.dispatch.stopwatches import CallTimer
from warptune.tasks.core.values import Scalar

_MARGIN = 1.02  # a challenger must beat the winner by this, so that equals do not take turns
_SHORTEST_US = 1e-3  # for a call that the clock could not see
_MOST_DISTURBED = 20


@dataclass(eq=False, slots=True)
class TimedCall:
    """A timed call, from when it is chosen until its time is read."""

    name: str
    rivals: Sequence[str]
    timer: CallTimer
    is_warm: bool
    is_readable: bool = False  # it has returned, and counts


@dataclass(slots=True)
class _Score:
    samples_us: deque[float] = field(default_factory=deque)
    turns: int = 0
    returns: int = 0
    failures: int = 0  # in a row
    disturbed: int = 0


class GeometryState:
    """The samples, ranking and calls in flight of one geometry."""

    def __init__(self, geometry: dict[str, Scalar], samples: int, warmup: int) -> None:
        self.geometry, self._samples, self._warmup = geometry, samples, warmup
        self.standings: dict[str, tuple[float, ...]] = {}  # the samples of the last decision, best first
        self.gpu: int | None = None
        self.hint: str | None = None  # a file's winner, which is trusted until it is time to explore
        self.due: Callable[[], bool] | None = None  # whether it is
        self.keys: list[object] = []  # under which its plan is filed
        self.attempts: list[TimedCall] = []
        self._scores = defaultdict[str, _Score](_Score)
        self._has_new_samples = False

    def is_measured(self, name: str) -> bool:
        return len(self._scores[name].samples_us) >= self._samples

    def is_finished(self, name: str) -> bool:
        return self.is_measured(name) or self._scores[name].failures >= self._samples

    def settle(self, names: Sequence[str]) -> bool:
        """Whether the winner among `names` is known. One that keeps raising is given up, if another does not."""
        if not all(map(self.is_finished, names)) or not any(map(self.is_measured, names)):
            return False
        if self._has_new_samples:
            holder = next(iter(self.standings), None)
            measured = {name: tuple(one.samples_us) for name, one in self._scores.items() if self.is_measured(name)}
            order = sorted(measured, key=lambda name: median(measured[name]) / (_MARGIN if name == holder else 1))
            self.standings, self._has_new_samples = {name: measured[name] for name in order}, False
        return True

    def ranked(self, names: Sequence[str]) -> list[str]:
        """Ranks implementations by the last decision, then by what samples there are, then as given."""
        places = {name: place for place, name in enumerate(self.standings)}
        return sorted(
            names, key=lambda name: (places.get(name, math.inf), median(self._scores[name].samples_us or [math.inf]))
        )

    def next_to_time(self, names: Sequence[str]) -> str | None:
        """The next to time, round-robin, so that drift falls on all alike. None if enough are under way."""
        has_any = any(map(self.is_measured, names))
        wanted = [
            name
            for name in names
            if not (has_any and self.is_finished(name))
            and len(self._scores[name].samples_us) + sum(one.name == name for one in self.attempts) < self._samples
        ]
        return min(wanted, key=lambda name: self._scores[name].turns, default=None)

    def begin(self, name: str, rivals: Sequence[str], timer: CallTimer) -> TimedCall:
        score = self._scores[name]
        score.turns += 1
        self.attempts.append(TimedCall(name, rivals, timer, is_warm=score.returns >= self._warmup))
        return self.attempts[-1]

    def end(self, attempt: TimedCall, has_returned: bool, is_disturbed: bool) -> None:
        """Ends a timed call. One inside which a dispatcher explored does not count, unless that never stops."""
        if attempt not in self.attempts:  # of an earlier round
            return
        score = self._scores[attempt.name]
        score.returns += has_returned
        score.failures = 0 if has_returned else score.failures + 1
        score.disturbed += is_disturbed
        if has_returned and attempt.is_warm and (not is_disturbed or score.disturbed > _MOST_DISTURBED):
            attempt.is_readable = True
        else:
            self.attempts.remove(attempt)

    def collect(self) -> None:
        """Takes the times that are ready, and waits for none."""
        for attempt in [one for one in self.attempts if one.is_readable]:
            if (time_us := attempt.timer.read_us()) is not None:
                self.attempts.remove(attempt)
                samples = self._scores[attempt.name].samples_us
                samples.append(max(time_us, _SHORTEST_US))
                if len(samples) > self._samples:
                    samples.popleft()
                self.gpu, self._has_new_samples = attempt.timer.gpu, True
                self.settle(attempt.rivals)

    def reopen(self) -> None:
        self.hint, self.due, self.attempts = None, None, []
        self._scores = defaultdict(_Score, {name: _Score(returns=one.returns) for name, one in self._scores.items()})
