"""What topk computes: its inputs, the array library's way to it, and what counts as right."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import warptune as wt

INFINITY_BITS = 0x7F800000
TIES = 3


def k_fits(g: wt.Values) -> bool | wt.Skip:
    return bool(g.k <= g.length) or wt.Skip(f"k={g.k} is more than the {g.length} values of a row. Lower k")


def arguments(g: wt.Values, rng: np.random.Generator) -> dict[str, Any]:
    x = rng.standard_normal((g.rows, g.length), np.float32)
    plant_traps(g, x, rng)
    return {
        "values": wt.Out((g.rows, g.k), np.float32),
        "indices": wt.Out((g.rows, g.k), np.int64),
        "x": x,
        **{name: np.int64(g[name]) for name in ("rows", "length", "k")},
        "largest": np.int32(g.largest),
    }


def plant_traps(g: wt.Values, x: Any, rng: np.random.Generator) -> None:
    """Gives each row a few values that careless kernels get wrong, and copies of its k-th.

    Many would change what is timed: a selection whose best k are all NaN has little left to do. So they take at most
    an eighth of a row, and about half of its best k.
    """
    highest, lowest = [-np.nan, np.inf, np.nan], [-np.inf]
    winning, losing = (highest, lowest) if g.largest else (lowest, highest)
    specials = [*winning[: g.k // 2], *losing, -0.0, 0.0, 1e-40, -1e-40][: g.length // 16]
    rows = np.arange(g.rows)[:, None]
    x[rows, rng.integers(g.length, size=(g.rows, len(specials)))] = specials
    if ties := min(TIES, g.length // 16):
        kth = np.take_along_axis(x, best_places(g, x)[:, -1:], axis=1)
        x[rows, rng.integers(g.length, size=(g.rows, ties))] = kth


def keys_of(g: wt.Values, x: Any) -> Any:
    """Whole numbers that ascend as the output must, for a NumPy or CuPy array.

    Floats would not do: CuPy's argpartition misplaces NaN and denormals.
    """
    bits = x.view(np.int32)
    keys = bits & 0x7FFFFFFF
    is_negative = (bits < 0) & (keys <= INFINITY_BITS)
    np.minimum(keys, INFINITY_BITS + 1, out=keys)
    keys *= 1 - 2 * (is_negative ^ g.largest).view(np.int8)
    return keys


def best_places(g: wt.Values, x: Any) -> Any:
    keys = keys_of(g, x)
    places = keys.argpartition(min(g.k, g.length) - 1, axis=1)[:, : g.k]
    return np.take_along_axis(places, np.take_along_axis(keys, places, axis=1).argsort(axis=1), axis=1)


def best_places_by_floats(g: wt.Values, x: Any) -> Any:
    """The best places by NumPy's order of floats, which is topk's. A single NaN costs argpartition its vector code."""
    kth, best = (g.length - g.k, slice(-g.k, None)) if g.largest else (g.k - 1, slice(g.k))
    places = np.fmin(x, np.inf).argpartition(kth, axis=1)
    if not (x[np.arange(g.rows), places[:, kth]] < np.inf).all():  # only then does it matter that NaN became infinity
        places = x.argpartition(kth, axis=1)
    order = np.take_along_axis(x, places[:, best], axis=1).argsort(axis=1)
    return np.take_along_axis(places[:, best], order[:, ::-1] if g.largest else order, axis=1)


def partition_and_sort(g: wt.Values, c: wt.Values, values: Any, indices: Any, x: Any, **sizes: Any) -> None:
    indices[...] = best_places_by_floats(g, x) if isinstance(x, np.ndarray) else best_places(g, x)
    values[...] = np.take_along_axis(x, indices, axis=1)


def reference(g: wt.Values, arrays: Mapping[str, Any]) -> dict[str, Any]:
    indices = best_places(g, arrays["x"])
    return {"values": np.take_along_axis(arrays["x"], indices, axis=1), "indices": indices}


def check(g: wt.Values, arrays: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """Accepts any of several equal values, in any order. Reads only k values of each row."""
    values, indices = arrays["values"], arrays["indices"]
    if at := first(differ(values, expected["values"])):
        return f"values{list(at)} is {values[at]}, not {expected['values'][at]}"
    if at := first((indices < 0) | (indices >= g.length)):
        return f"indices{list(at)} is {indices[at]}, outside a row of {g.length}"
    pointed_at = np.take_along_axis(arrays["x"], indices, axis=1)
    if at := first(differ(pointed_at, values)):
        return f"indices{list(at)} is {indices[at]}, where x holds {pointed_at[at]}, not {values[at]}"
    ordered = np.sort(indices, axis=1)
    if at := first(ordered[:, 1:] == ordered[:, :-1]):
        return f"row {at[0]} of indices holds {ordered[at]} more than once"
    return None


def differ(these: Any, those: Any) -> Any:
    return (these != those) & ~(np.isnan(these) & np.isnan(those))


def first(marked: Any) -> tuple[int, int] | None:
    return divmod(int(marked.argmax()), marked.shape[1]) if marked.any() else None


def work(g: wt.Values) -> wt.Work:
    return wt.Work(bytes=g.rows * (4 * g.length + 12 * g.k), points=g.rows * g.length)
