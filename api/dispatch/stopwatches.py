"""Times one call: by the host's clock, or by GPU events that are read later and never waited for."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Protocol

from warptune.tasks.core.devices import cpu_device, devices_of
from warptune.tasks.core.platform import platforms

Clock = Callable[[], float]  # in seconds
TIMERS = ("auto", "cpu", "cupy", "torch")


class CallTimer(Protocol):
    """Times one call."""

    gpu: int | None  # its ordinal

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured: then nothing runs, and asking about an event would spoil it."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def read_us(self) -> float | None:
        """The call's time, or None until its work has ended."""


class HostTimer:
    """Times a call by the host's clock."""

    gpu: int | None = None

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def is_capturing(self) -> bool:
        return False

    def start(self) -> None:
        self._started = self._clock()

    def stop(self) -> None:
        self._stopped = self._clock()

    def read_us(self) -> float | None:
        return 1e6 * (self._stopped - self._started)


class CupyTimer:
    """Times a call by CUDA events on CuPy's current stream."""

    def __init__(self, cupy: Any) -> None:
        self._cuda, self._stream = cupy.cuda, cupy.cuda.get_current_stream()
        self.gpu: int | None = cupy.cuda.runtime.getDevice()

    def is_capturing(self) -> bool:
        return bool(self._stream.is_capturing())

    def start(self) -> None:
        self._start, self._end = self._cuda.Event(), self._cuda.Event()
        self._start.record(self._stream)

    def stop(self) -> None:
        self._end.record(self._stream)

    def read_us(self) -> float | None:
        return 1e3 * self._cuda.get_elapsed_time(self._start, self._end) if self._end.done else None


class TorchTimer:
    """Times a call by CUDA events on PyTorch's current stream."""

    def __init__(self, torch: Any, device: Any) -> None:
        self._cuda, self._stream = torch.cuda, torch.cuda.current_stream(device)
        self.gpu: int | None = self._stream.device.index

    def is_capturing(self) -> bool:
        return bool(self._cuda.is_current_stream_capturing())

    def start(self) -> None:
        self._start, self._end = self._cuda.Event(enable_timing=True), self._cuda.Event(enable_timing=True)
        self._start.record(self._stream)

    def stop(self) -> None:
        self._end.record(self._stream)

    def read_us(self) -> float | None:
        return 1e3 * self._start.elapsed_time(self._end) if self._end.query() else None


def timer_for(timer: str, clock: Clock, arguments: Iterable[Any]) -> CallTimer:
    """Chooses a call's timer. Only a library that the program has imported can have started GPU work."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if timer == "cupy" and cupy:
        return CupyTimer(cupy)
    if timer == "torch" and torch and torch.cuda.is_available():
        return TorchTimer(torch, None)
    # Another thread may be half-way through importing one.
    array: Any = getattr(cupy, "ndarray", ())
    tensor: Any = getattr(torch, "Tensor", ())
    for argument in arguments if timer == "auto" and (cupy or torch) else ():
        first = argument[0] if isinstance(argument, list | tuple) and argument else argument
        if isinstance(first, array):
            return CupyTimer(cupy)
        if isinstance(first, tensor) and first.is_cuda:
            return TorchTimer(torch, first.device)
    return HostTimer(clock)


def device_id(gpu: int | None) -> str:
    if gpu is None:
        return cpu_device().id
    return gpu_ids()[gpu] if gpu < len(gpu_ids()) else f"GPU {gpu}"  # PyTorch calls AMD's GPUs cuda too


@cache
def gpu_ids() -> list[str]:
    return [device.id for one in platforms() if one.arrays == "cupy" for device in devices_of(one.kind)]
