"""What the search shares between geometries for one solver: its times, its candidates, and the jobs made of them."""

import math
import random
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from warptune.orchestrator.search.guided.features import ConfigEncoder, Floats, Ints
from warptune.orchestrator.search.guided.gaussian_process import geometry_weights, prior_log_params
from warptune.orchestrator.search.guided.ranking import Ranking, RankingJob, WarmStartJob
from warptune.orchestrator.search.protocol import ANY_CONFIG
from warptune.orchestrator.search.sampling import Sampler, strides
from warptune.tasks.spec.space import Space

_NEIGHBOURS = 16
_MOST_RESULTS = 224  # in one job, whose time grows with their square. Only a geometry's own may be more
_MOST_OWN = 192
_LEADERS = 10

_MOST_CONFIGS = 4096
_CHECKS = 512  # calls of `valid` that one sample may spend on growing the pool
_MOST_MOVES = 32  # for one parameter

ModelJob = Callable[[], Ranking]

_RANDOM_STARTS = 4
_START_CHOICES = 6  # a start is the most promising of so many random configs
_OFFERED = 640  # of the pool, to one job
_LOCAL_CENTRES = 4  # leaders whose surroundings are offered too
_PROBE_SHARE = 0.3  # of a geometry's jobs, once it has enough results for its leader to mean something
_PROBE_AFTER = 10
_PROBE_NEIGHBOURS = 3
_FEWEST_PROBES = 3
_HORIZON = 16  # trials. With fewer left, exploring fades: too few would remain to use what it finds
_MOST_PENDING = 64
_REFIT_GROWTH = 1.15
_REFIT_EVERY = 64
_FIT_STEPS = 5
_THOROUGH = 128  # results, for a neighbour to give a warm start
_WARM_START_TRIALS = 12  # after these, a geometry has shown what it has in common with others
_WARM_START_LEADERS = 32
_WARM_START_OVERLAP = 0.6


