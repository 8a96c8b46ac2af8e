"""The policy of --time for one device: in which order problems open and are served, and when each search must end."""

import heapq
import math
from collections.abc import Collection, Iterable, Sequence

from warptune.orchestrator.scheduling.ranks import Rank
from warptune.orchestrator.scheduling.state import Phase, SearchState

_LEAST_GAIN = 0.05  # that is expected of a first trial, however sure a model is that there is none
_CLOSING_SLACK = 1.3  # on the time of a final alone
_OVERTIME_S = 3.0  # past --time, for finals to begin
_LARGE_BYTES = 1 << 27  # moved by one call: from here on, inputs take seconds to make
_LEAST_SHARE = 0.25  # of an equal one, however small its weighted time


class NoTimeBudget:
    """The policy without --time: problems keep their order, and nothing is hurried."""

    takes_turns = False  # as many problems as fit are open, and share the ranks
    is_late = False  # the finals will end after the overtime, so none waits for a quiet machine
    paused: Collection[SearchState] = ()  # propose nothing, since other problems are worth more
    held: Collection[SearchState] = ()  # have had their share, and get no rank while others are being finished

    def add(self, state: SearchState) -> tuple[int, float]:
        """Counts a new problem, and returns its key in the order of opening."""
        return 0, 0.0

    def remove(self, states: Sequence[SearchState]) -> None:
        """Stops counting problems that have ended."""

    def saw_final(self, seconds: float) -> None:
        """Learns how long a final takes."""

    def in_order(self, states: Iterable[SearchState]) -> Iterable[SearchState]:
        """The open problems, in the order in which ranks should serve them."""
        return states

    def holds_back(self, state: SearchState, preparers: int) -> bool:
        """Whether a waiting problem must stay closed, though there is room for it."""
        return False

    def is_pressed(self, state: SearchState) -> bool:
        """Whether there is no time for a final with all of a problem's leaders."""
        return False


class TimeBudget(NoTimeBudget):
    """Shares the time to a deadline by each problem's weighted run time, and keeps back enough for every final."""

    takes_turns = True

    def __init__(self, deadline: float, open: Collection[SearchState], ranks: Sequence[Rank]) -> None:
        """Reads the window's own `open` and `ranks` as they change."""
        self.deadline, self._open, self._ranks = deadline, open, ranks
        self.paused: set[SearchState] = set()
        self.held: set[SearchState] = set()
        self._closing: set[SearchState] = set()  # their searches were cut off
        self._unfinished, self._total_weight = 0, 0.0  # of the open and the waiting
        self._closing_s = 0.5  # a rank's time for one problem's set-up, defaults and final
        self._finals = 0
        self._spare_s = math.inf  # what the finals of all are expected to leave

    def add(self, state: SearchState) -> tuple[int, float]:
        self._unfinished += 1
        self._total_weight += _weighted_time(state)
        return _size_class(state), -_weighted_time(state)

    def remove(self, states: Sequence[SearchState]) -> None:
        self._unfinished -= len(states)
        self._total_weight -= sum(map(_weighted_time, states))

    def saw_final(self, seconds: float) -> None:
        self._finals += 1
        self._closing_s += (_CLOSING_SLACK * seconds - self._closing_s) / min(self._finals, 4)

    def in_order(self, states: Iterable[SearchState]) -> Iterable[SearchState]:
        def time_per_stake(state: SearchState) -> float:
            return state.spent * (state.residency.trial_s or 0) / max(_weighted_time(state), 1e-9)

        return sorted(states, key=lambda state: (state not in self._closing, time_per_stake(state)))

    def holds_back(self, state: SearchState, preparers: int) -> bool:
        # A large one's inputs take the compilers' time and its trials the ranks', so it waits for smaller ones.
        # Few are open at once: if time runs out, it is better to have finished some than to have begun all.
        if not (size_class := _size_class(state)):
            return False
        is_crowded = len(self._open) >= max(len(self._ranks) + 1, preparers)
        smaller = (other for other in self._open if _size_class(other) < size_class)
        return is_crowded or any(other.pending or other.reserved or other.phase == Phase.SEARCHING for other in smaller)

    def is_pressed(self, state: SearchState) -> bool:
        return 2 * self._final_s(state) > self._spare_s + _OVERTIME_S  # a full final may take three times the reserve

    def close_searches(self, now: float) -> list[SearchState]:
        """Chooses the searches to cut off now: they have had their share of the time that the finals will leave.

        They go a few at a time, the lightest first, because each final corrects the estimate of what the rest need.
        """
        opened, waiting = len(self._open), self._unfinished - len(self._open)
        searching = [state for state in self._open if state.is_before_final and state not in self._closing]
        reserve_s = (waiting * self._closing_s + sum(map(self._final_s, self._open))) / max(1, len(self._ranks))
        self._spare_s = self.deadline - now - reserve_s
        self.is_late = self._spare_s < -_OVERTIME_S
        due = searching if now > self.deadline else []
        if self._ranks and now <= self.deadline:
            ready_at = min(rank.joined_at for rank in self._ranks)
            for state in searching:
                part = max(_weighted_time(state) / max(self._total_weight, 1e-9), _LEAST_SHARE / self._unfinished)
                share = min(1.0, part * opened) if waiting else 1.0
                began = max(state.residency.opened_at, ready_at)
                if now - began >= share * (self.deadline - reserve_s - began):
                    due.append(state)
            self.held = self.held.difference(searching).union(due)
            due = heapq.nsmallest(len(self._ranks) + 1 - (opened - len(searching)), due, key=_weighted_time)
        self._closing.update(due)
        self.held.difference_update(due)
        self.paused.difference_update(due)
        return due

    def refocus(self) -> list[SearchState]:
        """Pauses all searches but those whose next trials should save the most. Returns those that resume."""
        searching = [s for s in self._open if s.plan.forecaster and s.phase == Phase.SEARCHING and s not in self.held]
        promising = set(heapq.nlargest(len(self._ranks) + 1, searching, key=_worth))
        resumed = promising & self.paused
        self.paused = self.paused.union(searching) - promising
        return sorted(resumed, key=lambda state: state.problem.id)

    def overdue(self, now: float) -> list[SearchState]:
        """The open problems to give up. A final that has begun may end, or slow kernels would never get a winner."""
        if now <= self.deadline + _OVERTIME_S:
            return []
        begun = {rank.batches[0].state for rank in self._ranks if rank.up and rank.batches and rank.batches[0].final}
        return [state for state in self._open if state not in begun]

    def _final_s(self, state: SearchState) -> float:
        return max(self._closing_s, 10 * (state.residency.trial_s or 0))


def _size_class(state: SearchState) -> int:
    """A problem's size class: 0 for most, then one for each factor of four."""
    moved = state.problem.work.bytes
    return 0 if moved < _LARGE_BYTES else 1 + int(math.log2(moved / _LARGE_BYTES) / 2)


def _weighted_time(state: SearchState) -> float:
    """A problem's part in the weighted total time, as far as that can be told before anything is measured."""
    work = state.problem.work
    return state.problem.weight * (work.flops + work.bytes + work.points or 1.0)


def _worth(state: SearchState) -> float:
    """The weighted time that a second of a problem's search is expected to save."""
    assert state.plan.forecaster is not None
    if state.best_us is None:
        return math.inf
    gain = max(state.plan.forecaster.expected_gain(state.view), _LEAST_GAIN / (1 + state.spent))
    return state.problem.weight * state.best_us * gain / max(state.plan.cost_s(state, None), 1e-9)
