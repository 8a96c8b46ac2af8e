"""What the scheduler and a strategy say to each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from warptune.tasks.space import Space
from warptune.tasks.values import Scalar


class Candidate(NamedTuple):
    solver: int  # position in `Search.spaces`
    config: int  # index in that space


class SearchProblem(Protocol):
    """One geometry, as a strategy sees it."""

    number: int  # position in `Search.problems`
    geometry: Mapping[str, Scalar]
    weight: float
    solvers: Sequence[int]  # those that apply

    def is_valid(self, candidate: Candidate) -> bool: ...

    def is_tried(self, candidate: Candidate) -> bool:
        """Whether it has a result or is on its way to one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    """One operation on one device, over all of its geometries."""

    spaces: Sequence[Space]
    defaults: Sequence[Candidate]  # by solver. The scheduler measures these by itself
    problems: Sequence[SearchProblem]
    budget: int | None  # the scheduler enforces it
    seed: int


class Strategy(Protocol):
    def ask(self, problem: SearchProblem, limit: int) -> list[Candidate] | None:
        """Up to `limit` distinct, valid, untried candidates, without blocking.

        An empty list means "ask again after the next result", and None that this geometry needs no more.
        """

    def tell(self, problem: SearchProblem, candidate: Candidate, time_us: float | None) -> None:
        """Called once per result, in any order, also for those already in the db. A failure has no time."""


StrategyFactory = Callable[[Search], Strategy]
