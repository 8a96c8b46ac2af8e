"""A Gaussian process for the logarithm of a trial's time, which can be fitted without some parameters.

Two trials covary by exp(-sum(weight * distance)) over their parameters and their geometry, which allows any
interaction. Each geometry has a level of its own, and each trial its noise. The search's own model is no use here:
it has priors on which values are good, and sees products of parameters, not their names.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

_BLOCK = 100  # trials that are compared with each other. The cost grows with its cube
_ANY_LEVEL = 1e3  # the variance of a geometry's level: so large that nothing is assumed of it
_LEAST_LOG, _MOST_LOG = -10.0, 2.5  # of a weight or the noise
_FIRST_WEIGHT, _FIRST_NOISE = 0.2, 0.05
_STEPS, _FURTHER_STEPS = 24, 15


class Fit(NamedTuple):
    """The weights that explain the times best."""

    weights: np.ndarray  # of each parameter and then the geometry; last, the noise's variance
    evidence: float  # the log likelihood, less that of pure noise


class _Block(NamedTuple):
    rows: np.ndarray
    distances: np.ndarray  # between each two trials, flat: for each parameter and then the geometry
    levels: np.ndarray  # the covariance that sharing a geometry gives
    logs: np.ndarray  # less their geometry's mean


class TimeModel:
    """Fits trials, given in order of geometry. `places` are their values, and `distances` lie between values."""

    def __init__(
        self, geometries: np.ndarray, logs: np.ndarray, places: Sequence[np.ndarray], distances: Sequence[np.ndarray]
    ) -> None:
        self.parameters = len(places)
        self._logs, self._places, self._distances = logs, places, distances
        self._blocks, self._freedom = [], len(logs)
        for rows in np.array_split(np.arange(len(logs)), -(-len(logs) // _BLOCK)):
            same = geometries[rows, None] == geometries[rows]
            apart = [table[np.ix_(own[rows], own[rows])] for own, table in zip(places, distances, strict=True)]
            centred = logs[rows] - same @ logs[rows] / same.sum(axis=1)
            flat = np.reshape([*apart, ~same], (len(apart) + 1, -1))
            self._blocks.append(_Block(rows, flat, _ANY_LEVEL * same, centred))
            self._freedom -= len(set(geometries[rows]))
        self._of_noise = self._likelihood(np.append(np.zeros(self.parameters + 1), 1.0))[0]

    def fit(self, hidden: Collection[int] = (), start: Fit | None = None) -> Fit:
        """Maximises the likelihood by Rprop, with the `hidden` parameters' weights at zero."""
        shown = np.array([place not in hidden for place in range(self.parameters + 2)])
        first = np.append(np.full(self.parameters + 1, _FIRST_WEIGHT), _FIRST_NOISE)
        if start:  # a parameter that had no weight must be able to stand in for a hidden one
            first = np.append(np.maximum(start.weights[:-1], start.weights[:-2].max() / 50), start.weights[-1])
        logs, steps, before = np.log(first), np.ones(len(first)), np.zeros(len(first))
        best = Fit(first * shown, -np.inf)
        for _ in range(_FURTHER_STEPS if start else _STEPS):
            likelihood, slopes = self._likelihood(weights := np.exp(logs) * shown)
            if likelihood - self._of_noise > best.evidence:
                best = Fit(weights, likelihood - self._of_noise)
            signs = np.sign(slopes)
            steps = np.minimum(steps * np.where(signs * before < 0, 0.5, np.where(signs * before > 0, 1.2, 1)), 2)
            before = np.where(signs * before < 0, 0, signs)
            logs = np.clip(logs + before * steps, _LEAST_LOG, _MOST_LOG)
        return best

    def changes(self, fit: Fit, parameter: int) -> np.ndarray:
        """By how much each trial's logarithm would change with each value. NaN for a value that no trial has."""
        weight, places, parts = fit.weights[parameter], self._places[parameter], []
        alike = np.exp(-weight * self._distances[parameter])
        for block in self._blocks:
            shared, whole = self._covariances(block, fit.weights)
            own = places[block.rows]
            predicted = (shared / alike[np.ix_(own, own)]) @ (np.linalg.solve(whole, block.logs)[:, None] * alike[own])
            parts.append(predicted - predicted[np.arange(len(own)), own, None])
        return np.where(np.isin(np.arange(len(alike)), places), np.concatenate(parts), np.nan)

    def curve(self, fit: Fit, parameter: int) -> np.ndarray:
        """The mean logarithm, if all trials had each value."""
        return np.asarray(self._logs.mean() + self.changes(fit, parameter).mean(axis=0))

    def _covariances(self, block: _Block, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those that parameters give, and the whole with levels and noise."""
        shared = np.exp(-weights[:-1] @ block.distances).reshape(block.levels.shape)
        return shared, shared + block.levels + weights[-1] * np.eye(len(shared))

    def _likelihood(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The log likelihood at the best overall scale, and its slope by each weight."""
        squares, log_volume = 1e-30, 0.0
        of_squares, of_volume = np.zeros(len(weights)), np.zeros(len(weights))
        for block in self._blocks:
            shared, whole = self._covariances(block, weights)
            inverse = np.linalg.inv(whole)
            solved = inverse @ block.logs
            squares, log_volume = squares + block.logs @ solved, log_volume + np.linalg.slogdet(whole)[1]
            of_squares += np.append(block.distances @ (np.outer(solved, solved) * shared).ravel(), -solved @ solved)
            of_volume += np.append(-block.distances @ (inverse * shared).ravel(), np.trace(inverse))
        likelihood = -(self._freedom * np.log(squares) + log_volume) / 2
        return float(likelihood), -(self._freedom * of_squares / squares + of_volume) / 2
