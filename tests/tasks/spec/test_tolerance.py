import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from support.cpu_rank import AbandonedError, Rank, c_solver, doubling, operation, python_solver
from warptune.tasks.core.dtypes import kind_of
from warptune.tasks.core.errors import SpecError
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.dataset.checks import require_working_check
from warptune.tasks.spec.tolerance import floats_match, mismatched, tolerance_for

OK, WRONG = "ok", "wrong_result"

PRODUCT = """
void kernel(float* out, const float* a, const float* b, long k) {
  for (int i = 0; i < 4; i++)
    for (int j = 0; j < 4; j++) {
      float sum = 0;
      for (long s = MODE == 3 ? 16 : 0; s < k; s++) sum += a[i * k + s] * b[j * k + s];
      out[4 * i + j] = MODE == 1 && i > 1 && j > 1 ? 0 : MODE == 2 && i == 3 ? 1.01f * sum : sum;
    }
}"""


@pytest.mark.parametrize(("draw", "modes"), [("standard_normal", 4), ("random", 3)])
def test_a_long_float32_product_passes_but_not_a_dropped_tile_or_one_percent(tmp_path, draw, modes):
    """16 terms missing from a sum of 500,000 positive ones are within its rounding, so mode 3 needs centred inputs."""
    k = 500_000

    def arguments(rng):
        a, b = getattr(rng, draw)((2, 4, k), np.float32)
        return {"out": wt.Out((4, 4), np.float32), "a": a, "b": b, "k": np.int64(k)}

    product = operation(
        c_solver(tmp_path, PRODUCT, range(modes)), arguments, lambda a: {"out": a["a"].astype(float) @ a["b"].T}
    )
    assert Rank(tmp_path, product).statuses() == [OK] + [WRONG] * (modes - 1)


def verdicts(tmp_path, expected, *results, before=None, **overrides):
    """The outcomes of kernels that write each of `results`. None writes nothing."""

    def writer(result):
        return lambda out: None if result is None else np.copyto(out, result, casting="unsafe")

    argument = wt.Out(expected.shape, expected.dtype) if before is None else before
    solver = python_solver(*map(writer, results))
    op = operation(solver, lambda rng: {"out": argument}, lambda a: {"out": expected}, **overrides)
    return Rank(tmp_path, op).run()


def statuses(*arguments, **keywords):
    return [outcome.status for outcome in verdicts(*arguments, **keywords)]


@pytest.mark.parametrize("shape", [(), (1,), (5, 7)])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", "f4", "f8", "c8", "c16", "i1", "u2", "i8", "?"])
def test_every_dtype_is_checked_to_its_last_element(tmp_path, dtype, shape):
    expected = np.full(shape, 3).astype(dtype)
    wrong = expected.copy()
    wrong.flat[-1] = {"V": 3.15, "f": 3.03, "c": 3 + 0.03j, "b": False}.get(expected.dtype.kind, 4)
    rounded = expected * (1 + ml_dtypes.finfo(dtype).eps) if kind_of(expected.dtype) in "fc" else expected
    outcomes = verdicts(tmp_path, expected, rounded, wrong, None)
    assert [outcome.status for outcome in outcomes] == [OK, WRONG, WRONG]
    assert f"1 of {expected.size} elements" in outcomes[1].detail
    assert "out is not all written" in outcomes[2].detail


def test_empty_arrays_pass(tmp_path):
    assert statuses(tmp_path, np.zeros((0, 3), np.float32), None) == [OK]


