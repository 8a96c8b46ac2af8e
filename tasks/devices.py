"""The one place that names hardware, for writing results and for looking them up."""

import ctypes
import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

Kind = Literal["cpu", "cuda"]

_SM_COUNT, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute


@dataclass(frozen=True, slots=True)
class Device:
    kind: Kind
    name: str
    arch: str
    units: int  # SMs or cores

    @property
    def id(self) -> str:
        return f"{self.name} ({self.arch}, {self.units} {'SMs' if self.kind == 'cuda' else 'cores'})"


@cache
def cpu_properties() -> dict[str, str]:
    """The first processor's lines of /proc/cpuinfo."""
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}


def cpu_device() -> Device:
    properties = cpu_properties()
    name = properties.get("model name") or f"CPU {properties.get('CPU part', platform.processor())}"
    # Virtual machines give whole generations one name, so the model number is part of the architecture.
    model = "-".join(properties[key] for key in ("cpu family", "model") if key in properties)
    arch = "-".join(filter(None, (platform.machine(), model)))
    return Device("cpu", _labelled(name), arch, os.cpu_count() or 1)


def cuda_devices() -> list[Device]:
    """The GPUs that this process may use, by ordinal. Needs only the driver, and creates no context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_cuda_device(driver, ordinal) for ordinal in range(count.value)]


def visible_gpus() -> tuple[str, ...]:
    """For each of `cuda_devices`, the CUDA_VISIBLE_DEVICES that gives another process that GPU alone."""
    count, visible = len(cuda_devices()), os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(map(str, range(count))) if visible is None else tuple(map(str.strip, visible.split(",")[:count]))


def local_devices() -> list[Device]:
    """Each kind of device on this machine, GPUs first."""
    return [*dict.fromkeys(cuda_devices()), cpu_device()]


def _labelled(name: str) -> str:
    """WARPTUNE_DEVICE_LABEL tells apart hardware that has one name, such as cards with and without a power cap."""
    return " ".join([*name.split(), *os.environ.get("WARPTUNE_DEVICE_LABEL", "").split()])


def _cuda_device(driver: ctypes.CDLL, ordinal: int) -> Device:
    handle, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(handle), ordinal)
    driver.cuDeviceGetName(name, len(name), handle)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    return Device(
        "cuda", _labelled(name.value.decode()), f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}", attribute(_SM_COUNT)
    )
