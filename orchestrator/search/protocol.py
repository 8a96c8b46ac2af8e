"""What the scheduler and a strategy say to each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from warptune.tasks.core.values import Scalar
from warptune.tasks.spec.space import Space

ANY_CONFIG = -1  # for `cost_s`: one that has not been compiled


class Candidate(NamedTuple):
    """One config of one solver."""

    solver: int  # position in `Search.spaces`
    config: int  # index in that space


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class SearchProblem:
    """One geometry, as a strategy sees it."""

    number: int  # position in `Search.problems`
    geometry: Mapping[str, Scalar]
    weight: float
    solvers: Sequence[int]  # those that apply
    is_valid: Callable[[Candidate], bool]
    is_tried: Callable[[Candidate], bool]  # whether it has a result or is on its way to one
    # What trying it adds to the run: a mean trial, plus a mean compile unless its binary exists or is on its way.
    # Each is divided by the number of workers that do it. Above zero; under a budget only ratios matter.
    cost_s: Callable[[Candidate], float]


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
    """Proposes configs and hears their results, by ask and tell."""

    def ask(self, problem: SearchProblem, limit: int) -> list[Candidate] | None:
        """Up to `limit` distinct, valid, untried candidates for `problem`, without blocking.

        An empty list means "ask again after the next result", and None that this geometry needs no more.
        """

    def tell(self, problem: SearchProblem, candidate: Candidate, time_us: float | None) -> None:
        """Takes the `time_us` of a `candidate` on a `problem`, which is None for a failure.

        Each result comes once, in any order, also those already in the perf-db. Under the energy objective, this time
        and those of hints are microjoules.
        """


@runtime_checkable
class Modelling(Protocol):
    """A strategy with heavy work to run elsewhere. Its `ask` may also return an empty list until a job is done."""

    def next_job(self) -> Callable[[], object] | None:
        """A pure, picklable function to run elsewhere, if one is due. Call it after `ask`; several may be out."""

    def job_done(self, result: object) -> None:
        """Takes what a job returned, in any order."""


@runtime_checkable
class Forecasting(Protocol):
    """A strategy that can say where more trials would pay."""

    def expected_gain(self, problem: SearchProblem) -> float:
        """The share of this geometry's best time that one more trial is expected to save."""


StrategyFactory = Callable[[Search], Strategy]
