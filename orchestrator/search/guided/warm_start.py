"""Warm start: ranks configs for a new geometry by Bayesian linear regression on thoroughly searched neighbours.

The Gaussian process sees a few hundred results and smooths over them. Where neighbours have measured the same configs,
their times say more: their mean is the prediction, and the ways in which they differ are what a trial can reveal.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warptune.orchestrator.search.guided.acquisition import Ranking, expected_improvement
from warptune.orchestrator.search.guided.features import Floats

_SOFTENING = 0.3  # added to speeds before their logarithm, so that the very slow and the failed do not dominate
_NOISE = 0.03**2
_UNEXPLAINED = 0.01**2
_LEVEL_SPREAD = 0.3


@dataclass(frozen=True, slots=True, kw_only=True)
class WarmStartJob:
    """A pure job that predicts a geometry's scores as a blend of its neighbours'."""

    problem: int
    solver: int
    theirs: Floats  # speeds, NaN if unknown. A row per neighbour, nearest first; columns: measured, pending, candidates
    own: Floats  # speeds of the measured
    pending: int
    candidates: Sequence[int]
    count: int

    def __call__(self) -> Ranking:
        mean, basis = self._prior()
        measured, taken = len(self.own), len(self.own) + self.pending
        if measured:
            # Own speeds are relative to the best so far, which is about as fast as the neighbours found it.
            scores = np.log(self.own * max(np.exp(mean[:measured].max()) - _SOFTENING, 0) + _SOFTENING)
            seen = basis[:, :measured]
            mean = mean + (_posterior_covariance(seen) @ seen @ (scores - mean[:measured]) / _NOISE) @ basis
        tried, chosen = list(range(taken)), []
        for _ in range(min(self.count, len(self.candidates))):
            leader = max(tried, key=mean.__getitem__, default=int(mean.argmax()))
            apart = basis - basis[:, [leader]]
            variance = np.sum(apart * (_posterior_covariance(basis[:, tried]) @ apart), axis=0) + _UNEXPLAINED
            gain = expected_improvement(mean - mean[leader], variance) if tried else np.exp(mean)
            gain[tried] = -1
            tried.append(int(gain.argmax()))
            chosen.append((self.candidates[tried[-1] - taken], float(gain.max())))
        return Ranking(problem=self.problem, solver=self.solver, configs=chosen)

    def _prior(self) -> tuple[Floats, Floats]:
        """Each config's mean score, and rows whose standard normal blend is the geometry's departure from that."""
        known = ~np.isnan(self.theirs)
        typical = np.nansum(self.theirs, axis=0) / (known.sum(axis=0) + 0.5)  # shrunk, since few may vouch for it
        scores = np.log(np.where(known, self.theirs, typical) + _SOFTENING)
        weights = 1 / np.arange(1, len(scores) + 1)
        weights /= weights.sum()
        mean = weights @ scores
        return mean, np.vstack([(scores - mean) * np.sqrt(weights)[:, None], np.full(len(mean), _LEVEL_SPREAD)])


def _posterior_covariance(seen: Floats) -> Floats:
    """The blend's covariance once the configs with these columns are measured."""
    return np.asarray(np.linalg.inv(np.eye(len(seen)) + seen @ seen.T / _NOISE), dtype=np.float64)
