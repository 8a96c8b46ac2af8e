"""How fast a run goes, and how long it has left."""

from collections import deque
from typing import NamedTuple

_RATE_WINDOW_S, _RATE_EVENTS = 5.0, 5  # a rate looks back at least this far, and over this many
_WARM_UP_S = 6.0  # before that, set-up and an empty pipeline make any estimate far too long
_LONGEST_WINDOW_S = 300.0


class Point(NamedTuple):
    at: float
    done: int
    measured: int
    compiled: int


class Pace:
    def __init__(self) -> None:
        self._points: deque[Point] = deque()
        self._began = 0.0

    def add(self, point: Point) -> None:
        if not self._points:
            self._began = point.at
        self._points.append(point)
        while point.at - self._points[0].at > _LONGEST_WINDOW_S:
            self._points.popleft()

    def rate(self, count: str, window_s: float = _RATE_WINDOW_S, events: int = _RATE_EVENTS) -> float:
        """Per second, of one of a Point's counts."""
        seconds, amount = 0.0, 0
        for point in reversed(self._points):
            last = self._points[-1]
            seconds, amount = last.at - point.at, getattr(last, count) - getattr(point, count)
            if seconds >= window_s and amount >= events:
                break
        return amount / seconds if seconds else 0.0

    def left_s(self, remaining: int) -> float | None:
        """By the later half of the run. None early on, and when only finals remain."""
        age_s = self._points[-1].at - self._began if self._points else 0.0
        if age_s < _WARM_UP_S or remaining <= 0:
            return None
        pace = self.rate("done", age_s / 2)
        return remaining / pace if pace > 0 else None