def test_fortran_arrays_reach_c_in_their_own_order(tmp_path):
    source = "void kernel(double* y) { y[MODE ? 3 : 1] += 1; }"
    step = np.array([[0, 0, 0], [1, 0, 0]])
    op = operation(
        c_solver(tmp_path, source, [0, 1]),
        lambda rng: {"y": np.asfortranarray(rng.random((2, 3)))},
        lambda a: {"y": a["y"] + step},
    )
    right, wrong = Rank(tmp_path, op).run()
    assert (right.status, wrong.status) == (OK, WRONG)
    assert "y[1, 0] is" in wrong.detail


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_nan_and_infinity_match_only_themselves(tmp_path, dtype):
    nan, inf = np.nan, np.inf
    expected = np.array([nan, inf, -inf, 1], dtype)
    wrong = [[0, inf, -inf, 1], [nan, 3e38, -inf, 1], [nan, inf, inf, 1], [nan, inf, -inf, nan], [nan, inf, -inf, 1.05]]
    assert statuses(tmp_path, expected, expected, *wrong) == [OK] + [WRONG] * 5
    assert statuses(tmp_path, np.full(3, nan, dtype), nan, None) == [OK, WRONG]


@pytest.mark.parametrize(
    ("dtype", "mask"),
    [("f4", -1e9), ("f4", -1e30), ("f8", np.finfo("f8").min), ("f2", -1e4), ("bfloat16", -1e4), ("bfloat16", -1e9)],
)
def test_a_mask_does_not_excuse_the_other_elements(tmp_path, dtype, mask):
    expected = np.array([mask, 1, mask, 2], dtype)
    assert statuses(tmp_path, expected, expected, [mask, 1.1, mask, 2]) == [OK, WRONG]


def test_a_subnormal_may_round_either_way(tmp_path):
    step = float(np.finfo("f2").smallest_subnormal)
    assert statuses(tmp_path, np.full(4, 20 * step, "f2"), 21 * step, 23 * step) == [OK, WRONG]


def test_a_small_update_must_still_be_made(tmp_path):
    weights, gradient = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    exact = weights - 1e-4 * gradient.astype(float)
    in_steps = weights - np.float32(0.5e-4) * gradient - np.float32(0.5e-4) * gradient
    results = (in_steps, None, weights - 2e-4 * gradient)
    assert statuses(tmp_path, exact, *results, before=weights) == [OK, WRONG, WRONG]


@pytest.mark.parametrize(
    ("overrides", "passes", "fails"),
    [
        ({"rtol": 0.05}, 105, 115),
        ({"rtol": 0, "atol": 2}, 102, 103),
        ({"rtol": 0}, 100, 100.00001),
        ({"check": lambda g, a, expected: abs(a["out"] - expected["out"]) < 30}, 125, 135),
        ({"check": lambda g, a, expected: np.testing.assert_allclose(a["out"], expected["out"], 0.3)}, 125, 135),
    ],
)
def test_overrides(tmp_path, overrides, passes, fails):
    assert statuses(tmp_path, np.full(3, 100, np.float32), passes, fails, None, **overrides) == [OK, WRONG, WRONG]


def test_integers_take_atol_and_an_rtol_that_no_float_needs(tmp_path):
    expected = np.array([1000, 2000], np.int32)
    assert statuses(tmp_path, expected, expected + 10, expected + 11, rtol=0.01) == [OK, WRONG]
    pairs = np.array([(1, 1000)], "f4,i4")
    assert statuses(tmp_path, pairs, np.array([(1, 1001)], pairs.dtype), rtol=0.01) == [WRONG]
    assert statuses(tmp_path, expected, expected + 1, expected + 2, atol=1) == [OK, WRONG]


@pytest.mark.parametrize(("verdict", "message"), [(True, "does nothing"), (False, "own results")])
def test_a_check_that_cannot_tell_is_refused(verdict, message):
    op, g = doubling(python_solver(print), check=lambda *_: verdict), wt.Values({})
    with pytest.raises(SpecError, match=message):
        require_working_check(op, g, make_dataset(op, g, 0))


STRAYS = """
void kernel(float* out, float* x, int n) {
  for (int i = 0; i < n / (1 + (MODE == 1)); i++) out[i] = 2 * x[i];
  if (MODE == 2) out[n] = 2 * x[n];
  if (MODE == 3) out[-1] = 0;
  if (MODE == 4) x[n + 2] = 0;
  if (MODE == 5) x[7] = 0;
  if (MODE == 7) for (int i = 0; i < 1024; i++) out[n + i] = 0;
}"""


