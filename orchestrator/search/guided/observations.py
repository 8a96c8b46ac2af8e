"""All that is known of one solver's times, and the bounded part of it that bears on one geometry."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np

from warptune.orchestrator.search.guided.features import Floats

_NEIGHBOURS = 16
_MOST_RESULTS = 256
_MOST_OWN = 192
_LEADERS = 10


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
