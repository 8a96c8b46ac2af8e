"""NVML for the simulated GPU: an energy counter that moves in steps, and power averaged over a second."""

import bisect
import sys
from types import SimpleNamespace

import numpy as np

from warptune.tasks.backends import cuda_energy

IDLE_W, OTHER_W = 70.0, 600.0  # the second for copies and the like
ANSWER_US = 3000.0


class NvmlError(Exception):
    pass


class Board:
    """A kernel sets `watts` when it runs."""

    def __init__(self, gpu, period_s=0.1):
        self.gpu, self.period_us, self.watts = gpu, period_s * 1e6, OTHER_W
        self.counter, self.has_power = "moving", True  # or "stuck", or "missing"
        self._moments_us, self._spent_uj = [0.0], [0.0]  # above idle
        self._execute, gpu.execute = gpu.execute, self._run

    def install(self, set_attribute=setattr, set_item=dict.__setitem__):
        def sleep(seconds):
            self.gpu.now_us += 1e6 * seconds

        set_attribute(cuda_energy, "time", SimpleNamespace(perf_counter=lambda: self.gpu.now_us / 1e6, sleep=sleep))
        pynvml = SimpleNamespace(
            NVMLError=NvmlError,
            NVML_CLOCK_SM=1,
            NVML_TEMPERATURE_GPU=0,
            nvmlInit=lambda: None,
            nvmlDeviceGetHandleByPciBusId=lambda bus: "handle",
            nvmlDeviceGetTotalEnergyConsumption=self._millijoules,
            nvmlDeviceGetPowerUsage=self._milliwatts,
        )
        set_item(sys.modules, "pynvml", pynvml)
        return self

    def _run(self, stream, name, work):
        def metered():
            self.watts = IDLE_W if name in ("event", "gate") else OTHER_W
            durations_us.append(work())
            return durations_us[0]

        durations_us = []
        self._execute(stream, name, metered)
        for duration_us in durations_us:
            self._moments_us += [stream.idle_at_us - duration_us, stream.idle_at_us]
            self._spent_uj += [self._spent_uj[-1], self._spent_uj[-1] + (self.watts - IDLE_W) * duration_us]

    def _energy_uj(self, at_us):
        at = bisect.bisect(self._moments_us, at_us)
        near = slice(max(at - 1, 0), at + 1)
        return IDLE_W * at_us + np.interp(at_us, self._moments_us[near], self._spent_uj[near])

    def _last_step_us(self, is_supported):
        if not is_supported:
            raise NvmlError("Not Supported")
        self.gpu.now_us += ANSWER_US
        return self.gpu.now_us // self.period_us * self.period_us

    def _millijoules(self, handle):
        at_us = self._last_step_us(self.counter != "missing")
        return 10**12 + int(self._energy_uj(at_us) / 1e3) * (self.counter == "moving")

    def _milliwatts(self, handle):
        at_us = self._last_step_us(self.has_power)
        return int((self._energy_uj(at_us) - self._energy_uj(at_us - 1e6)) / 1e3)
