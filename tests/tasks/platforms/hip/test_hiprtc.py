"""Compiling for AMD's GPUs, with none."""

import subprocess
import sys

import pytest

import warptune as wt
from support import amd, builtins
from support.projects import ROOT, Project
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import compile_apart, compile_once, kernels_in, launch_refusal
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.devices import devices_of, typical_gpu
from warptune.tasks.platforms.cuda.compiler import elf, nvrtc
from warptune.tasks.platforms.cuda.context import compile_helpers
from warptune.tasks.platforms.hip import doctor, resources
from warptune.tasks.spec.loading import load_spec
from warptune.tasks.triton import compat, process

pytestmark = amd.needs_hiprtc
GPUS = [typical_gpu("gfx90a"), typical_gpu("gfx942")]
TILE = """
#include <hip/hip_runtime.h>
#include "../shared/size.h"
__constant__ float weights[5];
namespace { template <int n> __global__ void __launch_bounds__(128) tile(float* x, int at) {
  __shared__ float shared[SIZE * width];
  float local[n];
  for (int i = 0; i < n; i++) local[i] = x[i] * weights[i % 5];
  local[at] = 1, shared[threadIdx.x] = local[at + 1];
  __syncwarp();
  x[0] = shared[at] + __shfl_xor_sync(~0u, x[1], 1) + __shfl_xor_sync(~0ull, x[2], 32) + __ballot_sync(-1, at);
} }
"""
AMDSMI = """
class AmdSmiInitFlags: INIT_AMD_GPUS = 2
AmdSmiMemoryType, AmdSmiLibraryException = None, RuntimeError
amdsmi_init = amdsmi_shut_down = lambda *flags: None
amdsmi_get_processor_handles = lambda: [0, 1]
"""


def job_of(source, entry="k", arch="gfx942", **details):
    tree = SourceTree("src/k.cu", (("src/k.cu", source.encode()), ("shared/size.h", b"#define SIZE 100\n")))
    return CompileJob(kind="hip", target=arch, toolchain="", tree=tree, entries=(entry,), **details)


@amd.each_case
def test_a_built_in_compiles_and_could_launch(operation, solver, shapes, config):
    for gpu in GPUS:
        build = make_build(operation, builtins.solver_of(operation, solver), gpu)
        g, index = builtins.geometry(operation, shapes[-1]), build.space.index(build.solver.default | config)
        compiled = compile_once(job := build.compile_job(build.defines(g), index))
        assert compiled.binary, compiled.log
        assert compiled.log.count("warning:") == compiled.log.count("warning: failed to meet occupancy target")
        assert (kernels := kernels_in(job, compiled.binary)).keys() == set(job.entries)
        assert not launch_refusal(gpu, kernels, build.launches(g, index))


