"""Acquisition: expected improvement, in batches by the kriging believer."""

from dataclasses import dataclass

import numpy as np

from warptune.orchestrator.search.guided.features import Floats


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranking:
    """A model job's result: the configs to try next on one geometry."""

    problem: int
    solver: int
    configs: list[tuple[int, float]]  # in order, each with the share of the best time that it is expected to save
    log_params: Floats | None = None  # the Gaussian process's, if the job fitted them


def expected_improvement(lead: Floats, variance: Floats) -> Floats:
    """Expected improvement: the mean amount by which a normal variable with the mean `lead` passes zero."""
    spread = np.sqrt(np.maximum(variance, 1e-9))
    z = np.minimum(np.abs(lead) / spread, 30)
    # The normal tail by Borjesson and Sundberg's fraction, since NumPy has no erf.
    tail = 1 - z / (0.661 * z + 0.339 * np.sqrt(z * z + 5.51))
    return np.asarray(np.maximum(lead, 0) + spread * tail * np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi))


def kriging_believer(
    lead: Floats, covariance: Floats, noise: float, pending: int, count: int
) -> list[tuple[int, float]]:
    """Picks a varied batch by the kriging believer: one by one, as if each earlier pick had come out as predicted.

    The first `pending` rows are picked already. Returns positions among the others, with their expected improvements.
    """
    total = min(len(lead), pending + count)
    variance, factors = covariance.diagonal().copy(), np.zeros((total, len(lead)))
    free, chosen = np.ones(len(lead), dtype=bool), []
    for step in range(total):
        pick = step
        if step >= pending:
            gain = expected_improvement(lead, variance)
            pick = int(np.where(free, gain, -1).argmax())
            chosen.append((pick - pending, float(gain[pick])))
        free[pick] = False
        lead = lead - max(lead[pick], 0)
        factors[step] = covariance[pick] - factors[:step, pick] @ factors[:step]
        factors[step] /= np.sqrt(max(variance[pick], 0) + noise)
        variance -= factors[step] ** 2
    return chosen
