"""A small decision tree whose splits minimise lost time, not misclassification."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from warptune.storage.lookup.rules import TreeNode

_DEPTH = 4
_SMALLEST_LEAF = 2
_LEAST_GAIN = 0.002  # of the mean lost share over all geometries
_DERIVED_HANDICAP = 0.9  # there are many derived features, so some fit by chance
_PAIRED_AXES = 6
_DIVISORS = (2, 4, 8, 16, 32, 64, 128)


def leaf(lost: np.ndarray) -> TreeNode:
    return {"ranking": np.argsort(lost.sum(axis=0), kind="stable").tolist()}


def grow(
    geometries: Sequence[Mapping[str, Any]], axes: Sequence[str], levels: np.ndarray, lost: np.ndarray, whole: int
) -> TreeNode:
    """Grows a tree greedily, as CART does. `lost` is geometries by configs, in parts of `whole`."""
    tests, values = zip(*_features(geometries, axes, levels), strict=True)
    features = np.array(values)
    handicaps = np.array([1 if len(test.get("powers", ())) == 1 else _DERIVED_HANDICAP for test in tests])
    least_gain = _LEAST_GAIN * whole * len(lost)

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
