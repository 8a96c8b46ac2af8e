"""The built-in matrix product on a real GPU."""

import pytest

from support import builtins
from support.gemm_cases import CUDA_CASES, NN, NT, ODD, TN, TT, config_of, shapes_of, unpruned
from support.gpus import on_real_gpu
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices


def skip_halves_on_old_gpus(shape):
    if shape.get("dtype", "float32") != "float32" and cuda_devices()[0].capability < 80:
        pytest.skip("needs compute capability 8.0 or later")


@on_real_gpu
@pytest.mark.parametrize(("name", "values", "shared", "sizes"), CUDA_CASES, ids=str)
def test_solvers_are_right_on_awkward_shapes(name, values, shared, sizes):
    skip_halves_on_old_gpus(shared)
    assert builtins.check_on_gpu(gemm, unpruned(name), shapes_of(sizes, shared), config_of(name, values)) == len(sizes)


@on_real_gpu
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("tiled", {"m": 1024, "n": 1500, "k": 1536}),
        ("skinny", {"m": 128, "n": 4, "k": 100_000}),
        ("tensor_cores", {"m": 2048, "n": 1500, "k": 1024, "dtype": "float16"}),
        ("tensor_cores", {"m": 128, "n": 16, "k": 100_000, "a_t": True, "dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_solvers_are_right_with_enough_blocks_for_a_race_to_show(name, shape):
    skip_halves_on_old_gpus(shape)
    for config in builtins.sample_configs(gemm, name, [shape], 2, cuda_devices()[0]):
        assert builtins.check_on_gpu(gemm, name, [shape], config) == 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.slow
def test_cublas_is_right(any_gpu, dtype):
    skip_halves_on_old_gpus({"dtype": dtype})
    sizes = [*ODD[:2], (64, 8, 100_000 if any_gpu == "real" else 100, 1)]
    shapes = [shape for transposes in (NN, NT, TN, TT) for shape in shapes_of(sizes, transposes | {"dtype": dtype})]
    assert builtins.check_on_gpu(gemm, "library", shapes) == len(shapes)
