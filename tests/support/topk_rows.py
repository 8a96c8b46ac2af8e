"""topk on rows that are hard to select from, for its tests on the CPU and on a GPU."""

import numpy as np

import warptune as wt
from warptune.tasks.builtins.topk import topk


def _from_bits(bits):
    return np.asarray(bits, np.uint32).view(np.float32)


_NANS = _from_bits([0x7FC00000, 0xFFC00000, 0x7FC00001, 0x7FFFFFFF, 0xFFFFFFFF])
_EXTREMES = np.array([np.inf, -np.inf, np.nan, *np.array([1, -1]) * np.finfo(np.float32).max], np.float32)
KINDS = {
    "normal": lambda n, rng: rng.standard_normal(n),
    "all equal": lambda n, rng: np.full(n, -2.5),
    "few values": lambda n, rng: rng.integers(-2, 3, n),
    "neighbouring floats": lambda n, rng: _from_bits(0x3F800000 + rng.integers(-700, 700, n)),
    "half NaN": lambda n, rng: np.where(rng.random(n) < 0.5, rng.choice(_NANS, n), rng.random(n, np.float32)),
    "all NaN": lambda n, rng: rng.choice(_NANS, n),
    "extremes": lambda n, rng: rng.choice(_EXTREMES, n),
    "zeros": lambda n, rng: rng.choice([0.0, -0.0, 1e-45, -1e-45], n, p=[0.495, 0.495, 0.005, 0.005]),
    "denormals": lambda n, rng: 1e-41 * rng.standard_normal(n),
    "any bits": lambda n, rng: _from_bits(rng.integers(2**32, size=n)),
    "ascending": lambda n, rng: np.arange(n) - n // 2,
    "descending": lambda n, rng: n // 2 - np.arange(n),
}
ALL_KINDS = len(KINDS)


def hard_arguments(g, rng):
    """The rows take the kinds in turn."""
    kinds = list(KINDS.values())
    x = np.stack([kinds[row % len(kinds)](g.length, rng).astype(np.float32) for row in range(g.rows)])
    return topk.arguments(g, rng) | {"x": x}


HARD = wt.Operation(
    name="hard_topk",
    fields=topk.fields,
    arguments=hard_arguments,
    reference=topk.reference,
    check=topk.check,
    solvers=topk.solvers,
)


def both_ways(sizes, rows=ALL_KINDS):
    """Shapes, from pairs of a length and a k."""
    return [{"rows": rows, "length": n, "k": k, "largest": largest} for n, k in sizes for largest in (True, False)]
