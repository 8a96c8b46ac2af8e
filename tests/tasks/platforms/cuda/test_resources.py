import re
import subprocess
from dataclasses import replace

import pytest
from cuda.pathfinder import find_nvidia_header_directory

import warptune as wt
from warptune.tasks.builder.compile import (
    KernelUsage,
    Resources,
    compile_once,
    kernels_in,
    launch_refusal,
    resources_of,
)
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.platforms.cuda.compiler import nvrtc

SOURCE = b"""
extern __shared__ __align__(16) float dynamic[];
__global__ void plain(float* x) { *x = 1; }
__global__ void __launch_bounds__(96) fixed(float* x) {
  __shared__ float s[3000];
  s[threadIdx.x] = x[1]; dynamic[threadIdx.x] = x[2]; __syncthreads(); *x = s[3] + dynamic[4];
}
__global__ void only_dynamic(float* x) { dynamic[threadIdx.x] = x[1]; __syncthreads(); *x = dynamic[3]; }
__global__ void __launch_bounds__(1024) spills(volatile float* x) {
  float a[80];
  #pragma unroll
  for (int i = 0; i < 80; i++) a[i] = x[i];
  #pragma unroll
  for (int i = 0; i < 80; i++) x[i] = a[79 - i];
}
"""
ENTRIES = ("plain", "fixed", "only_dynamic", "spills")
SMALL = KernelUsage(registers=32, spill_bytes=0, shared_bytes=0)

# NVIDIA's own occupancy calculator: for each number of registers, the most threads with which a block still fits.
OCCUPANCY = """
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
  for (int major : {7, 8, 9, 10, 12}) for (int registers = 1; registers < 256; registers++) {
    cudaOccDeviceProp gpu; cudaOccFuncAttributes kernel; cudaOccDeviceState state; cudaOccResult result;
    gpu.computeMajor = major; gpu.warpSize = 32; gpu.numSms = 1; gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
    gpu.maxThreadsPerBlock = gpu.maxThreadsPerMultiprocessor = kernel.maxThreadsPerBlock = 1024;
    gpu.sharedMemPerBlock = gpu.sharedMemPerBlockOptin = 49152; gpu.sharedMemPerMultiprocessor = 65536;
    kernel.numRegs = registers;
    int threads = 1025;
    do if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, --threads, 0)) return 1;
    while (!result.activeBlocksPerMultiprocessor);
    printf("%d %d %d\\n", major, registers, threads);
  }
}
"""


def refusal(kernel=SMALL, arch="sm_90", grid=1, block=32, shared=0):
    launches = [wt.Launch(1, 1, entry="first"), wt.Launch(grid, block, shared, "k")]
    return launch_refusal(typical_gpu(arch), {"first": SMALL, "k": kernel}, launches)


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_90", "sm_90a", "sm_100a", "sm_120a"])
def test_the_cubin_says_what_ptxas_says(target):
    tree = SourceTree("k.cu", (("k.cu", SOURCE),))
    job = CompileJob(kind="cuda", target=target, toolchain="", tree=tree, entries=ENTRIES)
    binary, log = compile_once(job).binary, compile_once(replace(job, for_debugging=True)).log
    kernels = kernels_in(job, binary)

    for entry, symbol in nvrtc.unpack(binary)[0].items():
        pattern = (
            rf"properties for {symbol}\n.*?(\d+) bytes stack frame.*\n.*Used (\d+) registers(?:.* (\d+) bytes smem)?"
        )
        frame, registers, shared = map(int, re.search(pattern, log).groups("0"))
        assert kernels[entry][:3] == (registers, frame, shared)
    assert [kernels[entry].max_threads for entry in ENTRIES] == [None, 96, None, 1024]
    assert [kernels[entry].shared_bytes for entry in ENTRIES] == [0, 12_000, 0, 0]
    assert [kernels[entry].spill_bytes > 0 for entry in ENTRIES] == [False, False, False, True]


