import sys
from types import SimpleNamespace

import pytest

from warptune.tasks.platforms.cuda.driver import nvml
from warptune.tasks.runner.device.backend import Telemetry

BUS = "0000:3B:00.0"


class NvmlError(Exception):
    pass


def refuse(*_):
    raise NvmlError("Not Supported")


def processes(*pids):
    return lambda handle: [SimpleNamespace(pid=pid) for pid in pids]


@pytest.fixture
def pynvml(monkeypatch):
    """Has nothing that changes a card, and no way to find one by its ordinal."""
    fake = SimpleNamespace(
        NVMLError=NvmlError,
        NVML_CLOCK_SM=1,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByPciBusId={BUS: "handle"}.__getitem__,
        nvmlDeviceGetClockInfo=lambda handle, clock: {("handle", 1): 1980}[handle, clock],
        nvmlDeviceGetTemperatureV=refuse,
        nvmlDeviceGetTemperature=lambda handle, sensor: 41,
        nvmlDeviceGetCurrentClocksEventReasons=lambda handle: 0,
        nvmlDeviceGetComputeRunningProcesses=processes(4242),
        nvmlDeviceGetGraphicsRunningProcesses=processes(),
    )
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    return fake


@pytest.mark.parametrize(
    ("bits", "throttle"), [(0x103, ()), (0x05, ("power cap",)), (0x68, ("hardware slowdown", "thermal"))]
)
def test_only_reasons_that_slow_a_kernel_count(pynvml, bits, throttle):
    pynvml.nvmlDeviceGetCurrentClocksEventReasons = lambda handle: bits
    assert nvml.Monitor(BUS).telemetry() == Telemetry(1980, 41, throttle)


def test_readings_are_kept_for_a_moment(pynvml, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr(nvml, "time", clock)
    monitor = nvml.Monitor(BUS)
    monitor.telemetry()
    pynvml.nvmlDeviceGetClockInfo = refuse
    assert monitor.telemetry().clock_mhz == 1980
    clock.monotonic = lambda: 100.1
    assert monitor.telemetry() == Telemetry(None, 41)


@pytest.mark.parametrize("broken", ["package", "nvmlInit", "nvmlDeviceGetHandleByPciBusId"])
def test_absent_nvml_costs_only_the_telemetry(pynvml, monkeypatch, broken):
    monkeypatch.setitem(sys.modules, "pynvml", None) if broken == "package" else setattr(pynvml, broken, refuse)
    monitor = nvml.Monitor(BUS)
    assert (monitor.telemetry(), monitor.warnings(), monitor.warnings()) == (Telemetry(), [], [])


@pytest.mark.parametrize(
    ("computing", "drawing", "start"),
    [((), (), ""), ((7,), (7,), ""), ((1, 1), (), "another process is"), ((7, 8), (8, 9), "2 other processes are")],
)
def test_other_processes_are_counted_once_they_last(pynvml, computing, drawing, start):
    pynvml.nvmlDeviceGetComputeRunningProcesses = processes(*computing)
    pynvml.nvmlDeviceGetGraphicsRunningProcesses = processes(*drawing)
    monitor = nvml.Monitor(BUS)
    assert monitor.warnings() == []
    assert [warning.partition(" using")[0] for warning in monitor.warnings()] == [start] * bool(start)
