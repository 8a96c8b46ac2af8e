import itertools

import numpy as np
import pytest

from warptune.tasks.builtins.conv import COMPUTED, as_nchw, conv, tensor_shapes
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.fields import make_geometry
from warptune.tasks.values import Values

SMALL = {"n": 3, "c": 4, "h": 7, "w": 6, "k": 6, "filter_h": 3, "filter_w": 2}
AWKWARD = SMALL | {"pad_h": 2, "pad_w": 1, "stride_h": 2, "stride_w": 3, "dilation_h": 2, "groups": 2}
(IM2COL,) = conv.solvers


def geometry(values):
    return Values(make_geometry(conv.fields, values, "test"))


def by_definition(g, given):
    """The result in NCHW, and the number of products."""
    shapes, computed = tensor_shapes(g), COMPUTED[g.direction]
    out, products = np.zeros(shapes[computed]), 0
    for (n, k, i, j), (c, r, s) in itertools.product(np.ndindex(shapes["y"]), np.ndindex(shapes["filters"][1:])):
        row, column = i * g.stride_h - g.pad_h + r * g.dilation_h, j * g.stride_w - g.pad_w + s * g.dilation_w
        channel = k // (g.k // g.groups) * (g.c // g.groups) + c
        places = {"x": (n, channel, row, column), "filters": (k, c, r, s), "y": (n, k, i, j)}
        products += 1
        if 0 <= row < g.h and 0 <= column < g.w:
            first, second = (float(as_nchw(g, array)[places[name]]) for name, array in given.items())
            out[places[computed]] += first * second
    return out, products


@pytest.mark.parametrize("direction", COMPUTED)
@pytest.mark.parametrize(
    "values", [dict.fromkeys(SMALL, 1), SMALL, AWKWARD, AWKWARD | {"layout": "NHWC"}, AWKWARD | {"dtype": "float16"}]
)
def test_the_reference_the_solver_and_the_work_follow_the_definition(values, direction):
    g = geometry(values | {"direction": direction})
    given = conv.arguments(g, np.random.default_rng(0))
    wanted = given.pop("out")
    out = np.full(wanted.shape, np.nan, wanted.dtype)
    expected, products = by_definition(g, given)

    IM2COL.call(g, Values({"images": 2}), out=out, **given)

    for result in (out, conv.reference(g, given)["out"]):
        np.testing.assert_allclose(as_nchw(g, result), expected, atol=2e-3 if g.dtype == "float16" else 1e-6)
    assert IM2COL.applies(g)
    assert conv.work(g).flops == 2 * products


@pytest.mark.parametrize("change", [{"groups": 3}, {"filter_h": 8}, {"dtype": "bfloat16"}, {"layout": "CHWN"}])
def test_the_solver_declines_what_it_cannot_compute(change):
    assert not IM2COL.applies(geometry(SMALL | change))


@pytest.mark.parametrize("dtype", gemm.fields["dtype"].choices)
def test_gemm_lists_other_types_but_solves_only_float32(dtype):
    g = Values(make_geometry(gemm.fields, {"m": 8, "n": 8, "k": 8, "dtype": dtype}, "test"))
    assert {solver.applies(g) for solver in gemm.solvers} == {dtype == "float32"}
