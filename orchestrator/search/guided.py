"""The model-guided strategy: shares a geometry's trials between its solvers, and decides when it has had enough."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import cast

from warptune.orchestrator.search.acquisition import Ranking
from warptune.orchestrator.search.features import geometry_features
from warptune.orchestrator.search.lane import Lane
from warptune.orchestrator.search.learner import Job, Learner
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
    def __init__(self, search: Search) -> None:
        self._search = search
        self._learners: list[Learner] = []  # made on the first `ask`: a run with nothing to do needs none
        self._told_early: list[tuple[SearchProblem, Candidate, float | None]] = []
        self._lanes: dict[int, dict[int, Lane]] = {}
        self._asked: dict[Lane, None] = {}
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)

    def ask(self, problem: SearchProblem, limit: int) -> list[Candidate] | None:
        if not self._learners:
            self._learners = _learners(self._search)
            for told in self._told_early:
                self.tell(*told)
            self._told_early.clear()
        if problem.number not in self._lanes:
            # Results from the db come in no useful order, and whatever made this run search again deserves a chance.
            self._progress[problem.number].marked_at = self._progress[problem.number].results
            self._lanes[problem.number] = {
                n: Lane(problem, self._learners[n], self._search.seed) for n in problem.solvers
            }
        if self._has_converged(problem):
            return None
        lanes = [lane for lane in self._lanes[problem.number].values() if not lane.exhausted]
        self._asked.update(dict.fromkeys(lanes))
        best_us, proposed = self._progress[problem.number].best_us, list[Candidate]()
        while lanes and len(proposed) < limit:
            lane = max(lanes, key=lambda lane: _promise(lane, best_us) / (1 + lane.trials))
            if (config := lane.take()) is not None:
                proposed.append(Candidate(lane.solver, config))
            elif lane.exhausted:
                lanes.remove(lane)
            else:
                break
        return proposed if proposed or lanes else None

    def tell(self, problem: SearchProblem, candidate: Candidate, time_us: float | None) -> None:
        if not self._learners:
            return self._told_early.append((problem, candidate, time_us))
        learner, progress = self._learners[candidate.solver], self._progress[problem.number]
        learner.evidence.add(problem.number, candidate.config, time_us)
        learner.told += 1
        if lane := self._lanes.get(problem.number, {}).get(candidate.solver):
            lane.settle(candidate.config)
        progress.results += 1
        progress.best_us = min(progress.best_us, math.inf if time_us is None else time_us)
        if progress.best_us < progress.marked_us * (1 - _NOISE):
            progress.marked_us, progress.marked_at = progress.best_us, progress.results

    def next_job(self) -> Job | None:
        while self._asked:
            lane = next(iter(self._asked))
            del self._asked[lane]
            if job := lane.job():
                return job
        return None

    def job_done(self, result: object) -> None:
        ranking = cast(Ranking, result)
        if ranking.settings is not None:
            self._learners[ranking.solver].settings = ranking.settings
        self._lanes[ranking.problem][ranking.solver].accept(ranking)

    def expected_gain(self, problem: SearchProblem) -> float:
        progress = self._progress[problem.number]
        if problem.number not in self._lanes:
            return 1 / (1 + progress.results)
        lanes = self._lanes[problem.number].values()
        return max((lane.gain * _promise(lane, progress.best_us) for lane in lanes), default=0.0)

    def _has_converged(self, problem: SearchProblem) -> bool:
        search, progress = self._search, self._progress[problem.number]
        idle = progress.results - progress.marked_at
        if search.budget is not None or search.timed or idle < _PATIENCE:
            return False
        neighbours = max(len(self._learners[solver].neighbours(problem.number)) for solver in problem.solvers)
        patience = _PATIENCE + _LONE_PATIENCE / (1 + neighbours)
        hopeful = progress.best_us == math.inf or self.expected_gain(problem) >= _WORTHWHILE_GAIN
        return idle >= patience * (_MOST_PATIENCE if hopeful else 1)


def _promise(lane: Lane, best_us: float) -> float:
    """1 for the leading solver. Less for another, the further behind it is and the longer it has had to catch up."""
    closeness = best_us / lane.results.best_us if lane.results.best_us < math.inf else 0.25
    return math.pow(closeness, math.sqrt(max(len(lane.results.times) - _FAIR_TRIALS, 0)) / 2)


def _learners(search: Search) -> list[Learner]:
    """One for each solver, which knows the hints. Their geometries are numbered after the run's own, by origin."""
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
        learners[hint.candidate.solver].evidence.add(owner, hint.candidate.config, hint.time_us)
    return learners
