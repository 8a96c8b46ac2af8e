"""Finding AMD's GPUs through a stand-in for HIP's runtime, and launching as CuPy's ROCm build allows."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import warptune as wt
from support import builtins, stub_gpu
from support.gpus import compile_cuda
from warptune.orchestrator.planning.hardware import _likely
from warptune.storage.formats.miopen.keys import device_of
from warptune.table import _gpu_kind
from warptune.tasks.builtins.memory import saxpy
from warptune.tasks.core.devices import devices_of, parse_device
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.platform import platform_of, ray_environment, visibility
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices
from warptune.tasks.platforms.hip import backend, doctor

RUNTIME = r"""
#include <stdlib.h>
#include <string.h>
static const char* archs[] = {"gfx90a:sramecc+:xnack-", "gfx942:sramecc+:xnack-", "gfx1100"};
static const int units[] = {104, 304, 48};
static const char* listed(void) {
  const char* own = getenv("HIP_VISIBLE_DEVICES");
  return own && *own ? own : getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : "0,1,2";
}
int hipGetDeviceCount(int* count) { *count = (strlen(listed()) + 1) / 2; return 0; }
int hipGetDevicePropertiesR0600(char* out, int n) {
  strcpy(out, "Radeon gfx000"), strcpy(out + 1160, archs[listed()[2 * n] - '0']);
  return 0;
}
int hipDeviceGetAttribute(int* out, int which, int n) {
  *out = which == 63 ? units[listed()[2 * n] - '0'] : 0;
  return 0;
}
"""


@pytest.fixture(scope="module")
def rocm_folder(tmp_path_factory):
    (lib := tmp_path_factory.mktemp("rocm") / "lib").mkdir()
    command = [shutil.which("cc"), "-shared", "-fPIC", "-xc", "-", "-o", lib / "libamdhip64.so.7"]
    subprocess.run(command, input=RUNTIME, text=True, check=True)
    return lib.parent


@pytest.fixture
def hip(rocm_folder, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm_folder))
    for name in visibility():
        monkeypatch.delenv(name, raising=False)
    return platform_of("hip")


def test_ids_are_those_of_miopens_files(hip):
    files = ["gfx90a68.HIP.fdb.txt", "gfx942130.db", "gfx1100_48.db.txt"]
    gpus = devices_of("hip")

    assert [gpu.id for gpu in gpus] == [device_of(name, by_backend=True) for name in files]
    assert [parse_device(gpu.id) for gpu in gpus] == gpus
    assert [hip.product_name(gpus[1].name, label) for label in ("", "MI325X")] == [
        "AMD Instinct MI300X",
        "AMD Instinct MI325X",
    ]


@pytest.mark.parametrize("variable", ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_each_rank_sees_one_of_the_users_gpus_and_a_compile_actor_none(hip, monkeypatch, variable):
    def seen_with(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return [gpu.arch for gpu in devices_of("hip")]

    assert seen_with({variable: "2,1"}) == ["gfx1100", "gfx942"]
    assert [seen_with(visibility("hip", slot)) for slot in hip.slots()] == [["gfx1100"], ["gfx942"]]
    assert seen_with(visibility()) == seen_with(visibility("cuda", "0")) == []


@pytest.mark.parametrize(
    ("given", "seen"),
    [({}, "0,1"), ({"CUDA_VISIBLE_DEVICES": "1"}, "1"), ({"HIP_VISIBLE_DEVICES": ""}, "")],
)
def test_ray_is_told_the_gpus_that_rocms_own_variable_leaves(hip, monkeypatch, given, seen):
    assert ray_environment() == {}
    for name, value in (given | {"ROCR_VISIBLE_DEVICES": "5,7"}).items():
        monkeypatch.setenv(name, value)

    assert ray_environment() == {"HIP_VISIBLE_DEVICES": seen}


def test_a_run_prefers_the_gpu_that_is_there_and_otherwise_ignores_amd(hip, monkeypatch):
    cuda, cpu = platform_of("cuda"), platform_of("cpu")
    monkeypatch.setattr(cuda, "discover", lambda *_: [])
    assert _likely([cuda, hip, cpu]) == [hip, cuda, cpu]
    assert _gpu_kind() == "hip"

    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert (_likely([cuda, hip, cpu]), _likely([hip])) == ([cuda, cpu], [hip])


def test_doctor_names_what_is_missing_and_is_silent_without_rocm(hip, monkeypatch, tmp_path):
    found = {one.check: one.detail for one in doctor.check()}
    assert found["AMD driver"] == "gfx90a, gfx942, gfx1100"
    assert "set ROCM_PATH" in found["hiprtc"]
    assert "need CuPy's ROCm build" in found["CuPy for ROCm"]

    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert list(doctor.check()) == []
    with pytest.raises(SetupError, match="no AMD GPU was found"):
        hip.require()


def test_nvcc_solvers_stay_on_nvidias_gpus():
    solver = builtins.solver_of(saxpy, "packed")

    assert isinstance(solver, wt.Hip)
    assert solver.runs_on("hip")
    assert not replace(solver, compiler="nvcc").runs_on("hip")


def test_the_back_end_makes_none_of_the_calls_that_are_stubs_on_rocm(monkeypatch):
    """The stub GPU takes only NVIDIA's binaries, so this one is an sm_90 that CuPy takes for AMD's."""
    gpu = stub_gpu.install(monkeypatch)
    gpu.teach(k=lambda launch: 5.0)
    import cupy

    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda ordinal: {"l2CacheSize": 4096})
    for name in ("funcSetAttribute", "funcGetAttribute"):
        monkeypatch.setattr(cupy.cuda.driver, name, lambda *arguments: pytest.fail("a stub was called"))
    monkeypatch.setattr(backend, "require_hip", lambda: None)
    monkeypatch.setattr(backend, "_first_gpu", lambda: (cuda_devices()[0], "GPU 0"))
    opened = backend.HipBackend()
    module = opened.load(compile_cuda("__global__ void k() {}", ("k",), "sm_90"))
    kernel = opened.bind(module, "k", [wt.Launch(1, 1, shared=1024)], {})

    samples = kernel.sample(8, 3, None)

    np.testing.assert_allclose(samples, [5.0] * 3, rtol=0.5)
    assert "capture" not in gpu.calls
    assert (opened.telemetry().clock_mhz, opened.warnings()) == (None, [])
