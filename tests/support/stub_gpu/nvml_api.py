"""NVML: an energy counter that moves in steps, and power averaged over a second. Both see this process's work only."""

import ctypes
import struct
from ctypes import c_int, c_uint

from support.stub_gpu.cuda_api import put, put_text
from support.stub_gpu.machine import CYCLES_PER_US, require

ANSWER_US = 3000.0
_INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _INSUFFICIENT_SIZE, _DRIVER_NOT_LOADED = 2, 3, 6, 7, 9


def nvmlInitWithFlags(m):
    require(m.gpus, _DRIVER_NOT_LOADED)


def nvmlShutdown(m):
    pass


nvmlInit_v2 = nvmlInitWithFlags


def nvmlSystemGetDriverVersion(m, out):
    put_text(out, "580.00.00" if m.settings.driver >= 13_000 else "570.00.00")


def nvmlSystemGetCudaDriverVersion_v2(m, out):
    put(out, m.settings.driver, c_int)


nvmlSystemGetCudaDriverVersion = nvmlSystemGetCudaDriverVersion_v2


def nvmlDeviceGetCount_v2(m, out):
    put(out, len(m.gpus), c_uint)


def nvmlDeviceGetHandleByIndex_v2(m, index: c_int, out):
    require(index < len(m.gpus), _INVALID_ARGUMENT)
    put(out, index + 1)


def nvmlDeviceGetHandleByUUID(m, text, out):
    require(found := [gpu for gpu in m.gpus if ctypes.string_at(text).decode() in (gpu.uuid, gpu.bus_id)], _NOT_FOUND)
    put(out, found[0].index + 1)


nvmlDeviceGetHandleByPciBusId_v2 = nvmlDeviceGetHandleByUUID


def nvmlDeviceGetName(m, handle, out):
    put_text(out, m.gpus[handle - 1].name)


def nvmlDeviceGetUUID(m, handle, out):
    put_text(out, m.gpus[handle - 1].uuid)


def nvmlDeviceGetCudaComputeCapability(m, handle, major, minor):
    put(major, int(m.gpus[handle - 1].arch[3:-1]), c_int)
    put(minor, int(m.gpus[handle - 1].arch[-1]), c_int)


def nvmlDeviceGetComputeMode(m, handle, out):
    put(out, 3 * m.settings.exclusive, c_int)


def nvmlDeviceGetClockInfo(m, handle, kind: c_int, out):
    put(out, CYCLES_PER_US, c_uint)


def nvmlDeviceGetTemperature(m, handle, sensor: c_int, out):
    put(out, 50, c_uint)


def nvmlDeviceGetCurrentClocksEventReasons(m, handle, out):
    put(out, m.throttle_bits)


def nvmlDeviceGetComputeRunningProcesses_v3(m, handle, count, out):
    pids, room = m.processes(m.gpus[handle - 1]), c_uint.from_address(count).value
    put(count, len(pids), c_uint)
    require(len(pids) <= room, _INSUFFICIENT_SIZE)
    for n, pid in enumerate(pids):
        ctypes.memmove(out + 24 * n, struct.pack("IQII", pid, 0, 0, 0), 24)


def nvmlDeviceGetGraphicsRunningProcesses_v3(m, handle, count):
    put(count, 0, c_uint)


def _last_step_us(m, is_supported):
    require(is_supported, _NOT_SUPPORTED)
    m.now_us += ANSWER_US
    return m.now_us // m.energy_period_us * m.energy_period_us


def nvmlDeviceGetTotalEnergyConsumption(m, handle, out):
    at_us = _last_step_us(m, m.energy_counter != "missing")
    put(out, 10**12 + int(m.gpus[handle - 1].energy_uj(at_us) / 1e3) * (m.energy_counter == "moving"))


def nvmlDeviceGetPowerUsage(m, handle, out):
    gpu, at_us = m.gpus[handle - 1], _last_step_us(m, m.has_power)
    put(out, int((gpu.energy_uj(at_us) - gpu.energy_uj(at_us - 1e6)) / 1e3), c_uint)
