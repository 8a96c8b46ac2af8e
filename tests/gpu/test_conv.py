import pytest

from support import builtins
from support.conv_cases import CUDA_CASES, DATA, FORWARD, GROUPED, HALF, NHWC, POINTWISE, WEIGHTS, name_of
from support.gpus import on_real_gpu
from warptune.tasks.builtins.conv import conv


@on_real_gpu
@pytest.mark.parametrize(("solver", "shape", "config"), CUDA_CASES, ids=name_of)
def test_awkward_shapes(solver, shape, config):
    builtins.check_on_gpu(conv, solver, [shape], config)


@on_real_gpu
@pytest.mark.parametrize("solver", ["depthwise", "pointwise", "implicit_gemm", "direct", "library"])
def test_real_layers(solver):
    builtins.check_on_gpu(conv, solver, conv.shapes)


@pytest.mark.parametrize("direction", [FORWARD, DATA, WEIGHTS], ids=name_of)
@pytest.mark.slow
def test_library(any_gpu, direction):
    builtins.check_on_gpu(conv, "library", [shape | direction for shape in (GROUPED, GROUPED | NHWC | HALF, POINTWISE)])
