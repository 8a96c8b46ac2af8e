"""Which OpenCL devices a run takes on hosts with several drivers, and where their ranks go. No driver is needed."""

import sys
from types import SimpleNamespace

import pytest

from warptune.orchestrator.cluster.placement import CpuNeeds, place_ranks
from warptune.tasks.core.devices import devices_of, gpu_slots, parse_device
from warptune.tasks.core.platform import by_preference, platform_of
from warptune.tasks.platforms.opencl import devices, platform
from warptune.tasks.platforms.opencl.devices import AMD, NVIDIA, Listing


def listing(driver, vendor):
    return Listing(f"{driver}-0", driver, vendor, f"Card of {driver}", "OpenCL 1.0", 8)


POCL, INTEL_CPU = listing("cpu-pocl", 1), listing("cpu-intel", 0x8086)
GEFORCE, RADEON, ARC = listing("nvidia", NVIDIA), listing("amd", AMD), listing("intel", 0x8086)
RADEON_AGAIN = listing("rusticl", AMD)


@pytest.fixture
def host(monkeypatch):
    def having(*listed):
        monkeypatch.delenv(devices.VARIABLE, raising=False)
        monkeypatch.setattr(devices, "has_pyopencl", lambda: True)
        monkeypatch.setattr(devices, "listings", lambda: listed)
        monkeypatch.setattr(platform, "_GPU_FILES", ("/",))

    return having


def test_each_piece_of_hardware_is_taken_once_and_the_cpu_only_alone_or_by_name():
    listed = [POCL, INTEL_CPU, RADEON, RADEON_AGAIN, ARC]
    assert devices.choose(listed, None) == [RADEON, ARC]
    assert devices.choose(listed[:2], None) == [POCL]
    assert devices.choose(listed, "rusticl-0, cpu-intel-0") == [INTEL_CPU, RADEON_AGAIN]


def test_a_card_that_cuda_times_gets_no_second_rank(host):
    host(GEFORCE, ARC)
    assert gpu_slots(["opencl"]) == (("opencl", "nvidia-0"), ("opencl", "intel-0"))
    assert gpu_slots(["opencl"], beside=["cuda"]) == (("opencl", "intel-0"),)
    assert [parse_device(one.id) for one in devices_of("opencl")] == devices_of("opencl")


@pytest.mark.parametrize(("listed", "order"), [([POCL], ["cpu", "opencl"]), ([POCL, ARC], ["opencl", "cpu"])])
def test_auto_prefers_an_opencl_gpu_to_the_host_and_the_host_to_an_opencl_cpu(host, listed, order):
    host(*listed)
    assert [one.kind for one in by_preference(map(platform_of, ["opencl", "cpu"]))] == order


def test_no_driver_is_loaded_on_a_host_without_a_gpu_nor_once_cuda_is_chosen(host, monkeypatch):
    host(ARC)
    monkeypatch.setattr(devices, "visible", lambda *_: pytest.fail("it asked the drivers"))
    assert next(by_preference(map(platform_of, ["cuda", "opencl"]))).kind == "cuda"
    monkeypatch.setattr(platform, "_GPU_FILES", ())
    assert next(by_preference(map(platform_of, ["opencl", "cpu"]))).kind == "cpu"


@pytest.mark.parametrize(("cores", "cpu_ranks"), [(2, 0), (8, 0), (8, 1)])
def test_a_device_on_the_host_has_cores_to_itself_and_lends_them_while_idle(cores, cpu_ranks):
    layout = place_ranks(tuple((n,) for n in range(cores)), (("opencl", POCL.slot),), cpu_ranks, CpuNeeds())
    groups = [layout.compiler_cpus, *(one.cpus for one in layout.placements)]
    assert all(groups) and sorted(cpu for group in groups for cpu in group) == list(range(cores))
    assert all(one.lends_cores and not one.shares_cores for one in layout.placements)
    assert layout.compilers > len(layout.compiler_cpus)


def test_devices_get_short_names_and_an_emulated_fpga_is_none(monkeypatch):
    def driver(name, kind):
        card = SimpleNamespace(type=kind, extensions="", driver_version="1", name="X", vendor_id=1, max_compute_units=8)
        return SimpleNamespace(name=name, get_devices=lambda: [card])

    drivers = [
        driver("Intel(R) FPGA Emulation Platform for OpenCL(TM)", 8),
        driver("Intel(R) OpenCL", 2),
        *[driver("Intel(R) OpenCL Graphics", 4)] * 2,
        driver("AMD Accelerated Parallel Processing", 4),
    ]
    pyopencl = SimpleNamespace(Error=OSError, device_type=SimpleNamespace(CPU=2), get_platforms=lambda: drivers)
    monkeypatch.setitem(sys.modules, "pyopencl", pyopencl)

    assert [one.slot for one in devices.installed.__wrapped__()] == ["cpu-intel-0", "intel-0", "intel-1", "amd-0"]
