"""Which of a device's problems are open: enough to keep its ranks busy, within memory and within --time."""

from collections import deque
from collections.abc import Iterator

from warptune.orchestrator.dispatching import Rank
from warptune.orchestrator.problem import Problem, Stage

_OPEN_PER_RANK, _FEWEST_OPEN = 2, 32
_FOOTPRINT_PER_BYTE_MOVED = 3  # an array, its pristine copy and the expected result
_DEVICE_SHARE = 0.8


class Window:
    def __init__(self) -> None:
        self.waiting: deque[Problem] = deque()
        self.open: dict[Problem, None] = {}  # oldest first
        self.ranks: list[Rank] = []
        self._largest = 0
        self._closing_s = 0.5  # a rank's time for one problem's set-up and final

    def __len__(self) -> int:
        return len(self.waiting) + len(self.open)

    def may_open(self, starved: bool, preparers: int, host_bytes: int) -> bool:
        """One more than the ranks is always open if it fits; further ones only while ranks lack work."""
        if not self.waiting or len(self.open) >= max(_FEWEST_OPEN, _OPEN_PER_RANK * len(self.ranks)):
            return False
        if not self.open:
            return True
        preparing = [problem for problem in self.open if not problem.footprint]
        if len(self.open) > len(self.ranks) and (not starved or len(preparing) >= preparers):
            return False
        device_bytes = _DEVICE_SHARE * sum(rank.account.info.capacity_bytes for rank in self.ranks)
        needed = sum(map(self._footprint, [*self.open, self.waiting[0]]))
        return needed <= min(host_bytes, device_bytes or host_bytes)

    def open_next(self, now: float) -> Problem:
        problem = self.waiting.popleft()
        problem.stage, problem.opened_at = Stage.SEARCHING, now
        self.open[problem] = None
        return problem

    def saw_footprint(self, footprint: int) -> None:
        self._largest = max(self._largest, footprint)

    def saw_final(self, seconds: float) -> None:
        self._closing_s += (seconds - self._closing_s) / 4

    def out_of_time(self, now: float, deadline: float) -> Iterator[Problem]:
        """Open problems that have had their share of what the finals of all will leave."""
        search_ends = deadline - len(self) * self._closing_s / max(1, len(self.ranks))
        for problem in self.open:
            share = (search_ends - problem.opened_at) * len(self.open) / len(self)
            if problem.stage == Stage.SEARCHING and now - problem.opened_at >= share:
                yield problem

    def _footprint(self, problem: Problem) -> float:
        return problem.footprint or _FOOTPRINT_PER_BYTE_MOVED * problem.work.bytes or self._largest
