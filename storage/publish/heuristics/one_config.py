"""What is lost by using one config for every geometry of an operation, in place of each one's winner."""

from dataclasses import dataclass

import numpy as np

from warptune.storage.lookup.rules import Choice
from warptune.storage.publish.heuristics.evidence import TimeMatrix

_SMALLEST_GAIN = 1.05  # for which a config that was not measured everywhere is worth naming


@dataclass(frozen=True, slots=True, kw_only=True)
class Loss:
    """One config's time or energy over that of the selected configs, on the geometries where it was measured."""

    choice: Choice
    measured: int  # geometries
    mean: float  # geometric
    total: float  # of the sums, in which each geometry counts as often as its weight says
    worst: float
    worst_geometry: int  # a position among the matrix's entries


def least_losses(times: TimeMatrix, weights: np.ndarray) -> list[Loss]:
    """The best config that was measured everywhere, and a better one that was measured on half the weight, if any.

    Neither failed anywhere. They are judged by the total if the weights differ, and otherwise by the mean.
    """
    ratios = 1 / np.maximum(times.fractions(), np.finfo(float).eps)
    costs = (weights * [entry.score for entry in times.entries])[times.rows]

    def summed(cells: np.ndarray) -> np.ndarray:
        return np.bincount(times.columns, cells, len(times.names))

    def averaged(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(invalid="ignore"):  # for a config that was measured only on other geometries
            return np.exp(summed(np.log(cells)) / measured), summed(costs * cells) / summed(costs)

    measured, is_weighted = summed(np.ones(len(ratios))), bool(np.ptp(weights))
    is_sound = (summed(np.isinf(times.scores)) == 0) & np.array([one not in times.barred for one in times.names], bool)
    means, totals = averaged(ratios)
    losses = totals if is_weighted else means
    everywhere = _least(losses, is_sound & (measured == len(times.entries)))
    is_promising = is_sound & (summed(weights[times.rows]) >= weights.sum() / 2)
    is_promising &= (measured > 1) & (measured < len(times.entries))
    for column in everywhere:  # another must beat it on the geometries that both were measured on
        is_promising &= _SMALLEST_GAIN * losses < averaged(ratios[times.columns == column][times.rows])[is_weighted]
    found = []
    for column in (*everywhere, *_least(losses, is_promising)):
        worst = np.argmax(ratios * (times.columns == column))
        found.append(
            Loss(
                choice=times.choice(column),
                measured=int(measured[column]),
                mean=float(means[column]),
                total=float(totals[column]),
                worst=float(ratios[worst]),
                worst_geometry=int(times.rows[worst]),
            )
        )
    return found


def _least(losses: np.ndarray, is_allowed: np.ndarray) -> list[int]:
    """The position of the least allowed loss, or nothing."""
    return [int(np.argmin(np.where(is_allowed, losses, np.inf)))] if is_allowed.any() else []
