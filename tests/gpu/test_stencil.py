"""The built-in wave step on a real GPU."""

import pytest

from support import builtins
from support.gpus import on_real_gpu
from warptune.tasks.builtins.stencil import stencil

# The last has enough blocks and planes for a missing barrier to show.
SIZES = [(1, 1, 1), (37, 11, 19), (134, 33, 1), (1031, 9, 5), (257, 131, 139)]


@on_real_gpu
@pytest.mark.parametrize("order", [4, 8, 16])
@pytest.mark.parametrize("solver", ["pointwise", "streaming"])
def test_solvers_are_right_on_awkward_shapes(solver, order):
    shapes = [{"nx": nx, "ny": ny, "nz": nz, "order": order} for nx, ny, nz in SIZES]
    default = [{}] if solver == "pointwise" else []
    for config in default + builtins.sample_configs(stencil, solver, shapes[-1:], 3, seed=order):
        assert builtins.check_on_gpu(stencil, solver, shapes, config) >= 1


def test_the_reference_on_the_gpu_agrees_with_a_kernel(any_gpu):
    assert builtins.check_on_gpu(stencil, "pointwise", [{"nx": 37, "ny": 11, "nz": 19, "order": 4}]) == 1
