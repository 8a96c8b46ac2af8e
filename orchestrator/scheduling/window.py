"""Which of a device's problems are open: enough to keep its ranks busy, and no more than fit in memory."""

import heapq
import math

from warptune.orchestrator.scheduling.canary import Canary
from warptune.orchestrator.scheduling.ranks import InFlightBatch, Rank
from warptune.orchestrator.scheduling.state import SearchState
from warptune.orchestrator.scheduling.time_budget import NoTimeBudget, TimeBudget
from warptune.tasks.spec.command import Command

_OPEN_PER_RANK, _FEWEST_OPEN = 2, 32
_FOOTPRINT_PER_BYTE_MOVED = 3  # an array, its pristine copy and the expected result
_DEVICE_SHARE = 0.8


class Window:
    """One model of device: its ranks, its open problems, and those that wait. Its length counts both."""

    def __init__(self, deadline: float | None) -> None:
        self.open: dict[SearchState, None] = {}  # oldest first
        self.ranks: list[Rank] = []
        self.canary = Canary()
        self.time = NoTimeBudget() if deadline is None else TimeBudget(deadline, self.open, self.ranks)
        # A batch that waits for all of its ranks to be idle. There is one at a time, so two cannot deadlock.
        self.gathering: InFlightBatch | None = None
        self._most_unmoved = 0.0  # bytes by which a footprint has passed what its `work` suggested
        self._waiting: list[tuple[tuple[int, float], int, SearchState]] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self.open)

    @property
    def most_open(self) -> int:
        return min(len(self), max(_FEWEST_OPEN, _OPEN_PER_RANK * len(self.ranks)))

    @property
    def next(self) -> SearchState | None:
        return self._waiting[0][2] if self._waiting else None

    @property
    def ranks_needed(self) -> float:
        """The most ranks that the rest of the work can use. It keeps two, to tell a sick rank from a bad config."""
        if not self:
            return 0
        in_doubt = any(rank.suspects or self.canary.is_failing(rank.number) for rank in self.ranks)
        if self.next or in_doubt or any(rank.refusals.keys() & self.open.keys() for rank in self.ranks):
            return math.inf
        solvers = (build.solver for state in self.open for build in state.device_op.builds)
        if any(isinstance(solver, Command) and solver.ranks is not None for solver in solvers):
            return math.inf  # a trial may take them all
        searching = (state for state in self.open if state.is_before_final)
        return max(2, len(self.open) + sum(max(len(s.pending), s.planned - s.spent) for s in searching))

    def add(self, state: SearchState) -> None:
        heapq.heappush(self._waiting, (self.time.add(state), state.problem.id, state))

    def may_open(self, starved: bool, preparers: int, host_bytes: int) -> bool:
        """Whether to open the next problem: one more than the ranks if it fits, further ones while ranks lack work.

        Problems that take turns are all opened, as far as they fit.
        """
        if self.next is None or len(self.open) >= self.most_open:
            return False
        if not self.open:
            return True
        if self.time.holds_back(self.next, preparers):
            return False
        if len(self.open) > len(self.ranks):
            preparing = sum(not state.residency.footprint for state in self.open)
            if not (starved or self.time.takes_turns or self.next.plan.takes_turns) or preparing >= preparers:
                return False
        device_bytes = _DEVICE_SHARE * sum(rank.info.capacity_bytes for rank in self.ranks)
        needed = sum(map(self._footprint, [*self.open, self.next]))
        return needed <= min(host_bytes, device_bytes or host_bytes)

    def open_next(self, now: float) -> SearchState:
        _, _, state = heapq.heappop(self._waiting)
        state.residency.on_opened(now)
        self.open[state] = None
        return state

    def on_prepared(self, state: SearchState, footprint: int) -> None:
        self._most_unmoved = max(self._most_unmoved, footprint - _by_work(state))

    def close(self, state: SearchState) -> None:
        del self.open[state]
        self.time.remove([state])
        for rank in self.ranks if not self.canary.uses(state) else ():
            if rank.number in state.residency.holders:
                rank.releases.append(state.problem.id)

    def abandon_waiting(self) -> list[SearchState]:
        waiting, self._waiting = [state for _, _, state in self._waiting], []
        self.time.remove(waiting)
        return waiting

    def _footprint(self, state: SearchState) -> float:
        """Bytes on a rank. A call may read little of its arguments, as of a layer's experts, so `work` comes last."""
        return state.residency.footprint or state.known_footprint or _by_work(state) + self._most_unmoved


def _by_work(state: SearchState) -> float:
    return _FOOTPRINT_PER_BYTE_MOVED * state.problem.work.bytes
