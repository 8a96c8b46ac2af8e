"""Drivers, cards and modes other than the usual one, on the stub GPU."""

from types import SimpleNamespace

import pytest

from support import stub_gpu
from warptune.tasks.core.errors import SetupError
from warptune.tasks.platforms.cuda import backend
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.platforms.cuda.driver import devices, nvml


@pytest.mark.parametrize(
    ("driver", "version", "arch", "message"),
    [
        (13_000, (13, 5), "sm_90", None),
        (13_000, (12, 8), "sm_70", None),
        (12_020, (12, 9), "sm_90", None),
        (12_080, (13, 0), "sm_90", r"supports CUDA 12\.8.*warptune\[cuda12\]"),
        (13_000, (13, 0), "sm_70", r"cannot compile for .*sm_70.*warptune\[cuda12\]"),
        (13_000, (12, 4), "sm_90", r"too old.*nvidia-cuda-nvrtc-cu12>=12\.8"),
        (11_080, (12, 8), "sm_80", r"supports CUDA 11\.8.*525"),
    ],
)
def test_drivers_floor_follows_the_compiler(monkeypatch, driver, version, arch, message):
    stub_gpu.install(monkeypatch, driver=driver, archs=arch)
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    monkeypatch.setattr(nvrtc, "supports", lambda arch: arch != "sm_70" or version < (13, 0))
    if message is None:
        assert devices.require_cuda() is None
    else:
        with pytest.raises(SetupError, match=message):
            devices.require_cuda()


@pytest.mark.parametrize("is_freed", [True, False])
def test_replacement_waits_for_its_predecessors_memory(monkeypatch, is_freed):
    gpu = stub_gpu.install(monkeypatch)
    whole, pauses = backend.CudaBackend().capacity_bytes, []
    gpu.gpus[0].free_bytes -= (held := 40 << 20)

    def sleep(seconds):
        pauses.append(seconds)
        gpu.gpus[0].free_bytes += held * (is_freed and len(pauses) == 5)

    monkeypatch.setattr(backend, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: sum(pauses)))
    assert backend.CudaBackend(whole).capacity_bytes == pytest.approx(
        whole if is_freed else whole - 0.8 * held, rel=0.01
    )
    assert sum(pauses) == pytest.approx(0.25 if is_freed else 20, abs=0.1)


@pytest.mark.parametrize(("in_ours", "is_warned"), [(1, False), (2, True)])
def test_mig_instance_ignores_other_tenants_and_has_no_energy(monkeypatch, in_ours, is_warned):
    import pynvml

    (card,) = stub_gpu.install(monkeypatch).gpus
    devices.require_cuda()
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda handle: [1, 1])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {card.uuid.replace("GPU", "MIG"): "ours"}.__getitem__)
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetComputeRunningProcesses",
        lambda handle: [SimpleNamespace(pid=pid) for pid in range(in_ours if handle == "ours" else 7)],
    )
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda handle: [])
    monitor = nvml.Monitor(card.bus_id)

    assert bool(monitor.warnings() + monitor.warnings()) == is_warned
    assert monitor.telemetry().clock_mhz
    with pytest.raises(SetupError, match="MIG instance"):
        monitor.require_energy()
