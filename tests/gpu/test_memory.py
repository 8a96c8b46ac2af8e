import pytest

from support import builtins
from support.gpus import on_real_gpu
from warptune.tasks.builtins.memory import fill, reduce, saxpy
from warptune.tasks.builtins.memory.operations import C_TYPES


@on_real_gpu
@pytest.mark.parametrize("dtype", C_TYPES)
@pytest.mark.parametrize("operation", [fill, saxpy, reduce], ids=lambda operation: operation.name)
def test_every_solver_is_right(operation, dtype):
    shapes = [{"n": n, "dtype": dtype} for n in (1, 4099, 5_000_011)]
    builtins.check_on_gpu(operation, "packed", shapes)
    builtins.check_on_gpu(operation, "packed", shapes, *builtins.sample_configs(operation, "packed", shapes, 1))
    builtins.check_on_gpu(operation, "library", shapes)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("operation", [fill, saxpy, reduce], ids=lambda operation: operation.name)
def test_the_library_is_right_on_a_short_array(any_gpu, operation, dtype):
    assert builtins.check_on_gpu(operation, "library", [{"n": 4099, "dtype": dtype}]) == 1
