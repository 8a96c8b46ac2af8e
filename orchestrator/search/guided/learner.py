"""What the search shares between geometries for one solver, and the jobs that it makes of that."""

import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from warptune.orchestrator.search.guided.acquisition import Ranking
from warptune.orchestrator.search.guided.features import ConfigEncoder, Floats
from warptune.orchestrator.search.guided.gaussian_process import geometry_weights, prior_log_params
from warptune.orchestrator.search.guided.observations import TrainingData
from warptune.orchestrator.search.guided.pool import CandidatePool
from warptune.orchestrator.search.guided.ranking import RankingJob
from warptune.orchestrator.search.guided.warm_start import WarmStartJob
from warptune.tasks.spec.space import Space

ModelJob = Callable[[], Ranking]

_RANDOM_STARTS = 10
_START_CHOICES = 6  # a start is the roundest of so many random configs
_OFFERED = 1024  # of the pool, to one job
_LOCAL_CENTRES = 4  # leaders whose surroundings are offered too
_PROBE_SHARE = 0.3  # of a geometry's jobs, once it has enough results for its leader to mean something
_PROBE_AFTER = 10
_PROBE_NEIGHBOURS = 3
_FEWEST_PROBES = 3
_MOST_PENDING = 64
_REFIT_GROWTH = 1.15
_REFIT_EVERY = 64
_FIT_STEPS = 5
_THOROUGH = 128  # results, for a neighbour to give a warm start
_WARM_START_TRIALS = 12  # after these, a geometry has shown what it has in common with others
_WARM_START_LEADERS = 32
_WARM_START_OVERLAP = 0.6


@dataclass(frozen=True, slots=True, kw_only=True)
class RankingRequest:
    """What one geometry's search needs ranked."""

    problem: int
    allows: Callable[[int], bool]
    closed: Collection[int]  # tried, or known to be invalid
    pending: Sequence[int]
    carried: Sequence[int]  # what is left of the previous ranking
    count: int


class Learner:
    """One solver's surrogate model: its training data, hyperparameters and candidate pool."""

    def __init__(self, solver: int, space: Space, default: Sequence[int], geometries: Floats, seed: int) -> None:
        self.solver, self.data = solver, TrainingData(geometries)
        self.pool = CandidatePool(space, default, f"{seed}/{solver}/pool")
        self._rng = random.Random(f"{seed}/{solver}")
        self._encoder = ConfigEncoder(list(space.params.values()))
        self.log_params = prior_log_params(self._encoder.width, geometries.shape[1])
        self.told = 0  # results of this run's geometries
        self._fit_due = 0.0

    @property
    def can_model(self) -> bool:
        return self.data.size >= _RANDOM_STARTS

    def neighbours(self, problem: int, least: int = 2) -> list[int]:
        return self.data.neighbours(problem, geometry_weights(self.log_params, self._encoder.width), least)

    def starts(self, allows: Callable[[int], bool]) -> list[int]:
        """A few random configs, the roundest first."""
        drawn = self.pool.sample(_START_CHOICES, allows)
        return [drawn[n] for n in np.argsort(self._encoder.oddness(self.pool.positions(drawn)), kind="stable")]

    def job(self, request: RankingRequest) -> ModelJob:
        nothing = partial(Ranking, problem=request.problem, solver=self.solver, configs=[])
        return self._warm_start(request) or self._ranking(request) or nothing

    def _warm_start(self, request: RankingRequest) -> WarmStartJob | None:
        own = self.data.results[request.problem]
        if len(own.times) + len(request.pending) >= _WARM_START_TRIALS:
            return None
        neighbours = self.neighbours(request.problem, _THOROUGH)
        best_configs = self.data.best_configs(neighbours, _WARM_START_LEADERS)
        candidates = [config for config in best_configs if config not in request.closed and request.allows(config)]
        if not candidates:
            return None
        others = [self.data.results[other] for other in neighbours]
        measured = [config for config in own.times if any(config in other.times for other in others)]
        columns = [*measured, *request.pending, *candidates]
        theirs = np.array([[other.speed(c) if c in other.times else math.nan for c in columns] for other in others])
        if np.isfinite(theirs).mean() < _WARM_START_OVERLAP:
            return None
        return WarmStartJob(
            problem=request.problem,
            solver=self.solver,
            theirs=theirs,
            own=np.array([own.speed(config) for config in measured]),
            pending=len(request.pending),
            candidates=candidates,
            count=request.count,
        )

    def _ranking(self, request: RankingRequest) -> RankingJob | None:
        neighbours = self.neighbours(request.problem)
        candidates = self._probes(request, neighbours) or self._candidates(request, self.data.best_configs(neighbours))
        rows = self.data.relevant(request.problem, neighbours)
        if not candidates or not rows:
            return None
        owners, measured, speeds = zip(*rows, strict=True)
        return RankingJob(
            problem=request.problem,
            solver=self.solver,
            seed=self._rng.getrandbits(32),
            encoder=self._encoder,
            geometries=self.data.features[[request.problem, *neighbours]],
            measured=self.pool.positions(measured),
            owners=np.array(owners),
            speeds=np.array(speeds),
            pending=self.pool.positions(request.pending[-_MOST_PENDING:]),
            candidates=candidates,
            positions=self.pool.positions(candidates),
            log_params=self.log_params,
            fit_steps=self._fit_steps(),
            count=request.count,
        )

    def _probes(self, request: RankingRequest, neighbours: Sequence[int]) -> list[int]:
        """Candidates for a round of local search, now and then: single steps from the leader that no neighbour took.

        Geometries that follow each other's leaders agree early, and the model grows sure of what none has tested.
        """
        own = self.data.results[request.problem]
        if len(own.times) < _PROBE_AFTER or self._rng.random() >= _PROBE_SHARE:
            return []
        known = [request.closed, *(self.data.results[other].times for other in neighbours[:_PROBE_NEIGHBOURS])]
        steps = dict.fromkeys(config for leader in own.leaders(1) for config in self.pool.around(leader))
        probes = [config for config in steps if not any(config in each for each in known) and request.allows(config)]
        return probes if len(probes) >= _FEWEST_PROBES else []

    def _candidates(self, request: RankingRequest, best_configs: Sequence[int]) -> list[int]:
        """Random configs, the neighbours' best, and the surroundings of the most promising."""
        centres = [*self.data.results[request.problem].leaders(_LOCAL_CENTRES), *best_configs[:2], *request.carried[:1]]
        nearby = dict.fromkeys(config for centre in centres for config in self.pool.around(centre))
        offered = [*request.carried, *best_configs, *filter(request.allows, nearby)]
        offered += self.pool.sample(_OFFERED, request.allows)
        return [config for config in dict.fromkeys(offered) if config not in request.closed]

    def _fit_steps(self) -> int:
        """How many Rprop steps are due. The shared hyperparameters change slowly once there are many results."""
        if self.told < self._fit_due:
            return 0
        steps = _FIT_STEPS if self._fit_due else 2 * _FIT_STEPS
        self._fit_due = min((self.told + 1) * _REFIT_GROWTH, self.told + _REFIT_EVERY)
        return steps
