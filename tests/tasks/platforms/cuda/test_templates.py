"""CUDA as Kernel Tuner's users write it: no extern "C", templates, parameters in the kernel's name, constant memory."""

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.gpus import compile_job
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.planning.preflight import preflight
from warptune.storage.shapes import Shape
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.platforms.cuda.compiler.elf import variable_sizes

SOURCE = """
__constant__ float d_filter[17 * 17];

template <typename T> __global__ void vector_add(T* c, const T* __restrict__ a, int n) {
  #pragma unroll loop_unroll_factor_k
  for (int k = 0; k < n; k++) c[k] += a[k];
}
namespace ns {
template <typename T, int N, bool Filter = false>
__global__ void __launch_bounds__(block_size_x) tile(T* c, const T* a, int n) { c[N] = Filter ? d_filter[n] : a[n]; }
}
__global__ void plain(float* c, float* a, int n) { c[n] = a[n]; }
"""
SYMBOLS = {
    "vector_add<float>": "vector_addIfE",
    "vector_add<real>": "vector_addIdE",
    "ns::tile<float, 2 * block_size_x>": "tileIfLi128ELb0E",
    "ns::tile<real,block_size_x,filtered>": "tileIdLi64ELb1E",
    "plain": "_Z5plain",
}


def compiled(folder, entries):
    (folder / "kernel.cu").write_text(SOURCE)
    solver = wt.Cuda(
        name="k",
        source=folder / "kernel.cu",
        entry=entries,
        params={"real": ["double"], "block_size_x": [64], "filtered": [True], "loop_unroll_factor_k": [0]},
        constants={"d_filter": "weights"},
        launch=lambda g, c: [wt.Launch(1, c.block_size_x)] * len(entries),
    )
    ones = np.ones(289, np.float32)
    operation = wt.Operation(
        name="op",
        fields={},
        arguments=lambda g, rng: {"c": wt.Out(289, np.float32), "a": ones, "weights": ones, "n": np.int32(1)},
        reference=lambda g, a: {"c": ones},
        solvers=[solver],
    )
    (device_op,) = Planner({operation: [Shape({})]}, Options(), print).device_ops(stub_gpu.device())
    preflight(device_op)
    return compile_job(device_op.builds[0].compile_job((), 0))


def test_each_name_gives_its_own_instance(tmp_path):
    symbols, cubin = nvrtc.unpack(compiled(tmp_path, list(SYMBOLS)).binary)
    assert [entry for entry, part in SYMBOLS.items() if part not in symbols[entry]] == []
    assert all(symbol.encode() in cubin for symbol in symbols.values())
    assert variable_sizes(cubin)["d_filter"] == 4 * 17 * 17


@pytest.mark.parametrize("entry", ["vector_add", "vector_add<unknown>"])
def test_a_name_that_is_no_instance_says_so_first(tmp_path, entry):
    assert f"entry {entry!r} names no single __global__ function" in compiled(tmp_path, [entry]).log.splitlines()[0]
