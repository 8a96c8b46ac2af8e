"""The typical magnitude around each element of an output, from which its default `atol` follows.

An element near zero may be the sum of large terms, so its own magnitude says too little. The whole array's says too
much where there are masks, outliers or rows of another scale. Scales are base-2 logarithms, so that none overflows.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Array
from warptune.tasks.core.dtypes import limits_of

CHUNK = 1 << 16  # elements: temporaries stay in the cache
_LARGE = 1 << 22  # elements
_OFFSET = 16_500  # makes every exponent an index, longdouble's too
_GAP = 2  # empty octaves between clusters
_SMALLEST_MASK = 5  # as an exponent: 16
_SHORTEST_ROW, _BLOCK = 16, 64
_NORMAL_VARIANCE = 2.6  # of the exponents of a normal distribution's values
_MOST_SKEW = 5  # octaves by which the RMS may pass the geometric mean; a normal distribution's does by one


@dataclass(frozen=True, slots=True)
class _Cluster:
    """The nonzero finite elements whose exponents lie in one range."""

    exponents: Array  # those that occur, rising
    counts: Array
    squares: Array  # sums of the squared mantissas

    def __getitem__(self, part: slice) -> "_Cluster":
        return _Cluster(self.exponents[part], self.counts[part], self.squares[part])

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    @property
    def rms(self) -> float:
        top = int(self.exponents[-1])
        return top + math.log2(np.ldexp(self.squares, 2 * (self.exponents - top)).sum() / self.size) / 2

    @property
    def geometric_mean(self) -> float:
        return float(np.average(self.exponents, weights=self.counts)) - 0.5


class Scales:
    """The typical magnitudes of flat real `values`, which lie in memory as an array of `shape` in C order does.

    With `minus`, `overall` and `typical` are those of the difference.
    """

    def __init__(self, values: Array, shape: tuple[int, ...] = (), minus: Array | None = None) -> None:
        self._values, self._width = values, _row_length(shape)
        is_large = values.size >= _LARGE and values.dtype == np.float32

        def parts() -> Iterator[Array]:
            return chunks(values) if minus is None else map(np.subtract, chunks(values), chunks(minus))

        self._all = (_coarse_histogram(parts()) if is_large else None) or _histogram(parts())
        self._clusters = _clusters(self._all)
        self.overall = self._all.rms if self._clusters else -math.inf

    @property
    def typical(self) -> float:
        """The RMS without masks and outliers."""
        populous = [one for one in self._clusters if one.size >= min(8, self._all.size / 4)] or self._clusters
        return populous[0].rms if populous else -math.inf

    def of_elements(self, rtol: float) -> Array | None:
        """A scale for each element, or None if `overall` fits them all."""
        if not self._clusters:
            return None
        effects = self._effects(self._all)
        if len(self._clusters) == 1 and effects is None and self.overall <= self._all.geometric_mean + _MOST_SKEW:
            return None
        with np.errstate(all="ignore"):
            own = np.concatenate([np.log2(np.abs(_widened(part))).astype(np.float32) for part in chunks(self._values)])
        exponents = np.concatenate([exponents for _, exponents in _split(chunks(self._values))]) - _OFFSET
        eps = float(limits_of(self._values.dtype).eps)
        scales = np.empty_like(own)
        for cluster in self._clusters:
            inside = (exponents >= cluster.exponents[0]) & (exponents <= cluster.exponents[-1])
            local = effects if len(self._clusters) == 1 else self._effects(cluster)
            residuals = own[inside] if local is None else own[inside] - local[0][inside]
            top = float(residuals.max())
            rms = top + math.log2(np.exp2(2 * (residuals - top)).mean(dtype=float)) / 2
            base = min(rms, max(float(residuals.mean(dtype=float)) + _MOST_SKEW, rms + math.log2(32 * eps / rtol)))
            where = True if cluster is self._clusters[0] else inside  # zeros go with the smallest
            np.copyto(scales, min(base, self.overall) if local is None else base + local[0] + local[1], where=where)
        # Formulas such as log(1 + x) err by a rounding of 1 however small their result. Small rows are exempt.
        around = self.overall if effects is None else self._all.geometric_mean + effects[0] + effects[1] + _MOST_SKEW
        np.maximum(scales, np.minimum(around, 0) + rounding_scale(self._values.dtype, 8, rtol), out=scales)
        return scales

    def _effects(self, cluster: _Cluster) -> tuple[Array, Array] | None:
        """For each element, how far its row and column lie from a cluster's mean, and the uncertainty of that.

        None if no row or column differs by more than chance.
        """
        size, low, top = self._values.size, cluster.exponents[0] + _OFFSET, cluster.exponents[-1] + _OFFSET
        if cluster.size < 2 * _SHORTEST_ROW or top - low < 3:
            return None
        depths = np.zeros(-(-size // self._width) * self._width, np.uint8)  # octaves below the top; 0 for others
        for part, (_, exponents) in zip(chunks(depths[:size]), _split(chunks(self._values)), strict=True):
            part[:] = np.minimum(top + 1 - exponents, 255) * ((exponents >= low) & (exponents <= top))
        table, effect, error, found = depths.reshape(-1, self._width), np.zeros((1, 1)), np.zeros((1, 1)), False
        levels = np.minimum(cluster.exponents[-1] + 1 - cluster.exponents, 255)
        mean = np.average(levels, weights=cluster.counts)
        variance = np.average((levels - mean) ** 2, weights=cluster.counts)
        for axis in (1, 0):
            is_full = cluster.size == table.size
            counts = np.array(table.shape[axis]) if is_full else np.count_nonzero(table, axis, keepdims=True)
            offsets = (mean - table.sum(axis, np.int64, keepdims=True) / np.maximum(counts, 1)) * (counts >= 4)
            within = max(_NORMAL_VARIANCE, variance - (counts * offsets**2).sum() / cluster.size)
            deviations = np.sqrt(within / np.maximum(counts, 1))
            if (np.abs(offsets) > 1 + 5.6 * deviations).any():
                effect, error = effect + offsets, error + 2.5 * deviations * (counts >= 4)
                variance = within
                found = True
        if not found:
            return None
        first, second = (np.broadcast_to(one, table.shape).astype(np.float32).ravel()[:size] for one in (effect, error))
        return first, second


def rounding_scale(dtype: np.dtype[Any], roundings: int, rtol: float) -> float:
    """The scale whose `atol` is that many roundings of 1. Narrow types are computed in float32."""
    return min(0.0, math.log2(roundings * min(float(limits_of(dtype).eps), 2.0**-23) / rtol))


def chunks(values: Array) -> Iterator[Array]:
    return (values[start : start + CHUNK] for start in range(0, values.size, CHUNK))


def _widened(values: Array) -> Array:
    return values.astype(np.float32) if values.itemsize < 4 else values


def _split(parts: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
    """Mantissas and offset exponents, by chunk. Zeros, infinities and NaNs get the exponent 0."""
    for part in parts:
        with np.errstate(all="ignore"):
            mantissas, exponents = np.frexp(_widened(part))
            exponents += _OFFSET
            exponents *= np.isfinite(mantissas) & (mantissas != 0)
        yield mantissas, exponents


def _histogram(parts: Iterable[Array]) -> _Cluster:
    counts, squares = np.zeros(2 * _OFFSET, np.int64), np.zeros(2 * _OFFSET)
    for mantissas, exponents in _split(parts):
        counts += np.bincount(exponents, minlength=counts.size)
        with np.errstate(all="ignore"):
            squares += np.bincount(exponents, np.square(mantissas).astype(float), counts.size)
    present = np.flatnonzero(counts[1:]) + 1
    return _Cluster(present - _OFFSET, counts[present], squares[present])


def _coarse_histogram(parts: Iterable[Array]) -> _Cluster | None:
    """`_histogram` of float32 values rounded to 8 bits, several times faster. None if some are denormal."""
    counts, nonzero = np.zeros(1 << 15, np.int64), 0
    for part in parts:
        magnitudes = part.view(np.uint32) & np.uint32(0x7FFF_FFFF)
        nonzero += int(np.count_nonzero(magnitudes))
        found = np.bincount(np.right_shift(magnitudes, 16, out=magnitudes))
        counts[: found.size] += found
    table = counts.reshape(256, 128)  # by exponent and mantissa
    if table[1:].sum() != nonzero:
        return None
    present = np.flatnonzero(table[1:-1].any(1)) + 1
    mantissas = (128.5 + np.arange(128)) / 256
    return _Cluster(present - 126, table[present].sum(1), table[present] @ mantissas**2)


def _clusters(rest: _Cluster) -> list[_Cluster]:
    """Splits at empty octaves, but not at those that chance leaves among a distribution's smallest values."""
    found: list[_Cluster] = []
    counts = dict(zip(rest.exponents.tolist(), rest.counts.tolist(), strict=True))
    for start, exponent in reversed(list(enumerate(counts))[1:]):
        below, further = counts.get(exponent - 1, 0), counts.get(exponent - 2, 0)
        # A mask of -100 beside values of 30 leaves no gap, but it rises steeply from a valley.
        is_peak = exponent >= _SMALLEST_MASK and counts[exponent] >= max(16, 8 * below) and below <= further
        if not is_peak and exponent - rest.exponents[start - 1] <= _GAP:
            continue
        lower, upper = rest[:start], rest[start:]
        edge = upper.counts[upper.exponents <= upper.exponents[0] + 1].sum()
        thins_out = edge < min(16, upper.size / 2)
        is_few = lower.size <= min(8, upper.size / 4)
        if not (thins_out and is_few and upper.exponents[0] - lower.exponents[-1] <= 10):
            found.insert(0, upper)
            rest = lower
    return [rest, *found] if rest.size else []


def _row_length(shape: tuple[int, ...]) -> int:
    """The length of as few last axes as give a sample of some size. A flat array is cut into blocks."""
    length = 1
    for extent in [extent for extent in shape if extent > 1][:0:-1]:
        length *= extent
        if length >= _SHORTEST_ROW:
            break
    return length if length >= 4 else _BLOCK // length * length
