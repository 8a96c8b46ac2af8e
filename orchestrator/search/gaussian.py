"""A Gaussian process over configs and geometries.

Two results covary by the likeness of their configs times that of their geometries. Each geometry also has a level of
its own, since its scores are relative to a best time that is still falling. Each config has a quirk of its own,
which geometries share: one that nobody has tried may always surprise, and one that surprised may do so again.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warptune.orchestrator.search.features import Floats, Ints

Singles = NDArray[np.float32]

# Settings are logarithms: of the signal's variance, of the part of it that no other geometry shares, of the noise's
# variance, then of a weight for each feature. The priors are normal.
_VARIANCES = (1.0, 0.1, 0.02)
_CONFIG_WEIGHT = 4.0
_GEOMETRY_WEIGHT = 1.0
_PRIOR_SPREAD = 0.9
_DOUBT = 0.5
_LEVEL_VARIANCE = 1.0
_QUIRK = 0.05  # its variance, over that of the smooth part
_LEAST_NOISE = 1e-3


@dataclass(frozen=True, slots=True, kw_only=True)
class Observations:
    configs: Floats  # features, a row for each result
    identities: Ints  # equal for the results of one config
    geometries: Floats  # features, a row for each geometry. The first is the one to predict
    owners: Ints  # each result's row in `geometries`
    scores: Floats  # standardised; higher is faster


def prior_settings(config_width: int, geometry_width: int) -> Floats:
    # Weights shrink with the width, so that two random configs are equally alike in any space.
    config_weights = np.full(config_width, _CONFIG_WEIGHT / max(config_width, 1))
    geometry_weights = np.full(geometry_width, _GEOMETRY_WEIGHT)
    return np.asarray(np.log(np.concatenate([_VARIANCES, config_weights, geometry_weights])))


def geometry_weights(settings: Floats, config_width: int) -> Floats:
    return np.exp(settings[len(_VARIANCES) + config_width :])


def perturb(settings: Floats, seed: int) -> Floats:
    """Weights drawn around the fitted ones, so that a feature wrongly thought idle still gets explored."""
    shifts = np.random.default_rng(seed).normal(scale=_DOUBT, size=len(settings))
    shifts[: len(_VARIANCES)] = 0
    return settings + shifts


def fit(data: Observations, settings: Floats, steps: int) -> Floats:
    """Climbs towards the most probable settings, by steps that grow while the slope keeps its sign."""
    prior = prior_settings(data.configs.shape[1], data.geometries.shape[1])
    stride, previous = np.full(len(settings), 0.25), np.zeros(len(settings))
    for _ in range(steps):
        direction = np.sign(Process(data, settings).slope() - (settings - prior) / _PRIOR_SPREAD**2)
        stride *= np.where(direction * previous < 0, 0.5, np.where(previous == 0, 1.0, 1.2))
        settings, previous = np.clip(settings + stride * direction, prior - 6, prior + 6), direction
    return settings


class Process:
    def __init__(self, data: Observations, settings: Floats) -> None:
        self._data = data
        values, width = np.exp(settings), data.configs.shape[1]
        self._shared, self._private, self._noise = map(float, values[:3])
        self._scales = np.sqrt(values[3 : 3 + width])
        self._configs = data.configs * self._scales
        self._geometries = data.geometries * np.sqrt(values[3 + width :])
        self._config_likeness, self._config_slope = _matern(_distances(self._configs, self._configs))
        self._config_likeness += _QUIRK * (data.identities[:, None] == data.identities)
        self._geometry_likeness, self._geometry_slope = _matern(_distances(self._geometries, self._geometries))
        between = self._shared * self._geometry_likeness + self._private * np.eye(len(data.geometries))
        self._between = between[data.owners][:, data.owners]
        self._to_first = between[0, data.owners].astype(np.float32)
        covariance = self._config_likeness * self._between + _LEVEL_VARIANCE * (data.owners[:, None] == data.owners)
        covariance[np.diag_indices_from(covariance)] += self.noise
        self._whitener = _inverse_lower(np.linalg.cholesky(covariance))
        self._weights = self._whitener.T @ (self._whitener @ data.scores)

    @property
    def noise(self) -> float:
        return self._noise + _LEAST_NOISE

    @property
    def variance(self) -> float:
        """Of a score, before any result."""
        return (self._shared + self._private) * (1 + _QUIRK) + _LEVEL_VARIANCE

    def slope(self) -> Floats:
        """Of the log likelihood, by each setting."""
        pull = 0.5 * (np.outer(self._weights, self._weights) - self._whitener.T @ self._whitener)
        member = np.eye(len(self._geometries))[self._data.owners]
        by_geometry = member.T @ (pull * self._config_likeness) @ member
        variances = [
            self._shared * np.sum(by_geometry * self._geometry_likeness),
            self._private * np.trace(by_geometry),
            self._noise * np.trace(pull),
        ]
        configs = _weighted_squares(pull * self._between * self._config_slope, self._configs)
        geometries = _weighted_squares(by_geometry * self._shared * self._geometry_slope, self._geometries)
        return np.concatenate([variances, configs, geometries])

    def cross(self, configs: Floats, identities: Ints) -> Singles:
        """The covariance of configs on the first geometry with each result."""
        likeness = _likeness(configs * self._scales, self._configs)
        likeness[identities[:, None] == self._data.identities] += _QUIRK
        likeness *= self._to_first
        likeness += np.float32(_LEVEL_VARIANCE) * (self._data.owners == 0)
        return likeness

    def mean(self, cross: Singles) -> Floats:
        return np.asarray(cross @ self._weights.astype(np.float32), dtype=np.float64)

    def explained(self, cross: Singles) -> Singles:
        """Rows whose products are the covariance that the results account for."""
        return cross @ self._whitener.T.astype(np.float32)

    def covariance(self, configs: Floats, explained: Singles) -> Floats:
        scaled = configs * self._scales
        likeness = _likeness(scaled, scaled) + _QUIRK * np.eye(len(scaled))
        prior = (self._shared + self._private) * likeness + _LEVEL_VARIANCE
        return np.asarray(prior - explained @ explained.T, dtype=np.float64)


def _distances(left: Floats, right: Floats) -> Floats:
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    return np.asarray(np.sqrt(3 * np.abs(squares)))


def _matern(distances: Floats) -> tuple[Floats, Floats]:
    """The Matern 3/2 kernel, and its slope by the squared distance."""
    decay = np.exp(-distances)
    return (1 + distances) * decay, -1.5 * decay


def _likeness(left: Floats, right: Floats) -> Singles:
    """The same kernel in single precision and in place, since most of the search's time is spent here."""
    rows = np.column_stack([-6 * left, 3 * (left**2).sum(axis=1), np.ones(len(left))])
    columns = np.column_stack([right, np.ones(len(right)), 3 * (right**2).sum(axis=1)])
    table: Singles = rows.astype(np.float32) @ columns.T.astype(np.float32)
    np.sqrt(np.abs(table, out=table), out=table)
    growth = np.exp(np.minimum(table, 30, out=table))
    table += 1
    table /= growth
    return table


def _weighted_squares(weights: Floats, points: Floats) -> Floats:
    """For each feature, the sum over all pairs of their weight times their squared difference."""
    return np.asarray(2 * (weights.sum(axis=1) @ points**2 - np.sum(points * (weights @ points), axis=0)))


def _inverse_lower(matrix: NDArray[np.floating]) -> Floats:
    """By halves: NumPy has no triangular solver, and its general one is several times slower."""
    if len(matrix) <= 32:
        return np.asarray(np.linalg.inv(matrix), dtype=np.float64)
    half = len(matrix) // 2
    inverse = np.zeros(matrix.shape)
    inverse[:half, :half] = top = _inverse_lower(matrix[:half, :half])
    inverse[half:, half:] = bottom = _inverse_lower(matrix[half:, half:])
    inverse[half:, :half] = -bottom @ matrix[half:, :half] @ top
    return inverse
