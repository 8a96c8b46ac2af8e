"""Tells a bad rank from a bad config, by running one config that is known to work on every rank, now and then."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from warptune.orchestrator.scheduling.state import SearchState, Task

_EVERY_S = 10.0
_MOST_SHARE = 0.02  # of a rank's time
_IN_A_ROW = 3  # failed or slow runs before a rank is judged, since one may be chance
_AGAIN_S = 0.5


@dataclass(slots=True)
class _Record:
    due: float = 0.0
    times_us: deque[float] = field(default_factory=lambda: deque(maxlen=_IN_A_ROW))
    failures: int = 0  # in a row
    failing_since: float = 0.0


class Canary:
    """A config that works on one model of device, and each rank's record of it. With one rank it is never run."""

    def __init__(self) -> None:
        self.task: Task | None = None
        self._records: defaultdict[int, _Record] = defaultdict(_Record)
        self._passed_at = -1.0

    def adopt(self, task: Task) -> None:
        if self.task is None and task.width == 1:
            self.task = task

    def uses(self, state: SearchState) -> bool:
        return self.task is not None and self.task.state is state

    def drop(self) -> None:
        self.task = None
        self._records.clear()

    def is_due(self, rank: int, now: float) -> bool:
        return now >= self._records[rank].due

    def is_failing(self, rank: int) -> bool:
        return self._records[rank].failures > 0

    def passed(self, rank: int, time_us: float, cost_s: float, ranks: Sequence[int], now: float) -> str:
        """Records a pass. Returns why the rank should be set aside as slow, or an empty string."""
        assert self.task is not None
        record, self._passed_at = self._records[rank], now
        record.failures = 0
        record.times_us.append(time_us)
        others = [min(times) for other in ranks if other != rank and (times := self._records[other].times_us)]
        usual_us = statistics.median(others) if others else time_us
        limit_us = usual_us * self.task.state.device_op.device.platform.slow_rank_factor
        record.due = now + (_AGAIN_S if time_us > limit_us or not others else max(_EVERY_S, cost_s / _MOST_SHARE))
        if len(record.times_us) == _IN_A_ROW and min(record.times_us) > limit_us:
            ratio = min(record.times_us) / usual_us
            return f"it was set aside as slow: a canary measurement took {ratio:.1f} times as long as on other ranks"
        return ""

    def failed(self, rank: int, detail: str, ranks: Sequence[int], now: float) -> str:
        """Records a failure. Returns why the rank should be set aside, if the canary has since passed elsewhere."""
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
