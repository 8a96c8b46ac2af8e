"""Parameter values and geometries as numbers, judged by their values alone: never by name or listed order."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from warptune.tasks.core.values import Scalar

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_MOST_LABELS = 16
_MOST_FACTORS = 8
_PRODUCT_RANGE = 1.8

# The prior, in standard deviations of the scores.
_ODD_HANDICAP = 0.3  # for each value that is not a power of two
_EARLY_ODD_HANDICAP = 0.35  # more, while there are few results
_EXTREME_HANDICAP = 1.8  # while there are few results, for a config whose products are all at their least or most
_FEW_RESULTS = 60


class ConfigEncoder:
    """Makes features of configs, given as rows of positions in the parameters' value lists.

    Products of two parameters are features too: what counts is often a block's or a tile's size, whatever its shape.
    """

    def __init__(self, lists: Sequence[Sequence[object]]) -> None:
        self._tables: list[tuple[int, Floats]] = []  # each with its parameter's place
        self._odd: list[tuple[int, Floats]] = []
        factors: list[tuple[int, Floats]] = []
        for place, values in ((place, part) for place, listed in enumerate(lists) for part in _parts(listed)):
            numbers = _numbers(values)
            if numbers is None:
                self._tables.append((place, _labels(values)))
            else:
                ranks = np.unique(numbers, return_inverse=True)[1].astype(np.float64)
                odd = _is_odd(numbers)
                self._tables.append((place, _varying([ranks, odd])))
                self._odd.append((place, odd - odd.min()))
                if ranks.max() > 1 and numbers.min() > 0:
                    factors.append((place, np.log(numbers) - np.log(numbers.min())))
        self._factors = sorted(factors, key=lambda factor: -factor[1].max())[:_MOST_FACTORS]
        pairs = list(combinations(range(len(self._factors)), 2))
        self._products = np.zeros((len(self._factors), len(pairs)))  # from the factors' logarithms to a product's
        for column, pair in enumerate(pairs):
            self._products[pair, column] = _PRODUCT_RANGE / sum(self._factors[n][1].max() for n in pair)
        self.width = sum(table.shape[1] for _, table in self._tables) + len(pairs)

    def features(self, positions: Ints) -> Floats:
        """A row of features for each config, each from 0 to about 1."""
        columns = [table.take(positions[:, n], axis=0) for n, table in self._tables]
        logs = np.array([logs[positions[:, n]] for n, logs in self._factors]).reshape(
            len(self._factors), len(positions)
        )
        return np.hstack([*columns, logs.T @ self._products])

    def prior(self, positions: Ints, features: Floats, results: int) -> Floats:
        """A row for each config, of terms that add up to its expected score, apart from what `results` show.

        Hardware favours powers of two, and blocks and tiles that are neither very small nor very large.
        """
        early = 1 / (1 + (results / _FEW_RESULTS) ** 2)
        odd = [(_ODD_HANDICAP + early * _EARLY_ODD_HANDICAP) * odd[positions[:, n]] for n, odd in self._odd]
        off_centre = 2 * features[:, self.width - self._products.shape[1] :] / _PRODUCT_RANGE - 1
        extreme = early * _EXTREME_HANDICAP * (off_centre**2).sum(axis=1) / (off_centre.shape[1] or 1)
        return -np.column_stack([*odd, extreme])


def identities(positions: Ints) -> Ints:
    """A hash of each config, since its index may not fit in 64 bits."""
    return np.asarray(positions @ _multipliers(positions.shape[1]), dtype=np.int64)


@cache
def _multipliers(count: int) -> Ints:
    return np.random.default_rng(0).integers(2**63, size=count)


def geometry_features(geometries: Sequence[Mapping[str, Scalar]], origins: Sequence[str]) -> Floats:
    """A row in [0, 1] for each geometry, with the device and build that it was measured on."""
    columns = [_labels(origins)]
    for name in sorted({name for geometry in geometries for name in geometry}):
        values = [geometry.get(name, "") for geometry in geometries]
        numbers = _numbers(values)
        if numbers is None:
            columns.append(_labels(values))
        else:
            columns.append(_varying([np.log(numbers) if numbers.min() > 0 else np.arcsinh(numbers)]))
    return np.hstack(columns)


def _parts(values: Sequence[object]) -> list[Sequence[object]]:
    """A parameter's values as lists of scalars: one for each item of a tuple, and one for whether it is a number."""
    if width := max((len(value) for value in values if isinstance(value, tuple)), default=0):
        rows = [(*(value if isinstance(value, tuple) else [value]), *[None] * width) for value in values]
        return [part for item in range(width) for part in _parts([row[item] for row in rows])]
    numbers = [value for value in values if isinstance(value, int | float)]
    if 1 < len(numbers) < len(values) and not any(isinstance(value, str) for value in values):
        kinds = ["" if isinstance(value, int | float) else repr(value) for value in values]
        return [kinds, [min(numbers) if kind else value for kind, value in zip(kinds, values, strict=True)]]
    return [values]


def _numbers(values: Sequence[object]) -> Floats | None:
    if not all(isinstance(value, int | float) for value in values):
        return None
    return np.nan_to_num(np.array(values, dtype=np.float64))


def _is_odd(numbers: Floats) -> Floats:
    """Whether a whole number is neither a power of two, which hardware favours, nor zero, which tends to mean off."""
    return np.asarray((np.frexp(numbers)[0] > 0.5) & (numbers % 1 == 0).all(), dtype=np.float64)


def _labels(values: Sequence[object]) -> Floats:
    """A column for each label, or, for very many, for each bit of its number."""
    codes = np.unique([repr(value) for value in values], return_inverse=True)[1]
    count = int(codes.max(initial=0)) + 1
    if 2 < count <= _MOST_LABELS:
        return np.asarray(np.eye(count)[codes] * 0.5**0.5)  # any two are 1 apart
    return np.asarray((codes[:, None] >> np.arange((count - 1).bit_length())) & 1, dtype=np.float64)


def _varying(columns: Sequence[Floats]) -> Floats:
    """The columns that are not constant, scaled to [0, 1]."""
    table = np.column_stack(columns)
    table = table[:, np.ptp(table, axis=0) > 0]
    return np.asarray((table - table.min(axis=0)) / np.ptp(table, axis=0))
