"""The built-in wave step. Its CUDA sources run on the CPU."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

import warptune as wt
from support import builtins
from warptune.cli.views import dashboard
from warptune.orchestrator.monitoring.progress import GeometryProgress, Progress
from warptune.tasks.builtins.stencil import operation, stencil
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.tolerance import mismatched

ORDERS = (4, 8, 16)
AWKWARD = [(1, 1, 1), (2, 1, 3), (37, 11, 19), (72, 17, 2), (134, 33, 1)]


def shapes(order, sizes=AWKWARD):
    return [{"nx": nx, "ny": ny, "nz": nz, "order": order} for nx, ny, nz in sizes]


def geometry(size, order):
    return builtins.geometry(stencil, shapes(order, [size])[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "order", "config"),
    [
        ("blocked", 4, {"block_x": 64, "block_y": 16, "max_threads": 1}),
        ("blocked", 8, {"block_y": 8, "block_z": 16}),
        ("blocked", 16, {}),
        ("pointwise", 4, {"block_x": 32, "block_y": 4, "block_z": 2}),
        ("pointwise", 16, {}),
        ("streaming", 4, {"block_x": 128, "block_y": 16, "block_z": 0}),
        ("streaming", 8, {"block_x": 32, "block_y": 8, "block_z": 16, "evict_first": False}),
        ("streaming", 16, {"block_x": 32, "block_y": 8, "block_z": 0}),
    ],
)
def test_solvers_are_right_on_awkward_shapes(solver, order, config):
    if solver == "blocked":
        device = wt.Device("cpu", "CPU", "any", 8)
    else:
        device = builtins.SMALL_GPU
        builtins.compile_for_gpus(stencil, solver, shapes(order, [(1024, 1024, 1024)])[0], config)

    assert builtins.check(stencil, solver, shapes(order), config, device) >= 1


@pytest.mark.parametrize("order", ORDERS)
def test_the_reference_is_exact_for_polynomials_of_its_order_and_keeps_the_halo(order):
    g = geometry((5, 4, 3), order)
    inside = operation.inside(g)
    z, y, x = ((index - part.start) / 4 for index, part in zip(np.indices(operation.shape(g)), inside, strict=True))
    u = x**order + 2 * y ** (order + 1) + 3 * z**2 * x
    laplacian = (order * (order - 1) * x ** (order - 2) + 2 * (order + 1) * order * y ** (order - 1) + 6 * x) / 16
    expected = np.ones_like(u)
    expected[inside] = (2 * u - 1 + 0.1 * laplacian)[inside]

    result = stencil.reference(g, {"previous": np.ones_like(u), "current": u, "velocity": np.full_like(u, 0.1)})

    np.testing.assert_allclose(result["previous"], expected, atol=1e-9)


def test_the_reference_is_the_same_in_slabs(monkeypatch):
    g = geometry((5, 4, 7), 8)
    whole = make_dataset(stencil, g, 0).expected["previous"]
    monkeypatch.setattr(operation, "REFERENCE_BLOCK", 3 * 5 * 4)

    assert np.array_equal(make_dataset(stencil, g, 0).expected["previous"], whole)


def is_rejected(dataset, result):
    tolerance = dataset.tolerances["previous"]
    return mismatched(result, dataset.expected["previous"], tolerance.rtol, tolerance.atol).any()


@pytest.mark.parametrize("order", ORDERS)
def test_any_weight_that_is_a_hundredth_off_fails_the_check(order, monkeypatch):
    g, right = geometry((9, 7, 5), order), operation.weights(order // 2)
    dataset = make_dataset(stencil, g, 0)
    for distance in range(len(right)):
        wrong = [weight * (1.01 if n == distance else 1) for n, weight in enumerate(right)]
        monkeypatch.setattr(operation, "weights", lambda reach, wrong=wrong: wrong)

        assert is_rejected(dataset, stencil.reference(g, dataset.arguments)["previous"]), distance


@pytest.mark.parametrize("axis", range(3))
def test_a_missed_face_of_the_grid_or_of_the_outermost_halo_fails_the_check(axis):
    g = geometry((17, 19, 13), 16)
    dataset, part = make_dataset(stencil, g, 0), operation.inside(g)[axis]
    for edge, halo in [(part.start, part.start - 8), (part.stop - 1, part.stop + 7)]:
        skipped, unread = dataset.expected["previous"].copy(), dataset.arguments["current"].copy()
        skipped.swapaxes(0, axis)[edge] = dataset.arguments["previous"].swapaxes(0, axis)[edge]
        unread.swapaxes(0, axis)[halo] = 0

        assert is_rejected(dataset, skipped)
        assert is_rejected(dataset, stencil.reference(g, {**dataset.arguments, "current": unread})["previous"])


def test_no_points_stencil_holds_two_spikes():
    g = geometry((30, 30, 30), 16)
    spikes, inside = abs(make_dataset(stencil, g, 1).arguments["current"]) > 1, operation.inside(g)
    around = [operation.moved(inside, axis, distance) for axis in range(3) for distance in range(-8, 9) if distance]

    assert sum(spikes[part].astype(int) for part in [inside, *around]).max() == 1


@pytest.mark.parametrize("swaps", [False, True])
def test_values_stay_bounded_when_it_is_called_again_and_again(swaps):
    g = geometry((12, 12, 12), 16)
    arrays = dict(make_dataset(stencil, g, 0).arguments)
    for _ in range(200):
        arrays |= stencil.reference(g, arrays)
        if swaps:
            arrays["previous"], arrays["current"] = arrays["current"], arrays["previous"]

    assert abs(arrays["previous"]).max() < 10 * operation.SPIKE


@pytest.mark.parametrize("size", [*AWKWARD, (1500, 8, 40), (512, 512, 512)])
def test_blocks_are_within_the_grid_and_the_unblocked_default_is_among_them(size):
    g = geometry(size, 16)
    for solver in stencil.solvers:
        configs = builtins.valid_configs(stencil, solver, g)

        assert all(config[f"block_{axis}"] <= g[f"n{axis}"] for config in configs for axis in "xyz")
        if solver.name == "streaming":
            assert bool(configs) == (g.nx >= 32 and g.ny >= 8)
        else:
            assert solver.default in configs
            assert solver.default["block_x"] == 0
        if isinstance(solver, wt.Cuda):
            assert all(math.prod(solver.launch(g, wt.Values(config)).block) <= 1024 for config in configs)


def test_the_c_solver_never_starts_more_threads_than_the_rank_has():
    """In a container, `device.units` counts cores that the rank cannot use."""
    script = """
