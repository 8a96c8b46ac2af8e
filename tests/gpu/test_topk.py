"""topk's solvers on a real GPU, on hard rows and at sizes where blocks race."""

import pytest

from support import builtins
from support.gpus import on_real_gpu
from support.topk_rows import HARD, both_ways
from warptune.tasks.builtins.topk import topk

SHAPES = [
    *both_ways([(1, 1), (37, 32), (1009, 7), (4099, 50), (20_011, 3000), (20_011, 20_011), (100_003, 10)]),
    *both_ways([(5, 2)], rows=70_001)[:1],
]


@on_real_gpu
@pytest.mark.parametrize(
    ("solver", "config"),
    [
        ("sort", {}),
        ("sort", {"threads": 128, "items": 3}),
        ("single_block", {}),
        ("single_block", {"threads": 1024, "items": 1, "digit_bits": 8}),
        ("multi_block", {}),
        ("multi_block", {"threads": 256, "items": 1, "threads_per_sm": 2048}),
        ("warp", {}),
        ("library", {}),
    ],
)
def test_hard_rows(solver, config):
    assert builtins.check_on_gpu(HARD, solver, SHAPES, config)


@on_real_gpu
@pytest.mark.parametrize("solver", ["sort", "multi_block"])
def test_a_long_row(solver):
    assert builtins.check_on_gpu(topk, solver, [{"rows": 1, "length": 10_000_019, "k": 1000}])


@pytest.mark.slow
def test_the_library_is_right_on_short_rows(any_gpu):
    assert builtins.check_on_gpu(HARD, "library", both_ways([(37, 32)])[:1]) == 1