def test_stray_writes_are_named_and_do_not_reach_the_next_config(tmp_path):
    rank = Rank(tmp_path, doubling(c_solver(tmp_path, STRAYS, range(8))))
    details = [outcome.detail for outcome in rank.run(*range(7))]
    wanted = ["out[500] is untouched", "past the end of out", "before the start of out", "past the end of x", "input x"]
    assert [part in detail for part, detail in zip(wanted, details[1:6], strict=True)] == [True] * 5, details
    assert details[0] == details[6] == ""
    with pytest.raises(AbandonedError, match="outside out"):
        rank.run(7)


BFLOAT16_UPDATE = """
static float wide(unsigned short bits) { return (union { unsigned bits; float value; }){bits << 16}.value; }
void kernel(unsigned short* y, const unsigned short* x, _Float16 in_the_register_of_a_bf16) {
  const float alpha = wide((union { _Float16 half; unsigned short bits; }){in_the_register_of_a_bf16}.bits);
  for (int i = 0; i < 100 * (MODE != 1) + (MODE == 2); i++)
    y[i] = (union { float value; unsigned bits; }){wide(y[i]) + alpha * wide(x[i])}.bits >> 16;
}"""


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_bfloat16_reaches_c_and_is_updated_in_place_between_guards(tmp_path):
    def arguments(rng):
        y, x = rng.standard_normal((2, 100)).astype(ml_dtypes.bfloat16)
        return {"y": y, "x": x, "alpha": ml_dtypes.bfloat16(3)}

    solver = c_solver(tmp_path, BFLOAT16_UPDATE, range(3))
    update = operation(solver, arguments, lambda a: {"y": a["y"] + 3 * a["x"].astype(float)})
    right, idle, stray = Rank(tmp_path, update).run()
    assert right.status == OK and "y differs" in idle.detail and "past the end of y" in stray.detail


def test_other_dtypes_do_not_load_ml_dtypes():
    program = "import sys, warptune.kernels, warptune.tasks.builtins.gemm; assert 'ml_dtypes' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("arguments", "results", "message"),
    [
        ({"n": 3}, {}, r"np.int32\(n\)"),
        ({"y": np.array([None])}, {}, "dtype object"),
        ({"y": wt.Out(2.5, "f4")}, {}, "whole numbers"),
        ({"y": wt.Out(2, "f4")}, np.ones(2), "must return a dict"),
        ({"y": wt.Out(2, "f4")}, {"z": 1}, "no array argument"),
        ({"y": wt.Out(2, "f4"), "z": wt.Out(1, "f4")}, {"z": 1}, "does not return the output 'y'"),
        ({"y": wt.Out(2, "f4")}, {"y": np.ones(3)}, r"shape \(3,\)"),
        ({"y": wt.Out(2, "f4")}, {"y": [[1], [1, 2]]}, "no NumPy array"),
        ({"y": wt.Out(2, "f4")}, {"y": np.ones(2, complex)}, "cannot hold"),
        ({"y": wt.Out(2, "i1")}, {"y": [1, 300]}, "cannot hold"),
    ],
)
def test_arguments_and_references_that_do_not_fit(arguments, results, message):
    with pytest.raises(SpecError, match=message):
        make_dataset(operation(python_solver(print), lambda rng: arguments, lambda a: results), wt.Values({}), 0)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), max_size=3), st.floats(0, 1), st.floats(0, 1e39))
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_quick_comparison_agrees_with_the_plain_one(dtype, pairs, rtol, atol):
    with np.errstate(all="ignore"):
        got, expected = np.array(pairs, np.float32).astype(dtype).reshape(-1, 2).T
    assert floats_match(got, expected, rtol, atol) == (not mismatched(got, expected, rtol, atol).any())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_signalling_nan_is_left_out_of_the_tolerance_quietly(dtype):
    values = np.array([3, np.inf, 3], dtype)
    values.view(f"u{values.itemsize}")[1] += 1
    assert tolerance_for(values, 0.5, None).atol == 1.5
