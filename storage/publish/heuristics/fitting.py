"""Fits each kind of rule to one category's times, and judges them on geometries that they never saw.

A slowdown is log2 of a config's time over the geometry's best, and NaN where the config was not measured.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from warptune.storage.lookup.arithmetic import OCTAVE, level
from warptune.storage.lookup.rules import METHODS, Choice, Rule
from warptune.storage.publish.heuristics import tree
from warptune.tasks.core.values import Scalar

MOST_CHOICES = 48
WORST_SLOWDOWN = 4.0  # also that of a config that fails

_LEAST_GUESS = 0.3  # an unmeasured config is taken to be about a quarter slower than the best, or worse
_POOL_CELLS = 1 << 15
_NUGGET = OCTAVE / 8  # geometries this close are averaged, not told apart
_LOST_PARTS = 1000
_SLOPE_PARTS = 1 << 20


class TrainingSet(NamedTuple):
    """One category's slowdowns: a row for each geometry, and a column for each of `choices`."""

    blank: Rule  # says what the rules are for
    geometries: Sequence[Mapping[str, Scalar]]
    axes: Sequence[str]
    choices: Sequence[Choice]
    solvers: np.ndarray  # a number for the solver of each choice
    slowdowns: np.ndarray

    def only(self, rows: np.ndarray) -> "TrainingSet":
        return self._replace(geometries=[self.geometries[row] for row in rows], slowdowns=self.slowdowns[rows])


class HeldOut(NamedTuple):
    """What one method lost on one geometry."""

    method: str
    lost: float  # 1 - best time / time
    is_measured: bool  # if not, `lost` is that of the geometry's median config


class Fit:
    """Imputes unmeasured slowdowns by inverse-distance weighting, shortlists configs, and fits rules to them."""

    def __init__(self, sample: TrainingSet) -> None:
        self._sample = sample
        self._levels = np.array([[level(one[name]) for name in sample.axes] for one in sample.geometries])  # type: ignore[arg-type]
        self._gaps = np.sqrt(sum((axis[:, None] - axis) ** 2 for axis in self._levels.T))
        pool = _promising(sample.slowdowns, sample.solvers)
        nearness = 1 / (self._gaps + 1) ** 3
        np.fill_diagonal(nearness, 0 if len(nearness) > 1 else 1)
        nearness /= nearness.sum(axis=1, keepdims=True)
        known = sample.slowdowns[:, pool]
        guessed = np.where(np.isnan(known), np.maximum(_medians(known), _LEAST_GUESS)[:, None], known)
        filled = np.where(np.isnan(known), np.maximum(nearness @ guessed, guessed / 2), known)
        kept = _shortlist(np.vstack([filled, nearness @ filled, filled.mean(axis=0)]), sample.solvers[pool])
        self.columns, self._slowdowns = pool[kept], filled[:, kept]

    def rule(self, method: str) -> Rule:
        sample = self._sample
        rule = sample.blank._replace(method=method, choices=[sample.choices[column] for column in self.columns])
        if method == "single":
            return rule._replace(tree=tree.leaf(self._lost))
        if method == "tree":
            return rule._replace(tree=tree.grow(sample.geometries, sample.axes, self._levels, self._lost, _LOST_PARTS))
        costs = self._slopes() if method == "interpolation" else np.pad(self._lost, ((1, 0), (0, 0)))
        return rule._replace(axes=list(sample.axes), points=self._levels.tolist(), costs=costs.T.tolist())

    @cached_property
    def _lost(self) -> np.ndarray:
        return np.rint(_LOST_PARTS * (1 - 2**-self._slowdowns)).astype(np.int16)  # type: ignore[no-any-return]

    def _slopes(self) -> np.ndarray:
        """Kriging with a linear variogram: a slowdown is a constant plus a multiple of each geometry's distance.

        Unlike a vote, it counts a cluster of geometries once, and it has no length scale to fit.
        """
        system = np.pad(self._gaps - _NUGGET * np.eye(len(self._gaps)), (1, 0), constant_values=1)
        system[0, 0] = 0
        slopes = np.linalg.solve(system, np.pad(self._slowdowns, ((1, 0), (0, 0))))
        return np.rint(slopes * _SLOPE_PARTS).astype(np.int64)  # type: ignore[no-any-return]


def hold_out(sample: TrainingSet, rows: np.ndarray) -> Iterator[HeldOut]:
    """One fold of cross-validation: fits every rule, shortlist included, without `rows`, and scores it on them."""
    fit = Fit(sample.only(np.delete(np.arange(len(sample.geometries)), rows)))
    rules = [fit.rule(method) for method in METHODS]
    for row in rows:
        slowdowns = sample.slowdowns[row]
        measured = ~np.isnan(slowdowns)
        # A solver with no trial here does not apply, so that a look-up would pass over it.
        applies = np.bincount(sample.solvers, measured)[sample.solvers[fit.columns]] > 0
        typical = max(_medians(slowdowns[measured][None])[0], _LEAST_GUESS)
        for rule in rules:
            first = next((fit.columns[place] for place in rule.rank(sample.geometries[row]) if applies[place]), None)
            is_measured = first is not None and bool(measured[first])
            yield HeldOut(rule.method, float(1 - 2 ** -(slowdowns[first] if is_measured else typical)), is_measured)


def _medians(slowdowns: np.ndarray) -> np.ndarray:
    """The median of each row's measured cells."""
    if not slowdowns.size:
        return np.full(len(slowdowns), WORST_SLOWDOWN)
    middle = np.count_nonzero(~np.isnan(slowdowns), axis=1) // 2
    return np.fmin(np.sort(slowdowns, axis=1)[np.arange(len(slowdowns)), middle], WORST_SLOWDOWN)  # type: ignore[no-any-return]


def _promising(slowdowns: np.ndarray, solvers: np.ndarray) -> np.ndarray:
    """The columns that come closest to winning somewhere, as many as are cheap to work with."""
    best = np.fmin.reduce(slowdowns, axis=0)
    order = np.lexsort((-np.count_nonzero(slowdowns < _LEAST_GUESS, axis=0), best))
    order = order[: max(1, np.count_nonzero(best < WORST_SLOWDOWN))]
    return _with_every_solver(order, solvers, max(_POOL_CELLS // len(slowdowns), 4 * MOST_CHOICES))


def _shortlist(forecasts: np.ndarray, solvers: np.ndarray) -> np.ndarray:
    """The columns that lead most rows, and then those that come closest to leading one."""
    behind = np.round(forecasts - forecasts.min(axis=1, keepdims=True), 6)
    leads = np.count_nonzero(behind == 0, axis=0)
    return _with_every_solver(
        np.lexsort((behind.sum(axis=0).round(6), behind.min(axis=0), -leads)), solvers, MOST_CHOICES
    )


def _with_every_solver(order: np.ndarray, solvers: np.ndarray, most: int) -> np.ndarray:
    """The start of `order`, and each solver's first, for geometries to which the leading solver does not apply."""
    kept = np.arange(len(order)) < most
    kept[np.unique(solvers[order], return_index=True)[1]] = True
    return order[kept]
