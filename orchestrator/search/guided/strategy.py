"""The model-guided strategy: shares a geometry's trials between its solvers, and decides when it has had enough."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from warptune.orchestrator.search.effort import DEFAULT_EFFORT, EFFORTS, Effort
from warptune.orchestrator.search.guided.features import geometry_features
from warptune.orchestrator.search.guided.learner import Learner, ModelJob, RankingRequest
from warptune.orchestrator.search.guided.ranking import COST_EXPONENT, Ranking
from warptune.orchestrator.search.protocol import ANY_CONFIG, Candidate, Search, SearchProblem
from warptune.orchestrator.search.sampling import Sampler

_RERANK_SHARE = 1 / 16  # of the results known: so many new ones make a ranking stale
_RANKED = 16
_MOST_RANKED = 128

_NOISE = 0.01  # a smaller improvement is no reason to go on
_WORTHWHILE_GAIN = 0.002
_MOST_PATIENCE = 3  # times the effort's own, while the model expects a gain that pays
_MOST_FAILURES = 200  # before a geometry on which nothing has worked is given up, whatever the effort
_LARGE_SPACE = 1000  # valid configs. A smaller one has less room for a fast region that no trial has come near
_CHEAP_PATIENCE = 36  # trials without one, where they cost little
_CATCHING_UP = 0.25  # of its gap to the leader: a solver that gains so much has made progress
_MODELLING_S = 0.005  # what it takes to choose a trial
_FAIR_TRIALS = 4  # that a solver gets before its times count against it


class SolverSearch:
    """The search of one solver on one geometry: it follows the latest ranking, or chance until there is a model."""

    def __init__(self, problem: SearchProblem, learner: Learner, seed: int, is_hurried: bool, thrift: float) -> None:
        """One that `is_hurried` ranks less often, and follows a stale ranking while the next is being made."""
        self._problem, self._learner, self.solver, self._is_hurried = problem, learner, learner.solver, is_hurried
        self._thrift = thrift
        self.results = learner.data.results[problem.number]
        pool = learner.pool
        self._sampler = Sampler(pool.space, self._allows, f"{seed}/{self.solver}/{problem.number}", pool.anchors)
        self._closed: set[int] = set()  # tried or invalid
        self._pending: dict[int, None] = {}
        self._ranked: list[tuple[int, float]] = []
        self._ranked_at: int | None = None  # the number of results that the latest job had
        self._accepted_at = 0  # the number of results when its ranking came
        self._job_out = False
        self._found_nothing = False  # the latest job had nothing to offer
        self._gain: float | None = None
        self.exhausted = False

    @property
    def trials(self) -> int:
        return len(self.results.times) + len(self._pending)

    @property
    def gain(self) -> float:
        """The share of this solver's best time that its next trial is expected to save."""
        if self.exhausted:
            return 0.0
        return 1 / (1 + self.trials) if self._gain is None else min(self._gain, 1.0)

    @property
    def steepness(self) -> float:
        """From 0, where all configs so far are equally fast, to 1, where on average they have half the best speed."""
        speeds = list(map(self.results.speed, self.results.times)) or [0.0]
        return min(1.0, 2 * (1 - sum(speeds) / len(speeds)))

    def take(self) -> int | None:
        """The next config to try. None if the search is `exhausted`, or waits for a job."""
        config = next(filter(self._is_open, self._offers()), None)
        if config is not None:
            self._closed.add(config)
            self._pending[config] = None
        return config

    def settle(self, config: int) -> None:
        self._pending.pop(config, None)

    def job(self, budget: float) -> ModelJob | None:
        """A job that ranks anew, if one is due. `budget` is what this solver may spend in all."""
        if self._job_out or self.exhausted or not self._learner.can_model or not self._is_stale():
            return None
        self._closed.update(self.results.times)
        self._job_out, self._ranked_at = True, len(self.results.times)
        request = RankingRequest(
            problem=self._problem.number,
            allows=self._allows,
            cost_s=self._felt_cost,
            closed=self._closed,
            pending=list(self._pending),
            carried=[config for config, _ in self._ranked],
            count=min(max(_RANKED, 2 * len(self._pending)), _MOST_RANKED),
            trials_left=budget - self.trials,
        )
        return self._learner.job(request)

    def accept(self, ranking: Ranking) -> None:
        self._ranked = [entry for entry in ranking.configs if self._is_open(entry[0])]
        self._job_out, self._found_nothing, self._accepted_at = False, not self._ranked, len(self.results.times)
        self._gain = max((gain for _, gain in self._ranked), default=0.0)

    def _is_stale(self) -> bool:
        if self._ranked_at is None or (len(self._ranked) <= len(self._pending) // 2 and not self._found_nothing):
            return True
        return self._has_news_since(self._ranked_at)

    def _has_news_since(self, results: int) -> bool:
        known = len(self.results.times)
        return known - results >= max(1 + self._is_hurried, int(known * _RERANK_SHARE), len(self._pending) // 4)

    def _allows(self, config: int) -> bool:
        return self._problem.is_valid(Candidate(self.solver, config))

    def cost_s(self, config: int) -> float:
        return self._problem.cost_s(Candidate(self.solver, config)) + _MODELLING_S

    def _felt_cost(self, config: int) -> float:
        return math.pow(self.cost_s(config), self._thrift)

    def _is_open(self, config: int) -> bool:
        if config not in self._closed and self._allows(config):
            return not self._problem.is_tried(Candidate(self.solver, config))
        self._closed.add(config)
        return False

    def _offers(self) -> Iterator[int]:
        if self._ranked and not self._is_hurried and self._has_news_since(self._accepted_at):
            return
        while self._ranked:
            values = self._values()
            yield self._ranked.pop(values.index(max(values)))[0]
        if not self._learner.can_model:
            yield from self._learner.starts(self._allows)
        elif not self._found_nothing:
            return
        while drawn := self._sampler.draw(1):
            self._learner.pool.anchors.extend(drawn)
            yield drawn[0]
        self.exhausted = True

    def _values(self) -> list[float]:
        """Each ranked config's gain for a second's work."""
        return [gain / self._felt_cost(config) ** COST_EXPONENT for config, gain in self._ranked]


@dataclass(slots=True)
class _Progress:
    results: int = 0
    best_us: float = math.inf
    marked_us: float = math.inf  # the best, at the latest improvement beyond noise
    marked_at: int = 0


class Guided:
    """Bayesian optimisation, with one Gaussian process for each solver over all geometries."""

    def __init__(self, search: Search, effort: Effort = EFFORTS[DEFAULT_EFFORT], most_valid: float = math.inf) -> None:
        self._search, self._effort, self._most_valid = search, effort, most_valid
        self._learners: list[Learner] = []  # made on the first `ask`: a run with nothing to do needs none
        self._told_early: list[tuple[SearchProblem, Candidate, float | None]] = []
        self._searches: dict[int, dict[int, SolverSearch]] = {}
        self._asked: dict[SolverSearch, None] = {}
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)

    def ask(self, problem: SearchProblem, limit: int) -> list[Candidate] | None:
        if not self._learners:
            self._learners = _learners(self._search)
            for told in self._told_early:
                self.tell(*told)
            self._told_early.clear()
        if problem.number not in self._searches:
            # Results from the db come in no useful order, and whatever made this run search again deserves a chance.
            self._progress[problem.number].marked_at = self._progress[problem.number].results
            self._searches[problem.number] = {
                n: SolverSearch(problem, self._learners[n], self._search.seed, self._search.timed, self._effort.thrift)
                for n in problem.solvers
            }
        has_converged = self._has_converged(problem)
        for learner in self._learners:
            (learner.searching.discard if has_converged else learner.searching.add)(problem.number)
        if has_converged:
            return None
        searches = [one for one in self._searches[problem.number].values() if not one.exhausted]
        self._asked.update(dict.fromkeys(searches))
        best_us, proposed = self._progress[problem.number].best_us, list[Candidate]()
        while searches and len(proposed) < limit:
            solver_search = max(searches, key=lambda one: _promise(one, best_us) / (1 + one.trials))
            if (config := solver_search.take()) is not None:
                proposed.append(Candidate(solver_search.solver, config))
            elif solver_search.exhausted:
                searches.remove(solver_search)
            else:
                break
        return proposed if proposed or searches else None

    def tell(self, problem: SearchProblem, candidate: Candidate, time_us: float | None) -> None:
        if not self._learners:
            return self._told_early.append((problem, candidate, time_us))
        learner, progress = self._learners[candidate.solver], self._progress[problem.number]
        before_us = learner.data.results[problem.number].best_us
        learner.data.add(problem.number, candidate.config, time_us)
        learner.told += 1
        if solver_search := self._searches.get(problem.number, {}).get(candidate.solver):
            solver_search.settle(candidate.config)
        progress.results += 1
        progress.best_us = min(progress.best_us, math.inf if time_us is None else time_us)
        if progress.best_us < progress.marked_us * (1 - _NOISE):
            progress.marked_us, progress.marked_at = progress.best_us, progress.results
        elif time_us and before_us - time_us > max(_CATCHING_UP * (before_us - progress.best_us), _NOISE * before_us):
            progress.marked_at = progress.results

    def next_job(self) -> ModelJob | None:
        while self._asked:
            solver_search = next(iter(self._asked))
            del self._asked[solver_search]
            if job := solver_search.job(self._search.budget or math.inf):
                return job
        return None

    def job_done(self, result: object) -> None:
        ranking = cast(Ranking, result)
        if ranking.log_params is not None:
            self._learners[ranking.solver].log_params = ranking.log_params
        self._searches[ranking.problem][ranking.solver].accept(ranking)

    def expected_gain(self, problem: SearchProblem) -> float:
        progress = self._progress[problem.number]
        if problem.number not in self._searches:
            return 1 / (1 + progress.results)
        searches = self._searches[problem.number].values()
        return max((one.gain * _promise(one, progress.best_us) for one in searches), default=0.0)

    def _has_converged(self, problem: SearchProblem) -> bool:
        search, effort, progress = self._search, self._effort, self._progress[problem.number]
        idle = progress.results - progress.marked_at
        if search.budget is not None or search.timed or idle < effort.patience:
            return False
        if progress.best_us == math.inf:
            return idle >= _MOST_FAILURES
        searches = [one for one in self._searches[problem.number].values() if not one.exhausted]
        cost_s = max((one.cost_s(ANY_CONFIG) for one in searches), default=math.inf)
        left = (self._most_valid - progress.results) * len(search.problems)
        if not searches or left * cost_s <= effort.cheap_s:
            return not searches
        neighbours = max(len(self._learners[one.solver].neighbours(problem.number)) for one in searches)
        contenders = sum(_promise(one, progress.best_us) for one in searches)
        room = min(1.0, self._most_valid / _LARGE_SPACE) ** 0.5
        steepness = max(effort.least_steepness, *(room * one.steepness for one in searches))
        patience = (effort.patience + effort.lone_patience * steepness / (1 + neighbours)) * max(1, contenders) ** 0.5
        gain = self.expected_gain(problem)
        if gain >= effort.large_gain or (gain >= _WORTHWHILE_GAIN and 100 * gain * effort.percent_s >= cost_s):
            patience *= _MOST_PATIENCE
        return idle >= max(patience, _CHEAP_PATIENCE * min(1.0, effort.cheap_trial_s / cost_s) ** 2)


def _promise(solver_search: SolverSearch, best_us: float) -> float:
    """A solver's weight: 1 for the leader, less the further behind it is and the longer it has had to catch up."""
    closeness = best_us / solver_search.results.best_us if solver_search.results.best_us < math.inf else 0.25
    return math.pow(closeness, math.sqrt(max(len(solver_search.results.times) - _FAIR_TRIALS, 0)) / 2)


def _learners(search: Search) -> list[Learner]:
    """A learner for each solver, told the hints. Their geometries are numbered after the run's own, by origin."""
    geometries, origins = [problem.geometry for problem in search.problems], [""] * len(search.problems)
    numbers: dict[object, int] = {}
    owners, hints = [], search.hints()
    for hint in hints:
        key = (hint.origin, frozenset(hint.geometry.items()))
        if key not in numbers:
            numbers[key] = len(geometries)
            geometries.append(hint.geometry)
            origins.append(hint.origin)
        owners.append(numbers[key])
    features = geometry_features(geometries, origins)
    learners = [
        Learner(
            solver, space, [each.config for each in search.defaults if each.solver == solver], features, search.seed
        )
        for solver, space in enumerate(search.spaces)
    ]
    for owner, hint in zip(owners, hints, strict=True):
        learners[hint.candidate.solver].data.add(owner, hint.candidate.config, hint.time_us)
    return learners
