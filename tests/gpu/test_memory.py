import pytest

from support import builtins
from support.gpus import NEEDS_GPU
from warptune.tasks.builtins.memory import fill, reduce, saxpy
from warptune.tasks.builtins.memory.operations import C_TYPES

pytestmark = NEEDS_GPU


@pytest.mark.parametrize("dtype", C_TYPES)
@pytest.mark.parametrize("operation", [fill, saxpy, reduce], ids=lambda operation: operation.name)
def test_every_solver_is_right(operation, dtype):
    shapes = [{"n": n, "dtype": dtype} for n in (1, 4099, 5_000_011)]
    builtins.check_on_gpu(operation, "packed", shapes)
    builtins.check_on_gpu(operation, "packed", shapes, *builtins.sample_configs(operation, "packed", shapes, 1))
    builtins.check_on_gpu(operation, "library", shapes)
