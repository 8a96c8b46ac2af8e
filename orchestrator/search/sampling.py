"""Random valid configs from a space of any size, and the two strategies that ignore results: exhaustive and random."""

import itertools
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from warptune.orchestrator.search.protocol import Candidate, Search, SearchProblem
from warptune.tasks.core.values import value_order
from warptune.tasks.spec.space import Listed, Space

_LISTED = 1 << 17  # a space up to this size is shuffled, so that every valid config comes up
_MOST_MISSES = 60_000  # in a row, before a larger one is given up
_UNIFORM_MISSES = 256  # in a row, before uniform draws give way to a walk
_WALK_STEPS = 4  # for each parameter, between two samples
_WALKERS = 64
_NEAR_CHECKS = 1024  # of each kind: steps from a config, then random draws


def can_list(space: Space) -> bool:
    return isinstance(space, Listed) or space.size <= _LISTED


class Sampler:
    """Draws each config at most once.

    Draws are uniform while that finds valid configs. Under tighter constraints they come from random walks among the
    valid ones, which start at `anchors` (the default, or other geometries' configs) or at a lucky guess.
    """

    def __init__(self, space: Space, allows: Callable[[int], bool], seed: str, anchors: Sequence[int] = ()) -> None:
        self._space, self._allows, self._anchors = space, allows, anchors
        self._rng = random.Random(seed)
        self._lists_all = can_list(space)
        self._checks = self._shuffle(seed) if self._lists_all else self._roam()
        self._found = 0
        self.checked = 0
        self.finished = False

    def draw(self, count: int, checks: int | None = None) -> list[int]:
        """Draws `count` valid configs: fewer if it has `finished`, or has used up this call's `checks`."""
        drawn: list[int] = []
        start = self.checked
        while len(drawn) < count and not self.finished and (checks is None or self.checked - start < checks):
            try:
                config = next(self._checks)
            except StopIteration:
                self.finished = True
            else:
                self.checked += 1
                if config is not None:
                    drawn.append(config)
        self._found += len(drawn)
        return drawn

    def why_empty(self) -> str | None:
        """Why no valid config was found, once it has finished without any."""
        if self._found or not self.finished:
            return None
        if self._lists_all:
            return f"`valid` refuses all {self._space.count:,} configs"
        return f"no valid config found in {self.checked:,} tries among {self._space.size:,}; give a valid default"

    def _shuffle(self, seed: str) -> Iterator[int | None]:
        return (config if self._allows(config) else None for config in self._space.shuffled(seed))

    def _roam(self) -> Iterator[int | None]:
        """One item for each check: a new valid config, or None."""
        seen: set[int] = set()
        misses = 0
        for config in self._attempts():
            if config is None or config in seen:
                misses += 1
                if misses >= _MOST_MISSES:
                    return
                yield None
            else:
                misses = 0
                seen.add(config)
                yield config

    def _attempts(self) -> Iterator[int | None]:
        starts: list[int] = []
        misses = 0
        while misses < _UNIFORM_MISSES * (1 + len(starts)):
            config = self._rng.randrange(self._space.size)
            if self._allows(config):
                starts.append(config)
                yield config
            else:
                misses += 1
                yield None
        starts += [config for config in self._anchors[:_WALKERS] if self._allows(config)]
        yield from starts
        guesses = self._guesses()
        while not starts:
            config = next(guesses)
            starts += [config] if self._allows(config) else []
            yield starts[0] if starts else None
        yield from self._walk(starts[-_WALKERS:])

    def _guesses(self) -> Iterator[int]:
        """Configs of the kinds that constraints tend to allow: small, round, equal, or near an anchor."""
        rng, lists = self._rng, list(self._space.params.values())
        ascending = [sorted(range(len(v)), key=[*map(value_order, v)].__getitem__) for v in lists]
        round_ones = [[n for n in order if _is_round(v[n])] or order for order, v in zip(ascending, lists, strict=True)]
        while True:
            orders = rng.choice([ascending, round_ones])
            skew = rng.choice([1, 1, 2, 4, 8, 1 / 3])
            base = None
            if self._anchors and rng.random() < 0.5:
                base = self._space.positions(rng.choice(self._anchors))
            elif rng.random() < 0.5:
                level = rng.random()
                base = [order[int(level * len(order))] for order in orders]
            redrawn = 1.0 if base is None else rng.random() * 0.6
            for _ in range(8):
                config = 0
                for n, order in enumerate(orders):
                    if base is None or rng.random() < redrawn:
                        position = order[int(rng.random() ** skew * len(order)) % len(order)]
                    else:
                        position = base[n]
                    config = config * len(lists[n]) + position
                yield config

    def _walk(self, walkers: list[int]) -> Iterator[int | None]:
        """Random walks whose steps redraw one parameter or a few, since an equality holds only if both sides move."""
        rng, axes = self._rng, [(stride, size) for stride, size in strides(self._space) if size > 1]
        while True:
            for n, config in enumerate(walkers):
                for _ in range(_WALK_STEPS * len(axes)):
                    moved = config
                    for stride, size in rng.choices(axes, k=rng.choice([1, 1, 2, 2, 3])):
                        moved += (rng.randrange(size) - moved // stride % size) * stride
                    if self._allows(moved):
                        config = moved
                    yield None
                walkers[n] = config
                yield config


def valid_near(space: Space, config: int, allows: Callable[[int], bool]) -> int | None:
    """The nearest valid config by breadth-first search; failing that, any. None if a short look finds none."""
    if isinstance(space, Listed):  # its members are seldom a step apart
        ours = space.positions(config)
        by_distance = sorted(space.members, key=lambda other: sum(map(operator.ne, ours, space.positions(other))))
        return next(filter(allows, by_distance), None)
    axes, seen, waiting = strides(space), {config}, deque([config])
    while waiting and len(seen) < _NEAR_CHECKS:
        here = waiting.popleft()
        for (stride, size), step in itertools.product(axes, (-1, 1)):
            if 0 <= here // stride % size + step < size and (there := here + step * stride) not in seen:
                if allows(there):
                    return there
                seen.add(there)
                waiting.append(there)
    return next(iter(Sampler(space, allows, "near", [config]).draw(1, _NEAR_CHECKS)), None) if waiting else None


def strides(space: Space) -> list[tuple[int, int]]:
    """For each parameter: how far apart its values' indices are, and how many it has."""
    axes, stride = [], space.size
    for values in space.params.values():
        stride //= len(values)
        axes.append((stride, len(values)))
    return axes


def _is_round(value: object) -> bool:
    return isinstance(value, int) and value & (value - 1) == 0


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
        return self._search.spaces[solver].indices()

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