import dataclasses, os, numpy as np, warptune as wt
from warptune.kernels import bind
from warptune.tasks.builtins.stencil import stencil
from warptune.tasks.core.devices import cpu_device
g = wt.Values({"nx": 9, "ny": 9, "nz": 70, "order": 4})
arguments, before = stencil.arguments(g, np.random.default_rng(0)), len(os.listdir("/proc/self/task"))
for most in (2, 64):
    config = {"block_x": 0, "block_y": 0, "block_z": 0, "max_threads": most}
    bind(stencil, "blocked", config, g, dataclasses.replace(cpu_device(), units=128))(**arguments)
    print(1 + len(os.listdir("/proc/self/task")) - before)
"""
    environment = os.environ | {"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}

    assert subprocess.check_output([sys.executable, "-c", script], env=environment).split() == [b"2", b"3"]


def test_the_dashboard_gives_points_a_second():
    line = GeometryProgress(
        operation="stencil", device="CPU", geometry="nx=100", state="done", done=1, planned=1, best="blocked",
        best_us=400.0, default_us=800.0, points=stencil.work(geometry((100, 100, 100), 8)).points,
    )  # fmt: skip

    header, row = dashboard.screen(Progress(phase="tuning", elapsed_s=1, geometries=(line,)), 80, 24)[-2:]

    assert row[: header.index("GPts/s") + len("GPts/s")].endswith(" 2.50")
