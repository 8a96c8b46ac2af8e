"""Energy per call: the board's power while a kernel runs without pause, times how long a call then takes.

NVML's counter moves only every 20 to 100 ms, so power is taken between two of its steps. The GPU is kept busy from
well before the first until after the second, with enough work queued that asking NVML never lets it go idle.
"""

import math
import statistics
import time
from collections import deque
from typing import Any, NamedTuple

from warptune.tasks.core.errors import SetupError
from warptune.tasks.platforms.cuda.context import Context
from warptune.tasks.platforms.cuda.driver.nvml import Monitor
from warptune.tasks.platforms.cuda.kernels import CompiledKernel, PythonKernel
from warptune.tasks.platforms.cuda.timer import GATE_US, Queuer, Timer
from warptune.tasks.runner.device.backend import BoundKernel, LaunchError

_SETTLE_S = 0.15  # for clocks and power to rise, and for a step of the counter that began before the work to pass
_WINDOW_S = 0.3
_STUCK_S = 1.0  # a counter that stands still for this long is of no use
_AVERAGED_S = 1.1  # since Ampere, NVML's power is the mean of the last second
_POLL_S = 0.001
_QUEUED_US = 40_000  # an answer from NVML can take several milliseconds
_QUEUEING_S = 0.002  # between two polls, at most


class _Draw(NamedTuple):
    watts: float
    work_us: float  # of one step
    other_us: float  # between two steps' work


class _Gauge:
    """The mean power over one window, from the counter's steps or, without them, from sampled power."""

    def __init__(self, monitor: Monitor, window_s: float) -> None:
        self._monitor, self._window_s = monitor, window_s
        self._began = self._polled_at = self._moved_at = time.perf_counter()
        self._joules = monitor.energy_j()
        self._first_step: tuple[float, float] | None = None  # when, and to how many joules
        self._sampled: list[tuple[float, float]] = []  # when, and how many watts

    @property
    def is_settled(self) -> bool:
        return time.perf_counter() - self._began >= _SETTLE_S

    def poll(self) -> float | None:
        """Reads the GPU, and gives the mean watts once the window is over."""
        return self._poll_power() if self._joules is None else self._poll_counter()

    def _poll_counter(self) -> float | None:
        joules, now = self._monitor.energy_j(), time.perf_counter()
        stepped_at, self._polled_at = (self._polled_at + now) / 2, now
        if joules is None or joules == self._joules:
            if joules is None or now - self._moved_at > _STUCK_S:
                self._joules = None
            return None
        self._joules, self._moved_at = joules, now
        if self._first_step is None:
            self._first_step = (stepped_at, joules) if self.is_settled else None
            return None
        seconds = stepped_at - self._first_step[0]
        return (joules - self._first_step[1]) / seconds if seconds >= self._window_s else None

    def _poll_power(self) -> float | None:
        watts, now = self._monitor.power_w(), time.perf_counter()
        if now - self._began < _AVERAGED_S:
            return None
        self._sampled.append((now, watts))
        is_over = now - self._sampled[0][0] >= self._window_s
        return statistics.fmean(watts for _, watts in self._sampled) if is_over else None


class CudaEnergyMeter:
    """The `EnergyMeter` for an NVIDIA GPU, through NVML."""

    def __init__(self, context: Context, timer: Timer, monitor: Monitor) -> None:
        self._context, self._timer, self._monitor = context, timer, monitor
        monitor.require_energy()

    def longest_s(self, step_us: float) -> float:
        return 2 * (_STUCK_S + _AVERAGED_S + _WINDOW_S) + 8 * step_us / 1e6

    def measure(self, kernel: BoundKernel, repeats: int, call_us: float, before: Queuer | None) -> float:
        assert isinstance(kernel, CompiledKernel | PythonKernel)
        try:
            with kernel.queueing(repeats) as work:
                return self._energy_uj(work, repeats * call_us, before) / repeats
        except LaunchError as error:
            if isinstance(error.__cause__, SetupError):  # the sensor failed, and the config is not to blame
                raise error.__cause__ from None
            raise

    def _energy_uj(self, work: Queuer, work_us: float, before: Queuer | None) -> float:
        before_us = 0.0 if before is None else self._timer.read(before, 1, None, GATE_US, warm_up=False)[0].device_us
        draw = self._sustain(work, before, work_us + before_us)
        # Events miss what a Python solver leaves on other streams, and `work_us` does not.
        energy_uj = draw.watts * max(draw.work_us, work_us)
        if before is None:
            return energy_uj
        # The power was a blend of the kernel's and that of restoring its arguments, which is taken out.
        return energy_uj + (draw.watts - self._sustain(before, None, before_us).watts) * draw.other_us

    def _sustain(self, work: Queuer, before: Queuer | None, step_us: float) -> _Draw:
        """Repeats `before` and `work` until the power is known. A window holds at least one such step."""
        cuda, stream = self._context.cupy.cuda, self._context.stream
        gauge = _Gauge(self._monitor, max(_WINDOW_S, step_us / 1e6))
        depth = max(2, math.ceil(_QUEUED_US / max(step_us, 100.0)))
        queued: deque[tuple[Any, Any]] = deque()
        steps, work_ms, first, last, watts = 0, 0.0, None, None, None
        while watts is None or not steps:
            until = time.perf_counter() + _QUEUEING_S
            while len(queued) < depth and time.perf_counter() < until:
                if before is not None:
                    before()
                start, end = cuda.Event(), cuda.Event()
                start.record(stream)
                work()
                end.record(stream)
                queued.append((start, end))
            watts = gauge.poll() if watts is None else watts
            while queued and queued[0][1].done:
                start, last = queued.popleft()
                if first is not None:
                    steps, work_ms = steps + 1, work_ms + cuda.get_elapsed_time(start, last)
                elif gauge.is_settled:
                    first = last
            if len(queued) == depth:
                time.sleep(_POLL_S)
        self._context.synchronize()
        return _Draw(watts, 1e3 * work_ms / steps, 1e3 * (cuda.get_elapsed_time(first, last) - work_ms) / steps)
