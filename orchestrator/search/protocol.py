"""What the scheduler and a strategy say to each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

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

    def cost_s(self, candidate: Candidate) -> float:
        """What trying it adds to the run: a mean trial, plus a mean compile unless its binary exists or is on its way.

        Each is divided by the number of workers that do it. Above zero; only ratios matter.
        """


class Hint(NamedTuple):
    """A result from the db that is not one of this run's own: it steers the search, and is never selected."""

    geometry: Mapping[str, Scalar]
    candidate: Candidate
    time_us: float | None
    origin: str = ""  # empty for this device and build; otherwise any label that is the same where times compare


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    """One operation on one device, over all of its geometries."""

    spaces: Sequence[Space]
    defaults: Sequence[Candidate]  # by solver. The scheduler measures these by itself
    problems: Sequence[SearchProblem]
    budget: int | None  # the scheduler enforces it
    seed: int
    timed: bool = False  # the scheduler stops the run on time, so a strategy need not stop by itself
    hints: Callable[[], Sequence[Hint]] = tuple  # reads the db, so call it once, and only if they are needed


class Strategy(Protocol):
    def ask(self, problem: SearchProblem, limit: int) -> list[Candidate] | None:
        """Up to `limit` distinct, valid, untried candidates, without blocking.

        An empty list means "ask again after the next result", and None that this geometry needs no more.
        """

    def tell(self, problem: SearchProblem, candidate: Candidate, time_us: float | None) -> None:
        """Called once per result, in any order, also for those already in the db. A failure has no time.

        Under the energy objective, this time and those of hints are microjoules.
        """


@runtime_checkable
class Modelling(Protocol):
    """Optional, for a strategy with heavy work. Its `ask` may also return an empty list until a job is done."""

    def next_job(self) -> Callable[[], object] | None:
        """A pure, picklable function to run elsewhere, if one is due. Call it after `ask`; several may be out."""

    def job_done(self, result: object) -> None:
        """What a job returned, in any order."""


@runtime_checkable
class Forecasting(Protocol):
    """Optional, for a strategy that can say where more trials would pay."""

    def expected_gain(self, problem: SearchProblem) -> float:
        """The share of this geometry's best time that one more trial is expected to save."""


StrategyFactory = Callable[[Search], Strategy]
