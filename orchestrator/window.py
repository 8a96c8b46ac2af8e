"""Which of a device's problems are open: enough to keep its ranks busy, within memory and within --time."""

import heapq
from collections.abc import Iterator

from warptune.orchestrator.control import Control
from warptune.orchestrator.dispatching import Rank
from warptune.orchestrator.problem import Problem, Stage

_OPEN_PER_RANK, _FEWEST_OPEN = 2, 32
_FOOTPRINT_PER_BYTE_MOVED = 3  # an array, its pristine copy and the expected result
_DEVICE_SHARE = 0.8


class Window:
    def __init__(self, timed: bool) -> None:
        """When `timed`, those with the most at stake go first; otherwise they keep their order."""
        self.open: dict[Problem, None] = {}  # oldest first
        self.ranks: list[Rank] = []
        self.gathering: set[Rank] = set()  # get no more work, so that one trial can have them all
        self.control = Control()
        self._timed = timed
        self._waiting: list[tuple[float, int, Problem]] = []
        self._stake = 0.0  # of all that are unfinished
        self._largest = 0
        self._closing_s = 0.5  # a rank's time for one problem's set-up and final

    def __len__(self) -> int:
        return len(self._waiting) + len(self.open)

    @property
    def most_open(self) -> int:
        return min(len(self), max(_FEWEST_OPEN, _OPEN_PER_RANK * len(self.ranks)))

    @property
    def next(self) -> Problem | None:
        return self._waiting[0][2] if self._waiting else None

    def add(self, problem: Problem) -> None:
        heapq.heappush(self._waiting, (-_stake(problem) if self._timed else 0.0, problem.id, problem))
        self._stake += _stake(problem)

    def may_open(self, starved: bool, preparers: int, host_bytes: int) -> bool:
        """One more than the ranks is always open if it fits; further ones only while ranks lack work."""
        if self.next is None or len(self.open) >= self.most_open:
            return False
        if not self.open:
            return True
        if len(self.open) > len(self.ranks):
            preparing = sum(not problem.footprint for problem in self.open)
            if not (starved or self._timed) or preparing >= preparers:
                return False
        device_bytes = _DEVICE_SHARE * sum(rank.account.info.capacity_bytes for rank in self.ranks)
        needed = sum(map(self._footprint, [*self.open, self.next]))
        return needed <= min(host_bytes, device_bytes or host_bytes)

    def open_next(self, now: float) -> Problem:
        _, _, problem = heapq.heappop(self._waiting)
        problem.stage, problem.opened_at = Stage.SEARCHING, now
        self.open[problem] = None
        return problem

    def close(self, problem: Problem) -> None:
        del self.open[problem]
        self._stake -= _stake(problem)
        for rank in self.ranks if not self.control.uses(problem) else ():
            if rank.number in problem.holders:
                rank.releases.append(problem.id)

    def abandon_waiting(self) -> list[Problem]:
        waiting, self._waiting = [problem for _, _, problem in self._waiting], []
        self._stake -= sum(map(_stake, waiting))
        return waiting

    def saw_footprint(self, footprint: int) -> None:
        self._largest = max(self._largest, footprint)

    def saw_final(self, seconds: float) -> None:
        self._closing_s += (seconds - self._closing_s) / 4

    def out_of_time(self, now: float, deadline: float) -> Iterator[Problem]:
        """Open problems that have had their share of the time that the finals of all will leave."""
        closing_s = (len(self._waiting) * self._closing_s + sum(map(self._final_s, self.open))) / max(
            1, len(self.ranks)
        )
        for problem in self.open:
            share = min(1.0, _stake(problem) * len(self.open) / max(self._stake, 1e-9)) if self._waiting else 1.0
            is_due = now - problem.opened_at >= share * (deadline - closing_s - problem.opened_at)
            if is_due and problem.stage == Stage.SEARCHING and not problem.cut_short:
                yield problem

    def focus(self) -> list[Problem]:
        """Under --time, pauses all but those whose next trials should save the most. Returns those that resume."""
        searching = [p for p in self.open if not p.exhausted and hasattr(p.target.strategy, "expected_gain")]
        promising = set(heapq.nlargest(len(self.ranks) + 1, searching, key=_worth))
        resumed = [problem for problem in promising if problem.paused]
        for problem in searching:
            problem.paused = problem not in promising
        return sorted(resumed, key=lambda problem: problem.id)

    def _final_s(self, problem: Problem) -> float:
        return max(self._closing_s, 10 * (problem.trial_s or 0))

    def _footprint(self, problem: Problem) -> float:
        return problem.footprint or _FOOTPRINT_PER_BYTE_MOVED * problem.work.bytes or self._largest


def _stake(problem: Problem) -> float:
    """Its part in the weighted total time, as far as that can be told before anything is measured."""
    return problem.weight * (problem.work.flops + problem.work.bytes + problem.work.points or 1.0)


def _worth(problem: Problem) -> float:
    """The weighted time that a second of its search is expected to save."""
    if problem.best_us is None:
        return float("inf")
    gain: float = problem.target.strategy.expected_gain(problem)  # type: ignore[attr-defined]
    return problem.weight * problem.best_us * gain / max(problem.cost_s(None), 1e-9)
