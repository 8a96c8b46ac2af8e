"""The default tolerance both ways, on seeded outputs of wide range: wrong is caught, and honest passes."""

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support.cpu_rank import operation, python_solver
from warptune.tasks.spec import scales
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.tolerance import would_pass

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SEEDS = range(3)
FLOATS = ["f4", "f2", ml_dtypes.bfloat16]


def judge(reference, dtype, **inputs):
    """Whether a result passes, as a function; and the expected one."""
    shape = np.shape(reference(**inputs))
    arguments = {"y": wt.Out(shape, dtype), **inputs}
    op = operation(python_solver(print), lambda rng: arguments, lambda a: {"y": reference(**{n: a[n] for n in inputs})})
    dataset = make_dataset(op, wt.Values({}), 0)
    expected, tolerance = dataset.expected["y"], dataset.tolerances["y"]
    return lambda got: would_pass(np.asarray(got).astype(dtype, order="C"), expected, tolerance), expected


def wide(array):
    return array.astype(float)


def half_rounded(array, dtype):
    return array.astype(dtype).astype("f4")


@pytest.mark.parametrize("dtype", [*FLOATS, "f8"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
@pytest.mark.parametrize("added", [False, True])
def test_masks_excuse_nothing(dtype, share, added):
    lowest = float(ml_dtypes.finfo(dtype).min)
    fills = [[-100], [-1e4], [lowest], [1e3], [-100, -300, -1e4, lowest], [max(lowest, -1e30)], [-np.inf, -500]]
    for seed, values in enumerate(fills * 2):
        rng = np.random.default_rng(seed)
        shape = [(2000,), (40, 50), (2, 4, 250)][seed % 3]
        x = rng.standard_normal(shape).astype(dtype)
        masked = rng.permutation(x.size).reshape(shape) < share * x.size
        mask = np.where(masked, rng.choice(values, shape), 0).astype(dtype)
        reference = (lambda x, mask: wide(x) + wide(mask)) if added else lambda x, mask: np.where(mask, mask, x)
        passes, expected = judge(reference, dtype, x=x, mask=mask)
        wrong = wide(expected)
        wrong.flat[np.where(masked, 0, abs(wide(x))).argmax()] *= 1.15
        assert passes(expected) and not passes(wrong) and not passes(mask), (seed, values)


@pytest.mark.parametrize("share", [0.5, 0.99])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_mask_just_above_the_values_excuses_nothing(seed, share):
    rng = np.random.default_rng(seed)
    x, masked = 10 * rng.standard_normal(10_000, np.float32), rng.random(10_000) < share
    passes, expected = judge(lambda x: np.where(masked, -100, x), "f4", x=x)
    assert passes(expected + 0.002) and not passes(expected + 0.02)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", ["rows", "columns", "flat", "two kinds", "outliers", "heads"])
@pytest.mark.parametrize(("dtype", "span"), [("f4", 8), ("f2", 2), (ml_dtypes.bfloat16, 8)])
def test_large_parts_of_a_product_neither_excuse_small_ones_nor_fail(dtype, span, layout, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, 128, 128)).astype(dtype)
    scale = np.logspace(-span, span, 128)[:, None] * np.ones(128)
    if layout == "two kinds":
        scale = np.where(scale > 1, 10.0**span, 10.0**-span)
    elif layout == "outliers":
        scale = np.where(rng.random(scale.shape) < 0.001, 10.0**span * 10, 0.01)
    scale = {"columns": scale.T, "heads": rng.permutation(scale)}.get(layout, scale)
    shape = {"flat": -1, "heads": (4, 4, 8, 128)}.get(layout, scale.shape)
    passes, expected = judge(lambda a, b: (wide(a) @ wide(b) * scale).reshape(shape), dtype, a=a, b=b)
    assert passes((a.astype("f4") @ b.astype("f4") * scale).reshape(shape))
    assert not passes(wide(expected) * np.where(scale == scale.min(), 1.15, 1).reshape(shape))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attention(q, k, v, rounded=lambda p: p):
    return rounded(softmax(np.where(np.tri(len(q), dtype=bool), q @ k.T / 8, -np.inf))) @ v


def gelu(x):
    return x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def normal(*shape, times=1, plus=0):
    return lambda rng: times * rng.standard_normal(shape) + plus


HONEST = {
    "softmax": (softmax, [normal(32, 500)]),
    "peaked softmax": (softmax, [normal(32, 500, times=20)]),
    "log-softmax": (log_softmax, [normal(64, 100, plus=25 * np.eye(64, 100))]),
    "gelu": (gelu, [normal(64, 256, times=3, plus=-3)]),
    "softplus": (lambda x: np.log(1 + np.exp(x)), [normal(10_000, times=3, plus=-8)]),
    "sparse": (lambda a, b: np.maximum(a @ b - 34, 0), [normal(200, 128), normal(128, 200)]),
    "relu": (lambda a, b: np.maximum(a @ b, 0), [normal(200, 128), normal(128, 200)]),
    "triangle": (lambda a, b: np.tril(a) @ np.triu(b), [normal(128, 128), normal(128, 128)]),
    "masked product": (lambda a, b: a @ b - 1e4 * np.tri(128, dtype="f4"), [normal(128, 999), normal(999, 128)]),
    "running sum": (lambda x: np.cumsum(x, -1), [normal(4, 5000)]),
    "identity": (lambda q: q @ q.T, [lambda rng: np.linalg.qr(rng.standard_normal((64, 64)))[0]]),
    "tone": (lambda x: np.fft.rfft(x).real, [lambda rng: np.cos(np.arange(4096) * np.pi * rng.integers(1, 99) / 2048)]),
    "pixels": (lambda x: np.fft.rfft(x).real, [lambda rng: np.tile(rng.integers(0, 16, 12), 250)]),
    "table": (lambda k: np.sin(k * np.pi / 2), [lambda rng: rng.integers(0, 5, 1000)]),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", HONEST)
def test_honest_float32_arithmetic_passes(name, dtype):
    function, makers = HONEST[name]
    for rng in map(np.random.default_rng, SEEDS):
        inputs = {f"x{n}": make(rng).astype(dtype) for n, make in enumerate(makers)}
        passes, _ = judge(lambda **a: function(*map(wide, a.values())), dtype, **inputs)
        got = function(*(one.astype("f4") for one in inputs.values()))
        assert passes(got) and not passes(np.where(abs(got) < 5e3, 1.1 * got, got) if "mask" in name else 1.1 * got)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_causal_attention_passes_with_rounded_probabilities_but_not_with_a_wrong_last_row(dtype, seed):
    q, k, v = np.random.default_rng(seed).standard_normal((3, 512, 64)).astype(dtype)
    passes, _ = judge(lambda q, k, v: attention(wide(q), wide(k), wide(v)), dtype, q=q, k=k, v=v)
    got = attention(*(one.astype("f4") for one in (q, k, v)), lambda p: half_rounded(p, dtype))
    assert passes(got)
    got[-1] *= 1.1
    assert not passes(got)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("count", [1, 3])
def test_plain_sums_of_500_000_terms_pass(count, seed):
    x = np.random.default_rng(seed).standard_normal((count, 500_000), np.float32)
    passes, _ = judge(lambda x: wide(x).sum(1), "f4", x=x)
    assert passes(np.cumsum(x, 1)[:, -1]) and not passes(x[:, 1000:].sum(1))


def test_an_ordinary_output_takes_one_reference_and_no_array_of_tolerances():
    calls = []
    arguments = lambda rng: {"y": wt.Out((300, 9), "f4"), "x": rng.standard_normal((300, 9), "f4")}  # noqa: E731
    op = operation(python_solver(print), arguments, lambda a: calls.append(1) or {"y": a["x"]})
    assert all(make_dataset(op, wt.Values({}), seed).tolerances["y"].shifts is None for seed in range(20))
    assert len(calls) == 20


def test_a_mask_in_place_does_not_excuse_a_small_update():
    weights, gradient = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    weights[::2] = -1e4
    op = operation(python_solver(print), lambda rng: {"w": weights}, lambda a: {"w": a["w"] - 1e-4 * gradient})
    dataset = make_dataset(op, wt.Values({}), 0)
    assert not would_pass(weights, dataset.expected["w"], dataset.tolerances["w"])


@pytest.mark.parametrize("size", [1.0, 1e-42, 1e30])
@pytest.mark.parametrize("others", [(), (0.0, -0.0, np.nan, -np.inf), (-1e9,) * 50])
def test_large_outputs_get_the_same_scales_by_a_shorter_way(monkeypatch, size, others):
    values = np.float32([*(size * np.random.default_rng(0).standard_normal(5000)), *others])
    exact = scales.Scales(values)
    monkeypatch.setattr(scales, "_LARGE", 0)
    coarse = scales.Scales(values)
    assert (coarse.overall, coarse.typical) == pytest.approx((exact.overall, exact.typical), abs=0.006)
