"""The search of one solver on one geometry: what to propose next, and when to rank again."""

from collections.abc import Iterator

from warptune.orchestrator.search.guided.acquisition import Ranking
from warptune.orchestrator.search.guided.learner import Learner, ModelJob, RankingRequest
from warptune.orchestrator.search.protocol import Candidate, SearchProblem
from warptune.orchestrator.search.sampling import Sampler

_RERANK_AFTER = 2  # results
_RERANK_SHARE = 1 / 16  # of those known, if that is more
_RANKED = 16
_MOST_RANKED = 128


class SolverSearch:
    """Proposes from the latest ranking, or at random until there is a model."""

    def __init__(self, problem: SearchProblem, learner: Learner, seed: int) -> None:
        self._problem, self._learner, self.solver = problem, learner, learner.solver
        self.results = learner.data.results[problem.number]
        pool = learner.pool
        self._sampler = Sampler(pool.space, self._allows, f"{seed}/{self.solver}/{problem.number}", pool.anchors)
        self._closed: set[int] = set()  # tried or invalid
        self._pending: dict[int, None] = {}
        self._ranked: list[tuple[int, float]] = []
        self._ranked_at: int | None = None  # the number of results that the latest job had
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

    def take(self) -> int | None:
        """The next config to try. None if the search is `exhausted`, or waits for a job."""
        config = next(filter(self._is_open, self._offers()), None)
        if config is not None:
            self._closed.add(config)
            self._pending[config] = None
        return config

    def settle(self, config: int) -> None:
        self._pending.pop(config, None)

    def job(self) -> ModelJob | None:
        """A job that ranks anew, if one is due."""
        if self._job_out or self.exhausted or not self._learner.can_model or not self._is_stale():
            return None
        self._closed.update(self.results.times)
        self._job_out, self._ranked_at = True, len(self.results.times)
        request = RankingRequest(
            problem=self._problem.number,
            allows=self._allows,
            closed=self._closed,
            pending=list(self._pending),
            carried=[config for config, _ in self._ranked],
            count=min(max(_RANKED, 2 * len(self._pending)), _MOST_RANKED),
        )
        return self._learner.job(request)

    def accept(self, ranking: Ranking) -> None:
        self._ranked = [entry for entry in ranking.configs if self._is_open(entry[0])]
        self._job_out, self._found_nothing = False, not self._ranked
        self._gain = max((gain for _, gain in self._ranked), default=0.0)

    def _is_stale(self) -> bool:
        if self._ranked_at is None or (len(self._ranked) <= len(self._pending) // 2 and not self._found_nothing):
            return True
        known = len(self.results.times)
        return known - self._ranked_at >= max(_RERANK_AFTER, int(known * _RERANK_SHARE))

    def _allows(self, config: int) -> bool:
        return self._problem.is_valid(Candidate(self.solver, config))

    def _is_open(self, config: int) -> bool:
        if config not in self._closed and self._allows(config):
            return not self._problem.is_tried(Candidate(self.solver, config))
        self._closed.add(config)
        return False

    def _offers(self) -> Iterator[int]:
        while self._ranked:
            yield self._ranked.pop(self._best_value())[0]
        if not self._learner.can_model:
            yield from self._learner.starts(self._allows)
        elif not self._found_nothing:
            return
        while drawn := self._sampler.draw(1):
            self._learner.pool.anchors.extend(drawn)
            yield drawn[0]
        self.exhausted = True

    def _best_value(self) -> int:
        """The place in the ranking with the most gain for a second's work."""
        worth = [gain / self._problem.cost_s(Candidate(self.solver, config)) for config, gain in self._ranked]
        return worth.index(max(worth))
