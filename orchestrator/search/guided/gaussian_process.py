"""Gaussian process regression over configs and geometries.

Notation: n results, on m geometries; a config x has d features, and a geometry g has e. Geometry 0 is the one to
predict, for q candidates. With M the Matern 3/2 kernel, weighted feature by feature (ARD), the covariance is

    K((x, g), (x', g')) = (M(x, x') + nugget [x = x']) (shared M(g, g') + private [g = g']) + level [g = g']

plus noise on the diagonal. Each geometry has its own level, since its scores are relative to a best time that is still
falling. Geometries share a config's nugget: an untried config may always surprise, and one that did may do so again.

`log_params`, of shape (3 + d + e,), are the log-hyperparameters: shared, private, noise, then the features' weights.
Their priors are normal.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warptune.orchestrator.search.guided.features import Floats, Ints

Singles = NDArray[np.float32]

_VARIANCES = (1.0, 0.1, 0.02)
_CONFIG_WEIGHT = 4.0
_GEOMETRY_WEIGHT = 0.7
_PRIOR_SPREAD = 0.9
_PERTURBATION = 0.5
_LEVEL_VARIANCE = 1.0
_NUGGET = 0.025  # its variance, over that of the smooth part
_LEAST_NOISE = 1e-3
_SHARED_DOUBT, _OWN_DOUBT = 0.7, 0.7  # standard deviations of the shares by which the prior mean's terms may be wrong


@dataclass(frozen=True, slots=True, kw_only=True)
class Observations:
    """The training set."""

    configs: Floats  # (n, d)
    identities: Ints  # (n,), equal for the results of one config
    geometries: Floats  # (m, e)
    owners: Ints  # (n,), each result's row in `geometries`
    scores: Floats  # (n,), standardised; higher is faster


def prior_log_params(config_width: int, geometry_width: int) -> Floats:
    # Weights shrink with the width, so that two random configs are equally alike in any space.
    config_weights = np.full(config_width, _CONFIG_WEIGHT / max(config_width, 1))
    geometry_weights = np.full(geometry_width, _GEOMETRY_WEIGHT)
    return np.asarray(np.log(np.concatenate([_VARIANCES, config_weights, geometry_weights])))


def geometry_weights(log_params: Floats, config_width: int) -> Floats:
    return np.exp(log_params[len(_VARIANCES) + config_width :])


def perturb(log_params: Floats, seed: int, share: float = 1.0) -> Floats:
    """Perturbs the fitted weights at random, so that a feature wrongly thought idle still gets explored."""
    shifts = np.random.default_rng(seed).normal(scale=_PERTURBATION, size=len(log_params))
    shifts[: len(_VARIANCES)] = 0
    return log_params + share * shifts


def fit(data: Observations, log_params: Floats, steps: int) -> Floats:
    """Fits the log-hyperparameters by MAP, with Rprop."""
    prior = prior_log_params(data.configs.shape[1], data.geometries.shape[1])
    step_sizes, previous = np.full(len(log_params), 0.25), np.zeros(len(log_params))
    for _ in range(steps):
        direction = np.sign(GaussianProcess(data, log_params).gradient() - (log_params - prior) / _PRIOR_SPREAD**2)
        step_sizes *= np.where(direction * previous < 0, 0.5, np.where(previous == 0, 1.0, 1.2))
        log_params, previous = np.clip(log_params + step_sizes * direction, prior - 6, prior + 6), direction
    return log_params


class GaussianProcess:
    """The posterior, for fixed hyperparameters."""

    def __init__(self, data: Observations, log_params: Floats) -> None:
        self._data = data
        values, width = np.exp(log_params), data.configs.shape[1]
        self._shared, self._private, self._noise = map(float, values[:3])
        self._scales = np.sqrt(values[3 : 3 + width])
        self._configs = data.configs * self._scales
        self._geometries = data.geometries * np.sqrt(values[3 + width :])
        self._config_kernel, self._config_derivative = _matern(_distances(self._configs, self._configs))
        self._config_kernel += _NUGGET * (data.identities[:, None] == data.identities)
        self._geometry_kernel, self._geometry_derivative = _matern(_distances(self._geometries, self._geometries))
        between = self._shared * self._geometry_kernel + self._private * np.eye(len(data.geometries))
        self._to_geometries = between[data.owners]
        self._between = self._to_geometries.take(data.owners, axis=1)
        covariance = self._config_kernel * self._between + _LEVEL_VARIANCE * (data.owners[:, None] == data.owners)
        covariance[np.diag_indices_from(covariance)] += self.noise
        self._inverse_cholesky = _inverse_lower(np.linalg.cholesky(covariance))
        self._alpha = self._inverse_cholesky.T @ (self._inverse_cholesky @ data.scores)

    @property
    def noise(self) -> float:
        return self._noise + _LEAST_NOISE

    @property
    def variance(self) -> float:
        """The prior variance of a score."""
        return (self._shared + self._private) * (1 + _NUGGET) + _LEVEL_VARIANCE

    def correct(self, terms: Floats, most: float) -> Floats:
        """Learns by what share, at `most`, each of the prior mean's (n, t) terms was too small, and refits."""
        whitened, residuals = self._inverse_cholesky @ terms, self._inverse_cholesky @ self._data.scores
        doubt = _SHARED_DOUBT**2 + _OWN_DOUBT**2 * np.eye(terms.shape[1])
        shares = np.linalg.solve(whitened.T @ whitened + np.linalg.inv(doubt), whitened.T @ residuals)
        shares = np.minimum(shares, most)
        self._alpha = self._inverse_cholesky.T @ (residuals - whitened @ shares)
        return np.asarray(shares, dtype=np.float64)

    def gradient(self) -> Floats:
        """The gradient of the log marginal likelihood L by `log_params`."""
        dl_dk = 0.5 * (np.outer(self._alpha, self._alpha) - self._inverse_cholesky.T @ self._inverse_cholesky)
        member = np.eye(len(self._geometries))[self._data.owners]
        by_geometry = member.T @ (dl_dk * self._config_kernel) @ member
        variances = [
            self._shared * np.sum(by_geometry * self._geometry_kernel),
            self._private * np.trace(by_geometry),
            self._noise * np.trace(dl_dk),
        ]
        configs = _weighted_squares(dl_dk * self._between * self._config_derivative, self._configs)
        geometries = _weighted_squares(by_geometry * self._shared * self._geometry_derivative, self._geometries)
        return np.concatenate([variances, configs, geometries])

    def similarity(self, configs: Floats, identities: Ints) -> Singles:
        """The (q, n) kernel of candidates with the results' configs, whatever their geometries."""
        kernel = _matern_single(configs * self._scales, self._configs)
        kernel[identities[:, None] == self._data.identities] += _NUGGET
        return kernel

    def means(self, similarity: Singles) -> Floats:
        """The (q, m) posterior means of candidates, on every geometry."""
        levels = _LEVEL_VARIANCE * np.bincount(self._data.owners, self._alpha, len(self._geometries))
        return np.asarray(similarity @ (self._to_geometries * self._alpha[:, None]).astype(np.float32) + levels)

    def explained(self, similarity: Singles) -> Singles:
        """The (q, n) factor V for which V V^T is the covariance on geometry 0 that the results account for."""
        cross = similarity * self._to_geometries[:, 0].astype(np.float32)
        cross += np.float32(_LEVEL_VARIANCE) * (self._data.owners == 0)
        return cross @ self._inverse_cholesky.T.astype(np.float32)

    def covariance(self, configs: Floats, explained: Singles) -> Floats:
        """The (q, q) posterior covariance of candidates."""
        scaled = configs * self._scales
        kernel = _matern_single(scaled, scaled) + _NUGGET * np.eye(len(scaled))
        prior = (self._shared + self._private) * kernel + _LEVEL_VARIANCE
        return np.asarray(prior - explained @ explained.T, dtype=np.float64)


def _distances(left: Floats, right: Floats) -> Floats:
    table: Floats = (-6 * left) @ right.T
    table += 3 * (left**2).sum(axis=1)[:, None]
    table += 3 * (right**2).sum(axis=1)
    np.sqrt(np.abs(table, out=table), out=table)
    return table


def _matern(distances: Floats) -> tuple[Floats, Floats]:
    """The Matern 3/2 kernel, and its derivative by the squared distance."""
    decay = np.exp(-distances)
    return (1 + distances) * decay, -1.5 * decay


def _matern_single(left: Floats, right: Floats) -> Singles:
    """The Matern 3/2 kernel in single precision and in place, since most of the search's time is spent here."""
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
    """Inverts a lower triangular matrix by blocks: NumPy has no triangular solver, and its general one is slow."""
    if len(matrix) <= 32:
        return np.asarray(np.linalg.inv(matrix), dtype=np.float64)
    half = len(matrix) // 2
    inverse = np.zeros(matrix.shape)
    inverse[:half, :half] = top = _inverse_lower(matrix[:half, :half])
    inverse[half:, half:] = bottom = _inverse_lower(matrix[half:, half:])
    inverse[half:, :half] = -bottom @ matrix[half:, :half] @ top
    return inverse