class GeometryTimes:
    """One solver's times on one geometry. A failure takes infinitely long."""

    def __init__(self) -> None:
        self.times: dict[int, float] = {}
        self.ranked: list[tuple[float, int]] = []

    def add(self, config: int, time_us: float | None) -> None:
        if config not in self.times:
            self.times[config] = math.inf if time_us is None else max(time_us, 1e-9)
            insort(self.ranked, (self.times[config], config))

    @property
    def best_us(self) -> float:
        return self.ranked[0][0] if self.ranked else math.inf

    def speed(self, config: int) -> float:
        """A config's relative speed: 1 for the best, 0 for a failure."""
        time_us = self.times[config]
        return self.ranked[0][0] / time_us if time_us < math.inf else 0.0

    def leaders(self, count: int) -> list[int]:
        return [config for time_us, config in self.ranked[:count] if time_us < math.inf]

    def subset(self, count: int, wanted: Iterable[int] = ()) -> list[int]:
        """Up to `count` configs: in turn a leader, one that is `wanted`, and one from an even spread of the rest."""
        if len(self.ranked) <= count:
            return list(self.times)
        spread = [config for _, config in self.ranked[:: -max(1, 4 * len(self.ranked) // count)]]
        known = islice((config for config in wanted if config in self.times), count // 2)
        leaders = [config for _, config in self.ranked[:count]]
        return list(dict.fromkeys(chain(leaders[: max(1, count // 4)], known, spread, leaders)))[:count]


class TrainingData:
    """One solver's times, by geometry's row in `features`: first the run's own, then those of hints."""

    def __init__(self, features: Floats) -> None:
        self.features = features
        self.results: defaultdict[int, GeometryTimes] = defaultdict(GeometryTimes)
        self._counts = np.zeros(len(features), dtype=np.int64)
        self.size = 0  # results that compare with another

    def add(self, geometry: int, config: int, time_us: float | None) -> None:
        self.results[geometry].add(config, time_us)
        self._counts[geometry] = len(self.results[geometry].times)
        self.size += len(self.results[geometry].times) > 1

    def neighbours(self, geometry: int, weights: Floats, least: int) -> list[int]:
        """The nearest others that have at `least` so many results, nearest first."""
        others = np.flatnonzero(self._counts >= least)
        others = others[others != geometry]
        distances = (self.features[others] - self.features[geometry]) ** 2 @ weights
        return [int(other) for other in others[np.argsort(distances, kind="stable")[:_NEIGHBOURS]]]

    def best_configs(self, neighbours: Sequence[int], count: int = _LEADERS) -> list[int]:
        """The neighbours' leading configs: all the winners, then all the runners-up, and so on."""
        leaders = [self.results[other].leaders(count) for other in neighbours]
        return list(dict.fromkeys(each[n] for n in range(count) for each in leaders if n < len(each)))

    def relevant(self, geometry: int, neighbours: Sequence[int]) -> list[tuple[int, int, float]]:
        """Training rows (owner, config, speed). Owner 0 is `geometry`, then its neighbours. Nearer ones give more."""
        own = self.results[geometry]
        rows = [(0, config, own.speed(config)) for config in own.subset(_MOST_OWN, reversed(own.times))]
        wanted = own.leaders(_LEADERS // 2) + self.best_configs(neighbours)[: 2 * _NEIGHBOURS]
        shares = [1 / (n + 2) for n in range(len(neighbours))]
        for n, other in enumerate(neighbours):
            count = round((_MOST_RESULTS - len(rows)) * shares[n] / sum(shares[n:]))
            if count > 1:
                results = self.results[other]
                rows += [(n + 1, config, results.speed(config)) for config in results.subset(count, wanted)]
        return rows


class CandidatePool:
    """A growing random sample of a space. A member is valid for the geometry that drew it, maybe not for others."""

    def __init__(self, space: Space, default: Sequence[int], seed: str) -> None:
        self.space, self._axes = space, strides(space)
        self.anchors = list(default)
        self._rng = random.Random(seed)
        self._members: list[int] = []
        self._allows: Callable[[int], bool] = lambda _: False
        self._sampler = Sampler(space, lambda config: self._allows(config), f"{seed}/sampler", self.anchors)

    def sample(self, count: int, allows: Callable[[int], bool]) -> list[int]:
        self._allows = allows
        self._members += self._sampler.draw(min(count, _MOST_CONFIGS - len(self._members)), _CHECKS)
        start = self._rng.randrange(len(self._members) or 1)
        return (self._members[start:] + self._members[:start])[:count]

    def around(self, config: int) -> list[int]:
        """Configs that differ in one parameter, valid or not."""
        moves = []
        for stride, size in self._axes:
            here = config // stride % size
            others: Sequence[int] = range(size)
            if size > _MOST_MOVES:  # in a long list, neighbouring values tend to be listed side by side
                others = [*others[max(0, here - 4) : here + 5], *self._rng.sample(others, _MOST_MOVES - 8)]
            moves += [config + (there - here) * stride for there in others if there != here]
        return moves

    def positions(self, configs: Sequence[int]) -> Ints:
        """The positions of many configs' values in their lists, as `Space.positions` gives for one."""
        kind = np.int64 if self.space.size < 2**63 else object
        axes = np.array(self._axes, dtype=kind).reshape(-1, 2)
        return np.asarray(np.array(configs, dtype=kind)[:, None] // axes[:, 0] % axes[:, 1], dtype=np.int64)


@dataclass(frozen=True, slots=True, kw_only=True)
class RankingRequest:
    """What one geometry's search needs ranked."""

    problem: int
    allows: Callable[[int], bool]
    cost_s: Callable[[int], float]
    closed: Collection[int]  # tried, or known to be invalid
    pending: Sequence[int]
    carried: Sequence[int]  # what is left of the previous ranking
    count: int
    trials_left: float = math.inf


class Learner:
    """One solver's surrogate model: its training data, hyperparameters and candidate pool."""

    def __init__(self, solver: int, space: Space, default: Sequence[int], geometries: Floats, seed: int) -> None:
        self.solver, self.data = solver, TrainingData(geometries)
        self.pool = CandidatePool(space, default, f"{seed}/{solver}/pool")
        self._rng = random.Random(f"{seed}/{solver}")
        self._encoder = ConfigEncoder(list(space.params.values()))
        self.log_params = prior_log_params(self._encoder.width, geometries.shape[1])
        self.searching: set[int] = set()  # the geometries that may still use a new binary
        self.told = 0  # results of this run's geometries
        self._fit_due = 0.0

    @property
    def can_model(self) -> bool:
        return self.data.size >= _RANDOM_STARTS

    def neighbours(self, problem: int, least: int = 2) -> list[int]:
        return self.data.neighbours(problem, geometry_weights(self.log_params, self._encoder.width), least)

    def starts(self, allows: Callable[[int], bool]) -> list[int]:
        """A few random configs, the most promising first."""
        drawn = self.pool.sample(_START_CHOICES, allows)
        positions = self.pool.positions(drawn)
        prior = self._encoder.prior(positions, self._encoder.features(positions), 0).sum(axis=1)
        return [drawn[n] for n in np.argsort(-prior, kind="stable")]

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
        rows = self.data.relevant(request.problem, neighbours)
        built = dict.fromkeys([*self.data.best_configs(neighbours), *(config for _, config, _ in rows)])
        candidates = self._probes(request, neighbours) or self._candidates(request, list(built))
        if not candidates or not rows:
            return None
        owners, measured, speeds = zip(*rows, strict=True)
        new_s = request.cost_s(ANY_CONFIG)
        costs = np.array([request.cost_s(config) if config in built else new_s for config in candidates])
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
            costs=costs / costs.min(),
            sharers=np.array([n for n, other in enumerate(neighbours, 1) if other in self.searching], dtype=np.int64),
            log_params=self.log_params,
            fit_steps=self._fit_steps(),
            exploration=min(1.0, max(0.0, request.trials_left) / _HORIZON),
            # With no budget the model says when to stop, and a prior that had grown sure would stop it too soon.
            most_added_trust=0.0 if request.trials_left == math.inf else math.inf,
            count=request.count,
        )

    def _probes(self, request: RankingRequest, neighbours: Sequence[int]) -> list[int]:
        """Candidates for a round of local search, now and then: single steps from the leader that no neighbour took.

        Geometries that follow each other's leaders agree early, and the model grows sure of what none has tested.
        """
        own = self.data.results[request.problem]
        if len(own.times) < _PROBE_AFTER or request.trials_left < _FEWEST_PROBES or self._rng.random() >= _PROBE_SHARE:
            return []
        known = [request.closed, *(self.data.results[other].times for other in neighbours[:_PROBE_NEIGHBOURS])]
        steps = dict.fromkeys(config for leader in own.leaders(1) for config in self.pool.around(leader))
        probes = [config for config in steps if not any(config in each for each in known) and request.allows(config)]
        return probes if len(probes) >= _FEWEST_PROBES else []

    def _candidates(self, request: RankingRequest, built: Sequence[int]) -> list[int]:
        """Random configs, those `built` for neighbours, and the surroundings of the best, which come first there."""
        centres = [*self.data.results[request.problem].leaders(_LOCAL_CENTRES), *built[:2], *request.carried[:1]]
        nearby = dict.fromkeys(config for centre in centres for config in self.pool.around(centre))
        offered = [*request.carried, *filter(request.allows, [*built, *nearby])]
        offered += self.pool.sample(_OFFERED, request.allows)
        return [config for config in dict.fromkeys(offered) if config not in request.closed]

    def _fit_steps(self) -> int:
        """How many Rprop steps are due. The shared hyperparameters change slowly once there are many results."""
        if self.told < self._fit_due:
            return 0
        steps = _FIT_STEPS if self._fit_due else 2 * _FIT_STEPS
        self._fit_due = min((self.told + 1) * _REFIT_GROWTH, self.told + _REFIT_EVERY)
        return steps
