"""Tells a bad rank from a bad config, by running one config that is known to work on every rank, now and then."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from warptune.orchestrator.problem import Problem, Task

_EVERY_S = 10.0
_MOST_SHARE = 0.02  # of a rank's time
_IN_A_ROW = 3
_AGAIN_S = 0.5
_SLOW = {"cuda": 1.25, "cpu": 2.0}  # times the other ranks' median. CPUs are shared with the rest of their machine


@dataclass(slots=True)
class _Record:
    due: float = 0.0
    times_us: deque[float] = field(default_factory=lambda: deque(maxlen=_IN_A_ROW))
    failures: int = 0  # in a row
    failing_since: float = 0.0


class Control:
    """Of one kind of device. With a single rank there is nothing to compare, and it does nothing."""

    def __init__(self) -> None:
        self.task: Task | None = None
        self._records: defaultdict[int, _Record] = defaultdict(_Record)
        self._passed_at = -1.0

    def adopt(self, task: Task) -> None:
        if self.task is None and task.width == 1:
            self.task = task

    def uses(self, problem: Problem) -> bool:
        return self.task is not None and self.task.problem is problem

    def drop(self) -> None:
        self.task = None
        self._records.clear()

    def is_due(self, rank: int, now: float) -> bool:
        return now >= self._records[rank].due

    def is_failing(self, rank: int) -> bool:
        return self._records[rank].failures > 0

    def passed(self, rank: int, time_us: float, cost_s: float, ranks: Sequence[int], now: float) -> str:
        """Why the rank should be set aside; empty if it should not."""
        assert self.task is not None
        record, self._passed_at = self._records[rank], now
        record.failures = 0
        record.times_us.append(time_us)
        others = [min(times) for other in ranks if other != rank and (times := self._records[other].times_us)]
        usual_us = statistics.median(others) if others else time_us
        limit_us = usual_us * _SLOW[self.task.problem.device_op.device.kind]
        record.due = now + (_AGAIN_S if time_us > limit_us or not others else max(_EVERY_S, cost_s / _MOST_SHARE))
        if len(record.times_us) == _IN_A_ROW and min(record.times_us) > limit_us:
            ratio = min(record.times_us) / usual_us
            return f"it was set aside as slow: a control measurement took {ratio:.1f} times as long as on other ranks"
        return ""

    def failed(self, rank: int, detail: str, ranks: Sequence[int], now: float) -> str:
        """Likewise. The fault is the rank's only if the control has worked elsewhere since it began."""
        record = self._records[rank]
        if not record.failures:
            record.failing_since = now
            for other in ranks:
                self._records[other].due = now
        record.failures += 1
        record.due = now + _AGAIN_S
        if all(map(self.is_failing, ranks)):
            self.drop()
        elif record.failures >= _IN_A_ROW and self._passed_at > record.failing_since:
            return f"it was set aside, since a config that works on other ranks keeps failing on it ({detail})"
        return ""
