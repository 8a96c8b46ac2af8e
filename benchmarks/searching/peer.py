"""Kernel Tuner's strategies on a recorded space, in its simulation mode, with their default options."""

import contextlib
import io
import math
import random
import warnings
from unittest import mock

import numpy as np
from kernel_tuner import interface, util
from kernel_tuner.searchspace import Searchspace

STRATEGIES = {
    "random": "random_sample",
    "genetic": "genetic_algorithm",
    "annealing": "simulated_annealing",
    "Bayesian": "bayes_opt",
}


def curve(space, geometry, times_us, length):
    """The fraction of the optimum after each trial."""
    fractions = space.optimum_us(geometry) / np.array([time_us or math.inf for time_us in times_us])
    return np.maximum.accumulate(np.pad(fractions, (0, length - len(fractions))))


def trials_to_reach(space, strategy, quality, longest):
    """The mean fraction at the least budget that reaches `quality`, or else at the `longest`, and all its readings."""
    longest //= 5 if strategy == "Bayesian" else 1  # its trials grow slow to choose
    peers = {key: Peer(space.solvers[0], key) for key in space.geometries}
    tried = {key: peer.tune(strategy, longest, seed) for seed, (key, peer) in enumerate(peers.items())}
    means = np.mean([curve(space, key, [r.time_us for r in tried[key]], longest) for key in tried], axis=0)
    count = next((n for n, mean in enumerate(means, 1) if mean >= quality), longest)
    return means[count - 1], [one for readings in tried.values() for one in readings[:count]]


class Peer:
    """One geometry. Its cache is kept in memory, since reading a file would take most of each run's time."""

    def __init__(self, solver, geometry):
        self._params = {name: list(values) for name, values in solver.space.params.items()}
        self._readings, self._cache = {}, {}
        for index, reading in solver.readings[geometry].items():
            config = solver.space.config(index)
            result = {"time": reading.time_us / 1e3} if reading.time_us else {"__error__": util.RuntimeFailedConfig()}
            self._cache[self._key(config)], self._readings[self._key(config)] = config | result, reading

    def tune(self, strategy, budget, seed):
        """The readings of the distinct configs that it tried, in order."""
        # A search space remembers neighbours, so one that an earlier run used would lead this one to its finds.
        space = Searchspace(None, None, None, from_cache={"tune_params": self._params, "cache": self._cache})
        random.seed(seed)
        np.random.seed(seed)
        with (
            mock.patch.object(interface, "Searchspace", lambda *_, **__: space),
            mock.patch.object(util, "process_cache", lambda *_: self._cache),
            mock.patch.object(util, "close_cache", lambda _: None),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            results, _ = interface.tune_kernel(
                *("kernel", "void kernel() {}", 1, [], self._params),
                lang="C",
                strategy=STRATEGIES[strategy],
                strategy_options={"max_fevals": budget},
                cache="in memory",
                simulation_mode=True,
                quiet=True,
            )
        tried = dict.fromkeys(self._key(result) for result in results if result)
        return [self._readings[key] for key in tried if key in self._readings][:budget]

    def _key(self, config):
        return ",".join(str(config[name]) for name in self._params)
