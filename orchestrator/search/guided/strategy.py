"""The model-guided strategy: shares a geometry's trials between its solvers, and decides when it has had enough."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import cast

from warptune.orchestrator.search.guided.acquisition import Ranking
from warptune.orchestrator.search.guided.features import geometry_features
from warptune.orchestrator.search.guided.learner import Learner, ModelJob
from warptune.orchestrator.search.guided.solver_search import SolverSearch
from warptune.orchestrator.search.protocol import Candidate, Search, SearchProblem

_NOISE = 0.01  # a smaller improvement is no reason to go on
_PATIENCE = 16  # trials without one, for a geometry with many neighbours to learn from
_LONE_PATIENCE = 48  # more, for one with none
_WORTHWHILE_GAIN = 0.002
_MOST_PATIENCE = 3  # times as long, while the model still expects that gain
_FAIR_TRIALS = 4  # that a solver gets before its times count against it


@dataclass(slots=True)
class _Progress:
    results: int = 0
    best_us: float = math.inf
    marked_us: float = math.inf  # the best, at the latest improvement beyond noise
    marked_at: int = 0


class Guided:
    """Bayesian optimisation, with one Gaussian process for each solver over all geometries."""

    def __init__(self, search: Search) -> None:
        self._search = search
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
                n: SolverSearch(problem, self._learners[n], self._search.seed) for n in problem.solvers
            }
        if self._has_converged(problem):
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
        learner.data.add(problem.number, candidate.config, time_us)
        learner.told += 1
        if solver_search := self._searches.get(problem.number, {}).get(candidate.solver):
            solver_search.settle(candidate.config)
        progress.results += 1
        progress.best_us = min(progress.best_us, math.inf if time_us is None else time_us)
        if progress.best_us < progress.marked_us * (1 - _NOISE):
            progress.marked_us, progress.marked_at = progress.best_us, progress.results

    def next_job(self) -> ModelJob | None:
        while self._asked:
            solver_search = next(iter(self._asked))
            del self._asked[solver_search]
            if job := solver_search.job():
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
        search, progress = self._search, self._progress[problem.number]
        idle = progress.results - progress.marked_at
        if search.budget is not None or search.timed or idle < _PATIENCE:
            return False
        neighbours = max(len(self._learners[solver].neighbours(problem.number)) for solver in problem.solvers)
        patience = _PATIENCE + _LONE_PATIENCE / (1 + neighbours)
        hopeful = progress.best_us == math.inf or self.expected_gain(problem) >= _WORTHWHILE_GAIN
        return idle >= patience * (_MOST_PATIENCE if hopeful else 1)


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
