"""`wt.Cuda(compiler="nvcc")`. .ci/nvcc runs this with NVIDIA's wheel."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.cpu_rank import doubling
from support.projects import Project
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import compile_once, kernels_in
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.core.errors import SetupError, SpecError
from warptune.tasks.core.records import cause_of
from warptune.tasks.platforms.cuda.compiler import nvcc
from warptune.validation import CurrentSpec

WITH_CUB = r"""
#include <stdio.h>
#include <cub/cub.cuh>

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#ifdef __CUDA_ARCH__
#error not sm_90a
#endif
#endif

namespace {
template <int threads, int items>
__global__ void sum(float* out, const float* x, int n) {
  using Reduce = cub::BlockReduce<float, threads>;
  __shared__ typename Reduce::TempStorage storage;
  const float total = Reduce(storage).Sum(x[items * threadIdx.x]);
  if (!threadIdx.x) *out = total;
}
}

int main() {
  sum<32, 1><<<1, 32>>>(nullptr, nullptr, 0);
  printf("%d\n", (int)cudaDeviceSynchronize());
}
"""
WITH_MAIN = r"""
#include <stdio.h>
__global__ void twice(float* out, const float* x, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = FACTOR * x[threadIdx.x];
}
int main() { puts("a test of its own"); }
"""
SPEC = """
import numpy as np
import warptune as wt