@pytest.mark.parametrize("flag", ["-G", "-rdc=true"])
def test_the_systems_shared_memory_is_left_out_of_every_kind_of_cubin(flag):
    tree = SourceTree("k.cu", (("k.cu", SOURCE),))
    job = CompileJob(kind="cuda", target="sm_90", toolchain="", tree=tree, entries=ENTRIES, flags=(flag,))
    assert kernels_in(job, compile_once(job).binary)["fixed"].shared_bytes == 12_000


def test_a_config_takes_the_most_of_any_launch():
    kernels = {"a": KernelUsage(40, 0, 100), "b": KernelUsage(32, 8, 0), "not launched": KernelUsage(255, 999, 999)}
    launches = [wt.Launch(1, 1, 50, "a"), wt.Launch(1, 1, 120, "b")]
    assert resources_of(kernels, launches) == Resources(registers=40, spill_bytes=8, shared_bytes=150)
    assert resources_of({}, launches) == resources_of(kernels, ()) == Resources(None, None, None)
    assert resources_of(kernels, [wt.Launch(1, 1, 10**30, "a")]).shared_bytes == 2**63 - 1


@pytest.mark.parametrize(
    ("fits", "does_not", "cause"),
    [
        ({"block": (32, 32)}, {"block": (33, 32)}, "1056 threads"),
        ({"block": (1, 1, 64)}, {"block": (1, 1, 65)}, "block's z is 65"),
        ({"block": 1}, {"block": 0}, "block's x is 0"),
        ({"grid": 0, "kernel": KernelUsage(8, 0, 0, threads=128)}, {"grid": 0}, "grid's x is 0"),
        ({"grid": 2**31 - 1}, {"grid": 2**31}, "grid's x"),
        ({"grid": (1, 65535)}, {"grid": (1, 65536)}, "grid's y is 65536"),
        ({"grid": (1, 1, 65535)}, {"grid": (1, 1, 65536)}, "grid's z is 65536"),
        ({"shared": 0}, {"shared": -1}, "-1 bytes"),
        ({"shared": 232_448}, {"shared": 232_449}, "232449 bytes of shared memory"),
        ({"shared": 101_376, "arch": "sm_89"}, {"shared": 101_377, "arch": "sm_89"}, "can have 101376"),
        (
            {"shared": 232_000, "kernel": KernelUsage(8, 0, 448)},
            {"shared": 232_000, "kernel": KernelUsage(8, 0, 449)},
            "232449",
        ),
        (
            {"block": (8, 12), "kernel": KernelUsage(8, 0, 0, 96)},
            {"block": 97, "kernel": KernelUsage(8, 0, 0, 96)},
            "allow 96",
        ),
        (
            {"kernel": KernelUsage(64, 0, 0, threads=1024)},
            {"kernel": KernelUsage(65, 0, 0, threads=1024)},
            "65 registers",
        ),
    ],
)
def test_each_limit_is_exact_and_holds_only_where_it_is_known(fits, does_not, cause):
    assert refusal(**fits) == ""
    assert refusal(**does_not).startswith("k cannot launch on sm_") and cause in refusal(**does_not)
    assert refusal(**does_not | {"arch": "sm_130"}) == ""


def test_the_limit_on_registers_is_that_of_the_occupancy_calculator(tmp_path):
    (tmp_path / "a.cpp").write_text(f"#include <initializer_list>{OCCUPANCY}")
    subprocess.run(["c++", "-I", find_nvidia_header_directory("cudart"), "a.cpp"], cwd=tmp_path, check=True)
    lines = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=True).stdout.splitlines()

    assert len(lines) == 5 * 255
    for major, registers, threads in (map(int, line.split()) for line in lines):
        kernel, arch = KernelUsage(registers, 0, 0), f"sm_{major}0"
        assert not refusal(kernel, arch, block=threads) and refusal(kernel, arch, block=threads + 1)
