"""The inputs, the reference and the work."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import warptune as wt

from . import routing

FP8 = "fp8_w8a8"
TOLERANCE = 0.03  # four roundings of bfloat16, for results of about 1
_PERIOD = 1_000_003  # of the weights' values. A prime, so that no two rows, tiles or experts are alike
_FP8_RANGE = 16.0  # typical of quantised values, whose scales undo it
_LONG_SUM = 4096  # terms, up to which Hopper's FP8 sums stay well within the tolerance


def numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def products(g: wt.Values) -> dict[str, tuple[int, int, int]]:
    """By output: the rows of its input, its own columns, and the length of its sums."""
    return {"up": (g.M, g.N * (1 + g.gated), g.K), "down": (g.M * g.top_k, g.K, g.N)}


def arguments(g: wt.Values, rng: Any) -> dict[str, Any]:
    """The activations between the products are an input of their own, since no config changes their cost."""
    is_fp8 = g.dtype == FP8
    stored, result = (numpy_dtype(name) for name in ((g.fp8, "bfloat16") if is_fp8 else (g.dtype, g.dtype)))
    given: dict[str, Any] = {"topk_ids": routing.choose_experts(g), "topk_weights": _near(1, (g.M, g.top_k), rng)}
    for name, (rows, columns, depth) in products(g).items():
        given[name] = wt.Out((g.M, g.top_k, columns), result)
        given[f"{name}_x"] = _centred(_FP8_RANGE if is_fp8 else 1, (rows, depth), rng).astype(stored)
        shape, size = (g.E, columns, depth), _FP8_RANGE if is_fp8 else depth**-0.5
        is_real = isinstance(rng, np.random.Generator)  # planning gives one whose arrays take no memory
        given[f"{name}_w"] = _weights(size, shape, stored) if is_real else rng.random(shape).astype(stored)
        if is_fp8:
            x_scales, w_scales = _scale_shapes(g, rows, columns, depth)
            given[f"{name}_x_scale"] = _near(1 / _FP8_RANGE, x_scales, rng)
            given[f"{name}_w_scale"] = _near(_result_size(g, depth) * depth**-0.5 / _FP8_RANGE, w_scales, rng)
    return given


def _result_size(g: wt.Values, depth: int) -> float:
    """Hopper sums FP8 with 14 bits, and its error grows with the length unless blocks of scales cut that short."""
    return 1.0 if g.block_k else min(1.0, math.pow(_LONG_SUM / depth, 0.75))


def _scale_shapes(g: wt.Values, rows: int, columns: int, depth: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if g.block_n and g.block_k:
        steps = -(-depth // g.block_k)
        return (rows, steps), (g.E, -(-columns // g.block_n), steps)
    return ((rows, 1), (g.E, columns, 1)) if g.per_channel else ((1,), (g.E,))


def _centred(deviation: float, shape: tuple[int, ...], rng: Any) -> Any:
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= deviation * math.sqrt(12)
    return values


def _near(value: float, shape: tuple[int, ...], rng: Any) -> Any:
    return (rng.random(shape, np.float32) + 0.5) * value


def _weights(deviation: float, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Gigabytes at the speed of a copy. As in a model, all token counts and inputs of a layer have the same."""
    period = _centred(deviation, (min(_PERIOD, math.prod(shape)),), np.random.default_rng(shape)).astype(dtype)
    weights = np.resize(period.view(np.uint8), math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    weights.flags.writeable = False
    return weights


def reference(g: wt.Values, a: Mapping[str, Any]) -> dict[str, Any]:
    """One expert at a time, in float32. Works on NumPy and on CuPy arrays. Other ranks' experts give zeros."""
    experts, results = np.array(a["topk_ids"].tolist()).ravel(), {}
    for name, (_, columns, _) in products(g).items():
        x = _real(g, a[f"{name}_x"], a.get(f"{name}_x_scale"), 1)
        out = np.zeros_like(x, shape=(g.M * g.top_k, columns))
        for expert in np.unique(experts[experts < g.E]).tolist():
            pairs = np.flatnonzero(experts == expert)
            scales = a[f"{name}_w_scale"][expert] if g.dtype == FP8 else None
            weights = _real(g, a[f"{name}_w"][expert], scales, g.block_n)
            out[pairs] = x[pairs // g.top_k if name == "up" else pairs] @ weights.T
        results[name] = out.reshape(g.M, g.top_k, columns)
    results["down"] *= a["topk_weights"][:, :, None]
    return results


def _real(g: wt.Values, matrix: Any, scales: Any, rows_per_scale: int) -> Any:
    """A matrix as float32, times its scales."""
    if scales is None:
        return matrix.astype(np.float32)
    by_byte = np.arange(256, dtype=np.uint8).view(numpy_dtype(g.fp8)).astype(np.float32)  # CuPy cannot convert FP8
    values = (by_byte if isinstance(matrix, np.ndarray) else np.asarray(by_byte, like=matrix))[matrix.view(np.uint8)]
    if g.block_n and g.block_k:
        scales = scales.repeat(rows_per_scale, 0).repeat(g.block_k, 1)[: len(values), : values.shape[1]]
    return values * scales


def work(g: wt.Values) -> wt.Work:
    """Only experts that get a token are read."""
    experts = routing.choose_experts(g)
    local, item_bytes = experts[experts < g.E], 1 if g.dtype == FP8 else 2
    weights = sum(columns * depth for _, columns, depth in products(g).values())
    moved = sum(item_bytes * rows * depth + 2 * experts.size * columns for rows, columns, depth in products(g).values())
    return wt.Work(flops=2 * local.size * weights, bytes=item_bytes * len(np.unique(local)) * weights + moved)