op = wt.Operation(
    name="op", fields={"n": int}, shapes=[{"n": 32}], reference=lambda g, a: {"out": 2 * a["x"]},
    arguments=lambda g, rng: {"out": wt.Out(g.n, np.float32), "x": rng.random(g.n, np.float32), "n": np.int32(g.n)},
    solvers=[wt.Cuda(
        name="s", source="k.cu", entry="twice", compiler="nvcc", params={"factor": [3, 2]},
        flags=lambda g, c: [f"-DFACTOR={c.factor}"], launch=lambda g, c: wt.Launch(grid=1, block=32),
    )],
)
"""


@pytest.fixture
def has_nvcc():
    try:
        nvcc.toolchain()
    except SetupError:
        pytest.skip("needs nvcc")


def compiled(folder, source, entry, **keywords):
    (folder / "k.cu").write_text(source)
    solver = wt.Cuda(name="s", source=folder / "k.cu", entry=entry, launch=print, **keywords)
    job = make_build(doubling(solver), solver, typical_gpu("sm_90")).compile_job((), 0)
    return job, compile_once(job)


@pytest.mark.slow
def test_a_file_with_a_main_and_cub_compiles_unchanged(tmp_path, has_nvcc):
    job, result = compiled(tmp_path, WITH_CUB, "sum<SHAPE>", compiler="nvcc", params={"SHAPE": [(128, 2)]})
    assert result.binary, result.log
    assert b"ILi128ELi2E" in result.binary and b"ILi32ELi1E" not in result.binary
    assert b"warptune_entry" not in result.binary
    usage = kernels_in(job, result.binary)["sum<SHAPE>"]
    assert usage.registers > 0 and 0 < usage.shared_bytes < 1024


def test_a_recipe_gives_nvcc_the_macros_as_they_are(tmp_path, has_nvcc):
    (tmp_path / "k.cu").write_text("TILE; TEXT;")
    params = {"TILE": [(8, 4)], "TEXT": [r'f("a, b\n", 1)']}
    solver = wt.Cuda(name="s", source=tmp_path / "k.cu", entry="k", launch=print, compiler="nvcc", params=params)
    recipe = json.loads(make_build(doubling(solver), solver, typical_gpu("sm_90")).recipe(wt.Values({}), 0))
    text = subprocess.check_output([nvcc._command(), "-E", *recipe["arguments"]], cwd=solver.folder, text=True)
    assert text.splitlines()[-1] == r'8,4; f("a, b\n", 1);'


def test_a_callable_kernel_gets_the_target_that_it_was_tuned_for(tmp_path):
    (tmp_path / "k.cu").write_text("#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n#endif")
    solver, device = wt.Cuda(name="s", source=tmp_path / "k.cu", entry="k", launch=print), typical_gpu("sm_90")
    tuned, bound = make_build(doubling(solver), solver, device), CurrentSpec(doubling(solver)).build_on("s", device)
    assert bound.id == tuned.id
    assert bound.compile_job((), 0).flags == ("--gpu-architecture=sm_90a",)


def test_an_entry_that_is_no_kernel_is_named(tmp_path, has_nvcc):
    _, result = compiled(tmp_path, WITH_MAIN, "thrice", compiler="nvcc", flags="-DFACTOR=2")
    assert "entry 'thrice' names no single __global__ function" in cause_of("compile_error", result.log)


@pytest.mark.parametrize(
    ("start", "names_nvcc"),
    [
        ("#include <stdio.h>", True),
        ("int main() {}", True),
        ("#include <thrust/device_vector.h>", True),
        ('#include "misspelt.h"', False),
        ("no C++", False),
    ],
)
def test_nvrtc_names_nvcc_when_it_would_help(tmp_path, start, names_nvcc):
    _, result = compiled(tmp_path, start + "\n__global__ void k() {}", "k")
    assert result.binary is None
    assert ('compiler="nvcc"' in cause_of("compile_error", result.log)) == names_nvcc


def test_nvcc_is_found_under_cuda_home_then_on_path_then_in_its_wheel(tmp_path, monkeypatch):
    places = {"home/bin": "1.0.1", "path": "2.0.2", "site/nvidia/cu13/bin": "3.0.3"}
    for place, version in places.items():
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / "nvcc").write_text(f"#!/bin/sh\necho release, V{version}\n")
        (tmp_path / place / "nvcc").chmod(0o755)
    monkeypatch.setattr(os, "environ", {"CUDA_HOME": str(tmp_path / "home"), "PATH": str(tmp_path / "path")})
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    for place, version in places.items():
        assert nvcc.toolchain() == f"nvcc {version}"
        (tmp_path / place / "nvcc").unlink()


def test_an_unknown_compiler_is_refused(tmp_path):
    with pytest.raises(SpecError, match='"nvrtc" or "nvcc", not'):
        compiled(tmp_path, "", "k", compiler="clang")


@pytest.mark.slow
def test_it_is_tuned_published_and_called(tmp_path, has_nvcc, monkeypatch):
    stub_gpu.install(monkeypatch)
    import cupy

    project = Project(tmp_path)
    project.write("spec.py", SPEC)
    project.write("k.cu", WITH_MAIN)
    assert project.tune()["selected"][0]["config"] == {"factor": 2}
    project.run("publish", "perfdb", "-o", "tuned.json")
    table = wt.load(tmp_path / "tuned.json", spec=tmp_path / "spec.py")
    recipe = table.select("op", n=32).recipe
    assert recipe["compiler"] == nvcc.toolchain()
    assert recipe["arguments"] == ["-Dfactor=2", "./k.cu", "--gpu-architecture=sm_90a", "-DFACTOR=2"]
    monkeypatch.setenv("WARPTUNE_CACHE_DIR", str(tmp_path / "empty"))
    out, x = cupy.empty(32, np.float32), np.arange(32, dtype=np.float32)
    table.kernel("op", n=32)(out, cupy.asarray(x), 32)
    assert (out.get() == 2 * x).all()


WITH_THRUST = r"""
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>

__global__ void k(float* out, const float* x, int n) { *out = thrust::reduce(thrust::seq, x, x + ITEMS); }

int main() {
  thrust::device_vector<float> x(ITEMS, 1.0f);
  return thrust::reduce(x.begin(), x.end()) != ITEMS;
}
"""
WITH_CUTE = r"""
#include <cute/tensor.hpp>

__global__ void k(float* out, const float* x, int n) {
  using namespace cute;
  auto layout = make_layout(Int<ITEMS>{});
  copy(make_tensor(make_gmem_ptr(x), layout), make_tensor(make_gmem_ptr(out), layout));
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", [WITH_THRUST, WITH_CUTE], ids=["Thrust", "CuTe"])
def test_libraries_of_templates_compile_unchanged(tmp_path, has_nvcc, source):
    if source == WITH_CUTE and "CUTLASS_PATH" not in os.environ:
        pytest.skip("needs nvcc")
    flags = [f"-I{os.environ['CUTLASS_PATH']}/include"] if source == WITH_CUTE else []
    job, result = compiled(tmp_path, source, "k", compiler="nvcc", params={"ITEMS": [8]}, flags=flags)
    assert result.binary, result.log
    assert list(kernels_in(job, result.binary)) == ["k"]
    assert b"DeviceReduce" not in result.binary
