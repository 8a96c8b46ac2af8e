"""What the search shares between geometries for one solver, and the jobs that it makes of that."""

import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from warptune.orchestrator.search.acquisition import Ranking
from warptune.orchestrator.search.analogy import AnalogyJob
from warptune.orchestrator.search.evidence import Evidence
from warptune.orchestrator.search.features import Coding, Floats
from warptune.orchestrator.search.gaussian import geometry_weights, prior_settings
from warptune.orchestrator.search.pool import Pool
from warptune.orchestrator.search.ranking import RankingJob
from warptune.tasks.space import Space

Job = Callable[[], Ranking]

_RANDOM_STARTS = 10
_START_CHOICES = 6  # a start is the roundest of so many random configs
_OFFERED = 1024  # of the pool, to one job
_CLIMBERS = 4  # leaders whose surroundings are offered too
_PROBE_SHARE = 0.3  # of a geometry's jobs, once it has enough results for its leader to mean something
_PROBE_AFTER = 10
_PROBE_NEIGHBOURS = 3
_FEWEST_PROBES = 3
_MOST_PENDING = 64
_REFIT_GROWTH = 1.15
_REFIT_EVERY = 64
_FIT_STEPS = 5
_THOROUGH = 128  # results, for a neighbour to serve as an analogy
_ANALOGY_TRIALS = 12  # after these, a geometry has shown what it has in common with others
_ANALOGY_LEADERS = 32
_ANALOGY_OVERLAP = 0.6


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    problem: int
    allows: Callable[[int], bool]
    closed: Collection[int]  # tried, or known to be invalid
    pending: Sequence[int]
    carried: Sequence[int]  # what is left of the previous ranking
    count: int


class Learner:
    def __init__(self, solver: int, space: Space, default: Sequence[int], geometries: Floats, seed: int) -> None:
        self.solver, self.evidence = solver, Evidence(geometries)
        self.pool = Pool(space, default, f"{seed}/{solver}/pool")
        self._rng = random.Random(f"{seed}/{solver}")
        self._coding = Coding(list(space.params.values()))
        self.settings = prior_settings(self._coding.width, geometries.shape[1])
        self.told = 0  # results of this run's geometries
        self._fit_due = 0.0

    @property
    def can_model(self) -> bool:
        return self.evidence.size >= _RANDOM_STARTS

    def neighbours(self, problem: int, least: int = 2) -> list[int]:
        return self.evidence.neighbours(problem, geometry_weights(self.settings, self._coding.width), least)

    def starts(self, allows: Callable[[int], bool]) -> list[int]:
        """A few random configs, the roundest first."""
        drawn = self.pool.sample(_START_CHOICES, allows)
        return [drawn[n] for n in np.argsort(self._coding.oddness(self.pool.positions(drawn)), kind="stable")]

    def job(self, request: Request) -> Job:
        nothing = partial(Ranking, problem=request.problem, solver=self.solver, configs=[])
        return self._analogy(request) or self._ranking(request) or nothing

    def _analogy(self, request: Request) -> AnalogyJob | None:
        own = self.evidence.results[request.problem]
        if len(own.times) + len(request.pending) >= _ANALOGY_TRIALS:
            return None
        neighbours = self.neighbours(request.problem, _THOROUGH)
        favourites = self.evidence.favourites(neighbours, _ANALOGY_LEADERS)
        candidates = [config for config in favourites if config not in request.closed and request.allows(config)]
        if not candidates:
            return None
        others = [self.evidence.results[other] for other in neighbours]
        measured = [config for config in own.times if any(config in other.times for other in others)]
        columns = [*measured, *request.pending, *candidates]
        theirs = np.array([[other.speed(c) if c in other.times else math.nan for c in columns] for other in others])
        if np.isfinite(theirs).mean() < _ANALOGY_OVERLAP:
            return None
        return AnalogyJob(
            problem=request.problem,
            solver=self.solver,
            theirs=theirs,
            own=np.array([own.speed(config) for config in measured]),
            pending=len(request.pending),
            candidates=candidates,
            count=request.count,
        )

    def _ranking(self, request: Request) -> RankingJob | None:
        neighbours = self.neighbours(request.problem)
        candidates = self._probes(request, neighbours) or self._candidates(
            request, self.evidence.favourites(neighbours)
        )
        rows = self.evidence.relevant(request.problem, neighbours)
        if not candidates or not rows:
            return None
        owners, measured, speeds = zip(*rows, strict=True)
        return RankingJob(
            problem=request.problem,
            solver=self.solver,
            seed=self._rng.getrandbits(32),
            coding=self._coding,
            geometries=self.evidence.features[[request.problem, *neighbours]],
            measured=self.pool.positions(measured),
            owners=np.array(owners),
            speeds=np.array(speeds),
            pending=self.pool.positions(request.pending[-_MOST_PENDING:]),
            candidates=candidates,
            positions=self.pool.positions(candidates),
            settings=self.settings,
            fit_steps=self._fit_steps(),
            count=request.count,
        )

    def _probes(self, request: Request, neighbours: Sequence[int]) -> list[int]:
        """Now and then, only the single steps from the leader that nobody nearby has taken.

        Geometries that follow each other's leaders agree early, and the model grows sure of what none has tested.
        """
        own = self.evidence.results[request.problem]
        if len(own.times) < _PROBE_AFTER or self._rng.random() >= _PROBE_SHARE:
            return []
        known = [request.closed, *(self.evidence.results[other].times for other in neighbours[:_PROBE_NEIGHBOURS])]
        steps = dict.fromkeys(config for leader in own.leaders(1) for config in self.pool.around(leader))
        probes = [config for config in steps if not any(config in each for each in known) and request.allows(config)]
        return probes if len(probes) >= _FEWEST_PROBES else []

    def _candidates(self, request: Request, favourites: Sequence[int]) -> list[int]:
        """Random configs, the neighbours' best, and the surroundings of the most promising."""
        centres = [*self.evidence.results[request.problem].leaders(_CLIMBERS), *favourites[:2], *request.carried[:1]]
        nearby = dict.fromkeys(config for centre in centres for config in self.pool.around(centre))
        offered = [*request.carried, *favourites, *filter(request.allows, nearby)]
        offered += self.pool.sample(_OFFERED, request.allows)
        return [config for config in dict.fromkeys(offered) if config not in request.closed]

    def _fit_steps(self) -> int:
        """The settings are shared, and change slowly once there are many results."""
        if self.told < self._fit_due:
            return 0
        steps = _FIT_STEPS if self._fit_due else 2 * _FIT_STEPS
        self._fit_due = min((self.told + 1) * _REFIT_GROWTH, self.told + _REFIT_EVERY)
        return steps
