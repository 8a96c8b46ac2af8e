"""Which of a device's problems are open: enough to keep its ranks busy, within memory and within --time."""

import heapq
import math
from collections.abc import Iterable

from warptune.orchestrator.problem import Problem, Stage
from warptune.orchestrator.scheduling.control import Control
from warptune.orchestrator.scheduling.dispatching import Rank
from warptune.tasks.dataset import RECHECK_SEED

_OPEN_PER_RANK, _FEWEST_OPEN = 2, 32
_FOOTPRINT_PER_BYTE_MOVED = 3  # an array, its pristine copy and the expected result
_DEVICE_SHARE = 0.8
_DOUBT = 0.05  # the gain that is expected of a first trial, however sure a model is that there is none
_CLOSING_SLACK = 1.3  # on the time of a final alone
_OVERTIME_S = 3.0  # past --time, for finals to begin
_BULKY_BYTES = 1 << 27  # moved by one call: from here on, inputs take seconds to make
_LEAST_SHARE = 0.25  # of an equal one, however little is at stake


class Window:
    def __init__(self, timed: bool) -> None:
        """When `timed`, they go by their bulk, and then the most at stake first; otherwise they keep their order."""
        self.open: dict[Problem, None] = {}  # oldest first
        self.ranks: list[Rank] = []
        self.gathering: set[Rank] = set()  # get no more work, so that one trial can have them all
        self.control = Control()
        self.is_timed = timed
        self._waiting: list[tuple[tuple[int, float], int, Problem]] = []
        self._stake = 0.0  # of all that are unfinished
        self._largest = 0
        self._closing_s = 0.5  # a rank's time for one problem's set-up, defaults and final
        self._finals = 0
        self._spare_s = math.inf  # what the finals of all are expected to leave of --time

    def __len__(self) -> int:
        return len(self._waiting) + len(self.open)

    @property
    def most_open(self) -> int:
        return min(len(self), max(_FEWEST_OPEN, _OPEN_PER_RANK * len(self.ranks)))

    @property
    def next(self) -> Problem | None:
        return self._waiting[0][2] if self._waiting else None

    def add(self, problem: Problem) -> None:
        order = (_bulk(problem), -_stake(problem)) if self.is_timed else (0, 0.0)
        heapq.heappush(self._waiting, (order, problem.id, problem))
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
        if self.is_timed and self._would_hold_up_others(self.next, preparers):
            return False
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
        finals_s = len(self._waiting) * self._closing_s + sum(map(self._final_s, self.open))
        reserve_s = finals_s / max(1, len(self.ranks))
        self._spare_s = deadline - now - reserve_s
        if now > deadline or not self.ranks:
            return searching if now > deadline else []
        ready_at, due = min(rank.account.joined_at for rank in self.ranks), []
        for problem in searching:
            part = max(_stake(problem) / max(self._stake, 1e-9), _LEAST_SHARE / len(self))
            share = min(1.0, part * len(self.open)) if self._waiting else 1.0
            began = max(problem.opened_at, ready_at)
            problem.yields_to_finals = now - began >= share * (deadline - reserve_s - began)
            due += [problem] if problem.yields_to_finals else []
        return heapq.nsmallest(len(self.ranks) + 1 - (len(self.open) - len(searching)), due, key=_stake)

    @property
    def is_late(self) -> bool:
        return self._spare_s < -_OVERTIME_S

    def is_pressed(self, problem: Problem) -> bool:
        """Whether --time has no room for a final with all of its leaders, which may take three times the reserve."""
        return 2 * self._final_s(problem) > self._spare_s + _OVERTIME_S

    def overdue(self, now: float, deadline: float) -> list[Problem]:
        """Problems to give up. A final that a rank has begun may end, or slow kernels would never get a winner."""
        if now <= deadline + _OVERTIME_S:
            return []
        begun = {rank.batches[0].problem for rank in self.ranks if rank.up and rank.batches and rank.batches[0].final}
        return [problem for problem in self.open if problem not in begun]

    def focus(self) -> list[Problem]:
        """Under --time, pauses all but those whose next trials should save the most. Returns those that resume."""
        searching = [p for p in self.open if p.device_op.forecaster and not (p.exhausted or p.yields_to_finals)]
        promising = set(heapq.nlargest(len(self.ranks) + 1, searching, key=_worth))
        resumed = [problem for problem in promising if problem.paused]
        for problem in searching:
            problem.paused = problem not in promising
        return sorted(resumed, key=lambda problem: problem.id)

    def _would_hold_up_others(self, problem: Problem, preparers: int) -> bool:
        """A bulky one's inputs take the compilers' time and its trials the ranks', so it waits for smaller ones.

        Few are open at once: if time runs out, it is better to have finished some than to have begun all.
        """
        if not (bulk := _bulk(problem)):
            return False
        is_crowded = len(self.open) >= max(len(self.ranks) + 1, preparers)
        return is_crowded or any(_bulk(other) < bulk and _has_more(other) for other in self.open)

    def _final_s(self, problem: Problem) -> float:
        fresh_inputs_s = problem.preparing_s if _bulk(problem) and RECHECK_SEED not in problem.datasets else 0.0
        return max(self._closing_s, 10 * (problem.trial_s or 0)) + fresh_inputs_s

    def _footprint(self, problem: Problem) -> float:
        return problem.footprint or _FOOTPRINT_PER_BYTE_MOVED * problem.work.bytes or self._largest


def _bulk(problem: Problem) -> int:
    """0 for most. From 1 on, a class for each factor of four in size."""
    return 0 if problem.work.bytes < _BULKY_BYTES else 1 + int(math.log2(problem.work.bytes / _BULKY_BYTES) / 2)


def _has_more(problem: Problem) -> bool:
    """To compile or to try."""
    return bool(problem.pending or problem.reserved) or not problem.exhausted


def _stake(problem: Problem) -> float:
    """Its part in the weighted total time, as far as that can be told before anything is measured."""
    return problem.weight * (problem.work.flops + problem.work.bytes + problem.work.points or 1.0)


def _worth(problem: Problem) -> float:
    """The weighted time that a second of its search is expected to save."""
    assert problem.device_op.forecaster is not None
    if problem.best_us is None:
        return math.inf
    gain = max(problem.device_op.forecaster.expected_gain(problem), _DOUBT / (1 + problem.spent))
    return problem.weight * problem.best_us * gain / max(problem.cost_s(None), 1e-9)
