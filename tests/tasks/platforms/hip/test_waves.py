"""The built-ins and hiprtc's prelude, on the CPU in waves of 64 lanes."""

import numpy as np
import pytest

import warptune as wt
from support import amd, builtins, host_builds
from support.topk_rows import HARD
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.compilers.jobs import SourceTree
from warptune.tasks.platforms.hip import hiprtc
from warptune.tasks.spec.loading import load_spec

# Each half of a wave goes round the loop another number of times.
LANES = """
extern "C" __global__ void lanes(unsigned* out) {
  unsigned t = threadIdx.x, sum = 0;
  out += 8 * t;
  for (unsigned round = 0; round <= t / 32; round++) sum += __shfl_sync(~0u, t + round, 33);
  out[0] = sum, out[1] = __shfl_up_sync(~0u, t, 3), out[2] = __shfl_down_sync(~0u, t, 5, 16);
  out[3] = __shfl_xor_sync(-1, t, 17), out[4] = __ballot_sync(~0u, t % 7 == 0);
  out[5] = __any_sync(~0u, t == 40), out[6] = __all_sync(~0u, t != 40);
  if (t % 32 < 8) out[7] = __ballot_sync(0xff, t % 3);
}
"""


def run(source, *flags):
    tree, out = SourceTree("k.cu", (("k.cu", source.encode()),)), np.zeros((96, 8), np.uint32)
    host_builds.CudaModule(tree, ["lanes"], flags=flags).launch("lanes", (1,), (96,), [out])
    return out


def test_the_prelude_makes_each_half_of_a_wave_a_warp():
    np.testing.assert_array_equal(run(hiprtc.PRELUDE + LANES, "-DWAVES_OF_64"), run(LANES))


def test_hips_own_functions_span_the_wave():
    body = "unsigned t = threadIdx.x; out[8 * t] = __shfl(t, 33), out[8 * t + 1] = __ballot(t == 40) >> 32;"
    out = run(f'extern "C" __global__ void lanes(unsigned* out) {{ {body} }}', "-DWAVES_OF_64")

    assert out[:64, :2].tolist() == [[33, 256]] * 64


@pytest.mark.slow
@amd.each_case
def test_a_built_in_is_right(operation, solver, shapes, config):
    assert builtins.check(operation, solver, shapes, config, amd.SMALL_GPU) == len(shapes)


def test_every_other_built_in_says_why_it_does_not_apply():
    operations = [one for name in ("gemm", "conv", "topk", "stencil", "memory") for one in load_spec(name)]
    everything = {(op.name, one.name) for op in operations for one in op.solvers if isinstance(one, wt.Cuda)}
    covered = {
        ("topk" if operation is HARD else operation.name, getattr(solver, "name", solver))
        for operation, solver, *_ in amd.CASES
    }
    g = builtins.geometry(gemm, {"m": 64, "n": 2, "k": 64, "dtype": "float16"})
    reasons = {one.name: one.refusal(amd.SMALL_GPU, g) for one in gemm.solvers}

    assert everything - covered == {("gemm", "tensor_cores")}
    assert "inline PTX" in reasons["tensor_cores"]
    assert "inline PTX" in reasons["skinny"]
    assert "ROCm" in reasons["library"]
