"""Strategies that do not look at results."""

from collections.abc import Iterator
from itertools import islice

from warptune.orchestrator.search.protocol import Candidate, Search, SearchProblem
from warptune.orchestrator.search.sampling import Listed, Sampler


class Exhaustive:
    """Every valid config, in the spec's order. An operation's solvers take turns."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._cursors: dict[int, Iterator[Candidate]] = {}

    def ask(self, problem: SearchProblem, limit: int) -> list[Candidate] | None:
        if problem.number not in self._cursors:
            self._cursors[problem.number] = self._in_turn(problem)
        return list(islice(self._cursors[problem.number], limit)) or None

    def tell(self, problem: SearchProblem, candidate: Candidate, time_us: float | None) -> None:
        pass

    def _order(self, problem: SearchProblem, solver: int) -> Iterator[int]:
        space = self._search.spaces[solver]
        return iter(space.members if isinstance(space, Listed) else range(space.size))

    def _in_turn(self, problem: SearchProblem) -> Iterator[Candidate]:
        streams = [self._untried(problem, solver) for solver in problem.solvers]
        while streams:
            for stream in list(streams):
                if (candidate := next(stream, None)) is None:
                    streams.remove(stream)
                else:
                    yield candidate

    def _untried(self, problem: SearchProblem, solver: int) -> Iterator[Candidate]:
        for config in self._order(problem, solver):
            candidate = Candidate(solver, config)
            if not problem.is_tried(candidate) and problem.is_valid(candidate):
                yield candidate


class Random(Exhaustive):
    """A seeded order that all geometries share, so that they share binaries too."""

    def _order(self, problem: SearchProblem, solver: int) -> Iterator[int]:
        search = self._search

        def allows(config: int) -> bool:
            return problem.is_valid(Candidate(solver, config))

        sampler = Sampler(search.spaces[solver], allows, str(search.seed), [search.defaults[solver].config])
        while drawn := sampler.draw(1):
            yield from drawn