@pytest.mark.parametrize(
    ("spec", "shape", "arch", "lanes"),
    [
        *((str(ROOT / "examples/triton_matmul/spec.py"), {}, arch, 64) for arch in ("gfx90a", "gfx942")),
        (str(ROOT / "examples/triton_matmul/spec.py"), {}, "gfx1201", 32),
        ("moe", {}, "gfx90a", 64),
        ("moe", {}, "gfx942", 64),
        ("moe", {"dtype": "fp8_w8a8", "fp8": "float8_e4m3fnuz"}, "gfx942", 64),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_triton_solvers_compile(spec, shape, arch, lanes):
    (operation,), gpu = load_spec(spec), typical_gpu(arch)
    small = {"M": 4, "E": 4, "N": 128, "K": 128, "top_k": 2} if spec == "moe" else operation.shapes[0]
    build, g = make_build(operation, operation.solvers[-1], gpu), builtins.geometry(operation, small | shape)
    assert not build.solver.refusal(gpu, g)

    compiled = process.compile_job(job := build.compile_job(build.defines(g), build.default))

    assert compiled.binary, compiled.log
    assert (kernels := kernels_in(job, compiled.binary)).keys() == set(job.entries)
    assert all(one.registers and one.shared_bytes and one.threads == 4 * lanes for one in kernels.values())
    assert not launch_refusal(gpu, kernels, build.launches(g, build.default))


def test_each_of_amds_options_changes_moes_code_and_an_unset_size_is_the_largest():
    (moe,) = load_spec("moe")
    build, g = make_build(moe, moe.solvers[-1], GPUS[1]), builtins.geometry(moe, moe.shapes[1])

    def binary(**options):
        index = build.space.index(build.solver.default | {"BLOCK_SIZE_M": 32} | options)
        return process.compile_job(build.compile_job(build.defines(g), index)).binary

    assert len({binary(), binary(waves_per_eu=2), binary(matrix_instr_nonkdim=16), binary(kpack=2)} - {None}) == 4
    assert binary(matrix_instr_nonkdim=32) == binary()


def test_tritons_binaries_and_parameters_are_the_jits(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    code = (
        "from warptune.tasks.platforms.cuda.compiler.triton_self_test import check;"
        "check('gfx90a'); check('gfx942', waves_per_eu=2, matrix_instr_nonkdim=16, kpack=2)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_arrays_under_2_gib_get_32_bit_offsets_and_only_on_amd():
    (operation,) = load_spec(str(ROOT / "examples/triton_matmul/spec.py"))
    g = builtins.geometry(operation, {"m": 2**15, "n": 2**15, "k": 16})

    def arrays(arch):
        return [text for _, text in make_build(operation, operation.solvers[0], typical_gpu(arch)).defines(g)[:3]]

    assert arrays("gfx942") == ["*fp16 DS", "*fp16 DS", "*fp16 D"]
    assert arrays("sm_90") == ["*fp16 D"] * 3


@pytest.mark.parametrize(("arch", "option"), [("gfx942", "maxnreg"), ("sm_90", "waves_per_eu")])
def test_another_vendors_option_is_named(arch, option):
    from warptune.tasks.triton.fill import warptune_fill as kernel

    kinds = [("i32", None)] * len(kernel.arg_names)
    with pytest.raises(ValueError, match=f"no option {option} for this vendor"):
        compat.compile_kernel(kernel, typical_gpu(arch).platform.triton_target(arch), kinds, {option: 2})


def test_a_binary_is_reproducible_and_tells_its_resources():
    job = job_of(TILE, "tile<300>", macros=(("width", "3"),))
    binary, gpu = compile_once(job).binary, GPUS[1]
    kernels = kernels_in(job, binary)

    def refusal(*launch):
        return launch_refusal(gpu, kernels, [wt.Launch(*launch, entry="tile<300>")])

    assert binary == compile_apart(job_of(TILE, "tile<300>", macros=(("width", "3"), ("unused", "1")))).binary
    registers, spill_bytes, shared_bytes, max_threads, _ = kernels["tile<300>"]
    assert (0 < registers <= 512, spill_bytes >= 1200, shared_bytes, max_threads) == (True, True, 1200, 128)
    assert elf.variable_sizes(nvrtc.unpack(binary)[1])["weights"] == 20
    assert refusal((1, 70_000), 128, 64_336) == ""
    assert "65537 bytes of shared memory" in refusal(1, 128, 64_337)
    assert "__launch_bounds__ allow 128" in refusal(1, 256)
    assert "along x" in refusal(2**25, 128)


@pytest.mark.parametrize(
    ("job", "first_line"),
    [
        (job_of("\n__global__ void k() { nothing(); }"), "src/k.cu:2:23: error: use of undeclared identifier"),
        (job_of("__global__ void k() {}", "other"), "src/k.cu: error: entry 'other' names no single"),
        (job_of("__global__ void k() {}", arch="gfx9ff"), "error: hiprtc "),
    ],
)
def test_a_failure_starts_with_its_cause(job, first_line):
    compiled = compile_once(job)

    assert compiled.binary is None
    assert compiled.log.startswith(first_line), compiled.log
    assert "comgr-" not in compiled.log


@pytest.mark.parametrize(("arch", "lanes"), [("gfx942", 64), ("gfx1100", 32)])
def test_the_back_ends_own_kernels_compile(arch, lanes):
    kernels = resources.metadata(nvrtc.unpack(compile_helpers(arch))[1])

    assert [one[".wavefront_size"] for one in kernels] == [lanes] * 4


@pytest.mark.parametrize("spec", ["traps/traps_cuda.py", "transpose/transpose.py"])
def test_the_examples_compile(spec):
    (operation,) = load_spec(str(ROOT / "examples" / spec))
    build = make_build(operation, next(one for one in operation.solvers if isinstance(one, wt.Cuda)), GPUS[1])
    compiled = compile_once(build.compile_job(build.defines(wt.Values(operation.shapes[0])), build.default))

    assert compiled.binary, compiled.log


def test_doctor_with_the_real_runtime_and_no_gpu():
    if not devices_of("hip"):
        assert [(one.check, one.state) for one in doctor.check()][:2] == [("AMD driver", "absent"), ("hiprtc", "ok")]


def test_a_run_starts_where_only_rocms_own_variable_chooses_the_gpus(tmp_path):
    """As under Slurm. Ray takes a machine for AMD's if amdsmi lists a GPU."""
    project = Project(tmp_path)
    project.write("site/amdsmi.py", AMDSMI)
    project.environment = {"PYTHONPATH": str(tmp_path / "site"), "ROCR_VISIBLE_DEVICES": "1"}
    project.run("init", "mine")
    project.run("tune", "mine.py", "--budget", "1", "--shape", "n=64", command=[sys.executable, "-m", "warptune.cli"])

    assert {trial.status for trial in project.trials()} == {"ok"}


def test_tune_compiles_for_both_vendors_in_one_run(tmp_path):
    search = ["--shape", "m=64,n=64,k=64", "--solver", "tiled", "--strategy", "random", "--budget", "2"]
    arguments = ["tune", "gemm", *search, "--compile-only", "--arch", "gfx942", "--arch", "sm_90"]

    assert Project(tmp_path).json(*arguments)["compiled"] == 4
