"""topk's meaning, its check, and each solver on hard rows. CUDA runs on the CPU."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from support import builtins
from support.topk_rows import HARD, both_ways
from warptune.tasks.builtins.topk import solvers, topk
from warptune.tasks.core.devices import cpu_device

NAN, INF = math.nan, math.inf
ROW = [3, NAN, -INF, 3, INF, -0.0, -NAN, 0.0, 3, 1e-40, INF]
SMALL = both_ways([(1, 1), (2, 2), (3, 1), (37, 32)])


def geometry(rows, length, k, largest=True):
    return builtins.geometry(topk, {"rows": rows, "length": length, "k": k, "largest": largest})


def rank(value):
    return (True, 0) if math.isnan(value) else (False, value)


def verdict(indices, values=None, largest=True):
    """On the second of two rows; the first is right."""
    x, g = np.array([ROW, ROW], np.float32), geometry(2, len(ROW), len(indices), largest)
    expected = topk.reference(g, {"x": x})
    after = {"x": x} | {name: array.copy() for name, array in expected.items()}
    after["indices"][1], after["values"][1] = indices, x[1, indices] if values is None else values
    return topk.check(g, after, expected)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(width=32) | st.sampled_from(ROW), min_size=1, max_size=40), st.data(), st.booleans())
def test_the_reference_agrees_with_sorting_in_python(row, data, largest):
    x, k = np.array([row], np.float32), data.draw(st.integers(1, len(row)))
    got = topk.reference(geometry(1, len(row), k, largest), {"x": x})
    assert list(map(rank, got["values"][0].tolist())) == sorted(map(rank, x[0].tolist()), reverse=largest)[:k]
    assert len(set(got["indices"][0])) == k and x[0, got["indices"][0]].tobytes() == got["values"].tobytes()


@pytest.mark.parametrize(
    ("indices", "values", "largest"),
    [
        ([1], None, True),
        ([6], None, True),
        ([1, 6, 4, 10, 0, 3], None, True),
        ([6, 1, 10, 4, 8, 0], None, True),
        ([2, 5], None, False),
        ([2, 7, 5, 9], None, False),
        ([2, 5], [-INF, 0.0], False),
        ([2, 5, 7, 9, 8, 3, 0, 10, 4, 6, 1], None, False),
    ],
)
def test_the_check_accepts_any_order_of_ties(indices, values, largest):
    assert verdict(indices, values, largest) is None


@pytest.mark.parametrize(
    ("indices", "values", "largest", "message"),
    [
        ([4, 10], None, True, "values[1, 0] is inf, not nan"),
        ([1, 4], None, True, "values[1, 1] is inf, not nan"),
        ([1, 6, 4, 0, 10], None, True, "values[1, 3] is 3.0, not inf"),
        ([6, 2], None, False, "values[1, 0] is nan, not -inf"),
        ([2, 5, 9], None, False, "values[1, 2] is 9.9999"),
        ([1, 6, 4, 10, 0], [NAN, NAN, INF, INF, 3.0000002], True, "values[1, 4] is 3.0000002"),
        ([1, 11], [NAN, NAN], True, "indices[1, 1] is 11, outside a row of 11"),
        ([1, -5], [NAN, NAN], True, "indices[1, 1] is -5, outside"),
        ([1, 4], [NAN, NAN], True, "indices[1, 1] is 4, where x holds inf, not nan"),
        ([1, 4, 6], [NAN, NAN, INF], True, "indices[1, 1] is 4, where"),
        ([6, 6], None, True, "row 1 of indices holds 6 more than once"),
        ([1, 6, 4, 10, 3, 0, 3], None, True, "row 1 of indices holds 3 more than once"),
    ],
)
def test_the_check_rejects_all_else(indices, values, largest, message):
    assert verdict(indices, values, largest).startswith(message)


def test_the_check_does_not_read_whole_rows():
    x = np.broadcast_to(np.float32(1), (2, 10**15))
    result = {"values": np.ones((2, 3), np.float32), "indices": np.array([[0, 5, 10**15 - 1]] * 2)}
    assert topk.check(geometry(2, 10**15, 3), result | {"x": x}, result) is None


@pytest.mark.parametrize("largest", [True, False])
def test_the_inputs_catch_careless_kernels_and_stay_mostly_ordinary(largest):
    g = geometry(3, 1000, 10, largest)
    arrays = topk.arguments(g, np.random.default_rng(0))
    x, expected, sign = arrays["x"], topk.reference(g, arrays), -1 if largest else 1

    def fault(indices):
        return topk.check(g, {"x": x, "values": np.take_along_axis(x, indices, 1), "indices": indices}, expected)

    bits = x.view(np.int32).astype(np.int64)
    assert fault(np.argsort(sign * np.where(bits < 0, -(bits & 0x7FFFFFFF), bits))[:, :10])  # -NaN ranks lowest
    assert fault(np.argsort(sign * np.where(np.isnan(x), -np.inf, x))[:, :10])  # every NaN does
    assert ((x == expected["values"][:, -1:]).sum(axis=1) > 1).all()
    assert np.isfinite(expected["values"][:, 5:]).all() and np.isfinite(x).mean() > 0.99


@pytest.mark.parametrize("solver", topk.solvers, ids=lambda solver: solver.name)
def test_k_above_the_length_is_refused_with_the_reason(solver):
    assert solver.refusal(builtins.H100, geometry(1, 5, 6)).startswith("k=6 is more than the 5 values of a row")


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (1, 2**31 - 1), (70_000, 4609), (2**30, 3)])
def test_every_k_has_launches_that_a_gpu_takes(rows, length):
    for k in {1, min(33, length), min(4608, length), length}:
        g, covered = geometry(rows, length, k), []
        for solver in (one for one in topk.solvers if isinstance(one, wt.Cuda) and not one.refusal(builtins.H100, g)):
            configs = builtins.valid_configs(topk, solver, g)
            assert solver.default in configs
            launches = [solver.with_entries(solver.ask("launch", builtins.H100, g, wt.Values(c))) for c in configs]
            grids = np.array([launch.grid for some in launches for launch in some])
            assert (grids >= 1).all() and (grids <= [2**31 - 1, 65_535, 65_535]).all()
            covered.append(solver.name)
        assert "sort" in covered and not builtins.solver_of(topk, "filter").refusal(cpu_device(), g)


@pytest.mark.parametrize(
    ("solver", "config", "shapes"),
    [
        (
            "sort",
            {"threads": 128, "items": 3},
            SMALL + both_ways([(384, 384), (385, 7)]) + both_ways([(1931, 1931)], 3),
        ),
        ("single_block", {"threads": 128, "items": 3}, SMALL + both_ways([(385, 384), (2311, 50)])),
        ("multi_block", {"threads": 256, "items": 1}, both_ways([(4099, 50)]) + both_ways([(4101, 700)], 4)[:1]),
        ("warp", {"warps": 4, "items": 2}, SMALL + both_ways([(64, 8), (331, 1), (331, 32)], 13)),
        ("filter", {}, SMALL + both_ways([(32, 1), (1009, 7), (1009, 400), (1009, 1009), (20_011, 50)])),
        ("library", {}, SMALL + both_ways([(1009, 7)])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_solver_on_hard_rows(solver, config, shapes):
    device = wt.Device("cuda", "GPU", "sm_90", 6) if solver == "multi_block" else None  # two blocks a row or more
    assert builtins.check(HARD, solver, shapes, config, device) == len(shapes)


def test_the_library_on_rows_whose_kth_is_finite_and_on_those_where_it_is_not():
    assert builtins.check(topk, "library", both_ways([(1009, 1), (1009, 2), (1009, 7), (1009, 1007)], 3)) == 8


def test_runs_that_are_wider_than_a_grid(monkeypatch):
    monkeypatch.setattr(solvers, "WIDEST_GRID_Y", 2)
    assert builtins.check(topk, "sort", both_ways([(2311, 2311)], 1), {"threads": 128, "items": 3})


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["sort", "single_block", "multi_block", "warp"])
def test_cuda_compiles(solver):
    assert len(builtins.compile_for_gpus(topk, solver, {"rows": 1, "length": 10_000, "k": 10})) == 2
