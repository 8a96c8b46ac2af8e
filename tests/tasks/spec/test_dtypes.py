"""Tolerances and poisons for every numeric dtype, and for structs."""

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support.cpu_rank import Rank, operation, python_solver
from warptune.tasks.spec.tolerance import as_bytes, mismatched, poison_for, tolerance_for, would_pass

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
OK, WRONG = "ok", "wrong_result"
NARROW = [getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith(("float4", "float6", "float8"))]
COMPLEX = [np.clongdouble, *(getattr(ml_dtypes, name) for name in dir(ml_dtypes) if "complex" in name)]
PARTICLE = np.dtype([("id", "i1"), ("at", "f8", 3), ("rest", [("mass", "f2"), ("phase", "c8")])], align=True)


def outcomes(tmp_path, expected, *results, **overrides):
    """Of kernels that write the bytes of each of `results`. None writes nothing."""

    def writer(result):
        return lambda y: result is None or np.copyto(as_bytes(y), as_bytes(result))

    arguments = {"y": wt.Out(expected.shape, expected.dtype)}
    op = operation(python_solver(*map(writer, results)), lambda rng: arguments, lambda a: {"y": expected}, **overrides)
    return Rank(tmp_path, op).run()


def statuses(*arguments, **keywords):
    return [outcome.status for outcome in outcomes(*arguments, **keywords)]


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_float_may_be_one_step_off_and_takes_overrides(tmp_path, dtype):
    right, doubled = np.full(5, 2, dtype), np.full(5, 4, dtype)
    stepped = (right.view("u1") + 1).view(dtype)
    step = WRONG if dtype == ml_dtypes.float8_e8m0fnu else OK  # its next value is the double
    assert statuses(tmp_path, right, right, stepped, doubled, None) == [OK, step, WRONG, WRONG]
    assert statuses(tmp_path, right, stepped, rtol=0) == [WRONG]
    assert statuses(tmp_path, right, doubled, rtol=1, atol=0) == statuses(tmp_path, right, doubled, atol=2) == [OK]


@pytest.mark.parametrize("dtype", NARROW)
def test_no_value_of_a_narrow_float_passes_for_its_poison(dtype):
    values = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype="u1").view(dtype)
    tolerance = tolerance_for(values, None, None)
    assert mismatched(poison_for(values), values, tolerance.rtol, tolerance.atol, tolerance.shifts).all()


@pytest.mark.parametrize("dtype", [np.longdouble, *COMPLEX])
def test_long_and_complex_floats(tmp_path, dtype):
    right = np.arange(1, 6).astype(dtype)
    near, far = ((np.arange(1, 6, dtype="g") * (1 + by)).astype(dtype) for by in (ml_dtypes.finfo(dtype).eps, 0.1))
    assert statuses(tmp_path, right, near, far, None) == [OK, WRONG, WRONG]
    assert statuses(tmp_path, right, far, rtol=0.2) == [OK]
    assert statuses(tmp_path, right, near, rtol=0) == [WRONG]


@pytest.mark.parametrize(
    ("dtype", "value"), [("u1", 0), ("i1", -128), ("i8", 2**62), ("u8", 2**64 - 3), (ml_dtypes.int4, -8)]
)
def test_integers_are_compared_exactly_within_atol(tmp_path, dtype, value):
    right, near, far = (np.full(3, value + by, dtype) for by in range(3))
    assert statuses(tmp_path, right, right, near, None) == [OK, WRONG, WRONG]
    assert statuses(tmp_path, right, near, far, atol=1.5) == [OK, WRONG]


def test_the_ends_of_an_integer_are_far_apart():
    low, high = np.array([-(2**63)]), np.array([2**63 - 1])
    assert not would_pass(low, high, tolerance_for(high, None, 2))


def particles(padding=0, **changes):
    array = np.full(4 * PARTICLE.itemsize, padding, "u1").view(PARTICLE)
    array["id"], array["at"] = changes.get("id", 7), changes.get("at", 1e6)
    array["rest"]["mass"], array["rest"]["phase"] = changes.get("mass", 1), changes.get("phase", 1j)
    return array


def test_each_field_of_a_struct_has_its_own_tolerance_and_padding_has_none(tmp_path):
    near = particles(padding=255, at=1e6 + 1e-6, mass=1.001, phase=1.0001j)
    wrong = [particles(id=8), particles(at=[1e6, 1e6, 1e6 + 1]), particles(mass=1.1), particles(phase=1.01j), None]
    right, *others = outcomes(tmp_path, particles(), near, *wrong)
    assert right.status == OK
    places = ["y.id[0] is 8", "y.at[0, 2] is", "y.rest.mass[0] is", "y.rest.phase[0] is", "y.id[0] is untouched"]
    assert all(place in other.detail for place, other in zip(places, others, strict=True)), others
    assert statuses(tmp_path, particles(), *wrong[:4], rtol=0.2) == [WRONG, OK, OK, OK]


def test_an_output_of_sub_arrays_is_an_array_with_more_axes(tmp_path):
    arguments = {"y": wt.Out(2, np.dtype(("f4", 3)))}
    op = operation(python_solver(lambda y: y.fill(1.0001)), lambda rng: arguments, lambda a: {"y": np.ones((2, 3))})
    assert Rank(tmp_path, op).statuses() == [OK]
