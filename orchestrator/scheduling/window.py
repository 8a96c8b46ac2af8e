"""Which of a device's problems are open: enough to keep its ranks busy, within memory and within --time."""

import heapq
from collections.abc import Iterable

from warptune.orchestrator.problem import Problem, Stage
from warptune.orchestrator.scheduling.control import Control
from warptune.orchestrator.scheduling.dispatching import Rank

_OPEN_PER_RANK, _FEWEST_OPEN = 2, 32
_FOOTPRINT_PER_BYTE_MOVED = 3  # an array, its pristine copy and the expected result
_DEVICE_SHARE = 0.8
_DOUBT = 0.05  # the gain that is expected of a first trial, however sure a model is that there is none
_CLOSING_SLACK = 1.3  # on the time of a final alone


class Window:
    def __init__(self, timed: bool) -> None:
        """When `timed`, those with the most at stake go first; otherwise they keep their order."""
        self.open: dict[Problem, None] = {}  # oldest first
        self.ranks: list[Rank] = []
        self.gathering: set[Rank] = set()  # get no more work, so that one trial can have them all
        self.control = Control()
        self.is_timed = timed
        self._waiting: list[tuple[float, int, Problem]] = []
        self._stake = 0.0  # of all that are unfinished
        self._largest = 0
        self._closing_s = 0.5  # a rank's time for one problem's set-up, defaults and final
        self._finals = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self.open)

    @property
    def most_open(self) -> int:
        return min(len(self), max(_FEWEST_OPEN, _OPEN_PER_RANK * len(self.ranks)))

    @property
    def next(self) -> Problem | None:
        return self._waiting[0][2] if self._waiting else None

    def add(self, problem: Problem) -> None:
        heapq.heappush(self._waiting, (-_stake(problem) if self.is_timed else 0.0, problem.id, problem))
        self._stake += _stake(problem)

    def queue(self) -> Iterable[Problem]:
        """The open problems, in the order in which ranks should serve them. Under --time they take turns."""
        if not self.is_timed:
            return self.open
        return sorted(self.open, key=lambda p: (not p.is_closing, p.spent * (p.trial_s or 0) / max(_stake(p), 1e-9)))

    def may_open(self, starved: bool, preparers: int, host_bytes: int) -> bool:
        """One more than the ranks is always open if it fits; further ones only while ranks lack work."""
        if self.next is None or len(self.open) >= self.most_open:
            return False
        if not self.open:
            return True
        if len(self.open) > len(self.ranks):
            preparing = sum(not problem.footprint for problem in self.open)
            if not (starved or self.is_timed) or preparing >= preparers:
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
        self._finals += 1
        self._closing_s += (_CLOSING_SLACK * seconds - self._closing_s) / min(self._finals, 4)

    def out_of_time(self, now: float, deadline: float) -> list[Problem]:
        """Problems to finish now, since they have had their share of the time that the finals of all will leave.

        They go a few at a time, the lightest first, because each final corrects the estimate of what the rest need.
        """
        searching = [problem for problem in self.open if problem.stage == Stage.SEARCHING and not problem.is_closing]
        if now > deadline or not self.ranks:
            return searching if now > deadline else []
        reserve_s = (len(self._waiting) * self._closing_s + sum(map(self._final_s, self.open))) / len(self.ranks)
        ready_at, due = min(rank.account.joined_at for rank in self.ranks), []
        for problem in searching:
            share = min(1.0, _stake(problem) * len(self.open) / max(self._stake, 1e-9)) if self._waiting else 1.0
            began = max(problem.opened_at, ready_at)
            problem.yields_to_finals = now - began >= share * (deadline - reserve_s - began)
            due += [problem] if problem.yields_to_finals else []
        return heapq.nsmallest(len(self.ranks) + 1 - (len(self.open) - len(searching)), due, key=_stake)

    def focus(self) -> list[Problem]:
        """Under --time, pauses all but those whose next trials should save the most. Returns those that resume."""
        searching = [
            p
            for p in self.open
            if not (p.exhausted or p.yields_to_finals) and hasattr(p.target.strategy, "expected_gain")
        ]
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
    gain = max(gain, _DOUBT / (1 + problem.spent))
    return problem.weight * problem.best_us * gain / max(problem.cost_s(None), 1e-9)
