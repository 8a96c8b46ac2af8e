"""Fits each kind of rule to one category's times, and judges them on geometries that they never saw.

A slowdown is log2 of a config's time over the geometry's best, and NaN where the config was not measured.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from warptune.storage.lookup.arithmetic import OCTAVE, level
from warptune.storage.lookup.rules import METHODS, Choice, Rule, TreeNode
from warptune.tasks.core.values import Scalar

MOST_CHOICES = 48
WORST_SLOWDOWN = 4.0  # also that of a config that fails

_LEAST_GUESS = 0.3  # an unmeasured config is taken to be about a quarter slower than the best, or worse
_POOL_CELLS = 1 << 15
_NUGGET = OCTAVE / 8  # geometries this close are averaged, not told apart
_LOST_PARTS = 1000
_SLOPE_PARTS = 1 << 20

_DEPTH = 4
_SMALLEST_LEAF = 2
_LEAST_GAIN = 0.002  # of the mean lost share over all geometries
_DERIVED_HANDICAP = 0.9  # there are many derived features, so some fit by chance
_PAIRED_AXES = 6
_DIVISORS = (2, 4, 8, 16, 32, 64, 128)


class TrainingSet(NamedTuple):
    """One category's slowdowns: a row for each geometry, and a column for each config."""

    blank: Rule  # says what the rules are for
    geometries: Sequence[Mapping[str, Scalar]]
    axes: Sequence[str]
    choice: Callable[[int], Choice]  # of a column: only the few that a rule keeps are decoded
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
        rule = sample.blank._replace(method=method, choices=[sample.choice(column) for column in self.columns])
        if method == "single":
            return rule._replace(tree=leaf(self._lost))
        if method == "tree":
            return rule._replace(tree=grow_tree(sample.geometries, sample.axes, self._levels, self._lost))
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


def leaf(lost: np.ndarray) -> TreeNode:
    return {"ranking": np.argsort(lost.sum(axis=0), kind="stable").tolist()}


def grow_tree(
    geometries: Sequence[Mapping[str, Any]], axes: Sequence[str], levels: np.ndarray, lost: np.ndarray
) -> TreeNode:
    """Grows a decision tree greedily, as CART does, but by lost time. `lost` is geometries by configs."""
    tests, values = zip(*_features(geometries, axes, levels), strict=True)
    features = np.array(values)
    handicaps = np.array([1 if len(test.get("powers", ())) == 1 else _DERIVED_HANDICAP for test in tests])
    least_gain = _LEAST_GAIN * _LOST_PARTS * len(lost)

    def node(rows: np.ndarray, depth: int) -> TreeNode:
        if depth == _DEPTH or len(rows) < 2 * _SMALLEST_LEAF:
            return leaf(lost[rows])
        gain, feature, below = _best_split(features[:, rows], lost[rows], handicaps)
        if gain < least_gain:
            return leaf(lost[rows])
        passes = features[feature, rows] < below
        test: TreeNode = tests[feature] | ({"below": below} if "powers" in tests[feature] else {})
        return test | {"then": node(rows[passes], depth + 1), "else": node(rows[~passes], depth + 1)}

    return node(np.arange(len(lost)), 0)


def _features(
    geometries: Sequence[Mapping[str, Any]], axes: Sequence[str], levels: np.ndarray
) -> list[tuple[TreeNode, np.ndarray]]:
    """Each test, and every geometry's value: low ones pass."""
    widest = sorted(np.argsort(-np.ptp(levels, axis=0), kind="stable")[:_PAIRED_AXES].tolist())
    products = [{axis: 1} for axis in range(len(axes))]
    products += [{first: 1, second: power} for first, second in combinations(widest, 2) for power in (1, -1)]
    products += [dict.fromkeys(range(len(axes)), 1)] if len(axes) > 2 else []
    features: list[tuple[TreeNode, np.ndarray]] = [
        ({"powers": {axes[axis]: power for axis, power in one.items()}}, levels[:, list(one)] @ list(one.values()))
        for one in products
    ]
    for name in (axes[axis] for axis in widest if isinstance(geometries[0][axes[axis]], int)):
        values = np.array([geometry[name] for geometry in geometries], np.int64)
        features += [({"field": name, "multiple_of": n}, np.sign(values % n)) for n in _DIVISORS]
    return features


def _best_split(features: np.ndarray, lost: np.ndarray, handicaps: np.ndarray) -> tuple[float, int, int]:
    """The gain, the feature, and the value that its low side is below."""
    order = np.argsort(features, axis=1, kind="stable")
    values = np.take_along_axis(features, order, axis=1)
    total = lost.sum(axis=0, dtype=np.int32)
    low = np.cumsum(lost[order[:, :-1]], axis=1, dtype=np.int32)
    gains = (total.min() - low.min(axis=2) - (total - low).min(axis=2)) * handicaps[:, None]
    gains[values[:, 1:] == values[:, :-1]] = 0
    gains[:, : _SMALLEST_LEAF - 1] = gains[:, len(lost) - _SMALLEST_LEAF :] = 0
    feature, place = np.unravel_index(np.argmax(gains), gains.shape)
    return float(gains[feature, place]), int(feature), int(values[feature, place] + values[feature, place + 1] + 1) // 2
