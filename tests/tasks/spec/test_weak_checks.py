"""Checks that cannot fail are reported."""

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support.cpu_rank import operation, python_solver
from warptune.tasks.core.errors import SpecError
from warptune.tasks.spec.dataset import RECHECK_SEED, SEARCH_SEED, make_dataset

F8, F4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
X = np.array([1, 2, 300], "f4")


def dataset_of(reference, y, seed=SEARCH_SEED, **settings):
    y = y.copy() if isinstance(y, np.ndarray) else wt.Out(3, y)
    op = operation(python_solver(print), lambda rng: {"y": y, "x": X}, lambda a: {"y": reference(a["x"])}, **settings)
    with np.errstate(invalid="ignore"):
        return make_dataset(op, wt.Values({}), seed)


@pytest.mark.parametrize(
    ("reference", "dtype", "fault"),
    [
        (lambda x: np.sqrt(-x), "f4", "has no finite value"),
        (lambda x: x - np.inf, "c8", "has no finite value"),
        (lambda x: np.array([(1, np.nan)] * 3, "i4,f4"), "i4,f4", "y.f1 has no finite value"),
        (lambda x: 1e5 * x, "f2", "overflows float16"),
        (lambda x: 1e3 * x, "f2", "overflows float16"),
        (lambda x: (1e3 * x).astype("f2"), "f2", "overflows float16"),
        (np.exp, "f4", "overflows float32"),
        (lambda x: 2 * x, F8, "overflows float8_e4m3fn"),
        (lambda x: (2 * x).astype(F8), F8, "overflows float8_e4m3fn"),
        (lambda x: x, F4, "overflows float4_e2m1fn"),
    ],
)
def test_a_reference_that_proves_nothing_is_reported_unless_it_is_meant(reference, dtype, fault):
    assert fault in dataset_of(reference, dtype).reference_fault
    assert not dataset_of(reference, dtype, allow_non_finite=True).reference_fault


@pytest.mark.parametrize(
    ("reference", "dtype"),
    [
        (lambda x: np.where(x > 1, -np.inf, x), "f2"),
        (lambda x: 1 / (1 + np.exp(x)), "f4"),
        (lambda x: np.sqrt(x - 1.5), "f4"),
        (lambda x: x * 1.5, F8),
        (lambda x: x / 48, F4),
    ],
)
def test_masks_and_values_that_round_to_the_largest_are_no_overflow(reference, dtype):
    assert dataset_of(reference, dtype).notes == []


@pytest.mark.parametrize(
    ("reference", "y", "settings", "spot"),
    [
        (lambda x: 0 * x, "f4", {}, "fills y with zeros"),
        (lambda x: 0 * x, "i4", {}, "fills y with zeros"),
        (lambda x: x / 1e6, "f4", {"atol": 1e-3}, "fills y with zeros"),
        (lambda x: x, "f4", {"rtol": 1}, "fills y with zeros"),
        (lambda x: x, "f4", {"check": lambda g, a, expected: a["y"] <= expected["y"]}, "fills y with zeros"),
        (lambda x: x, X, {}, "leaves y untouched"),
        (lambda x: x + 1e-4, X, {"atol": 1e-3}, "leaves y untouched"),
    ],
)
def test_a_useless_kernel_that_would_pass_is_named(reference, y, settings, spot):
    (note,) = dataset_of(reference, y, **settings).notes
    assert spot in note


def test_further_inputs_come_with_the_recheck_and_must_be_alike():
    def having(x):
        return {"check_arguments": [lambda g, rng: {"y": wt.Out(3, "f4"), "x": x}]}

    assert not dataset_of(np.sqrt, "f4", **having(-X)).further
    (further,) = dataset_of(np.sqrt, "f4", RECHECK_SEED, **having(-X)).further
    assert np.isnan(further.expected["y"]).all() and not further.notes
    with pytest.raises(SpecError, match=r"check_arguments\[0\] gives \(x: input float64\[3\]\)"):
        dataset_of(np.sqrt, "f4", RECHECK_SEED, **having(X.astype(float)))


@pytest.mark.parametrize("settings", [{"check_arguments": print}, {"check_arguments": [1]}, {"allow_non_finite": "no"}])
def test_bad_keywords_are_refused(settings):
    with pytest.raises(SpecError, match=f"{next(iter(settings))} must be"):
        dataset_of(np.sqrt, "f4", **settings)
