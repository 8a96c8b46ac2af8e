"""The one place that names hardware, for writing results and for looking them up."""

import contextlib
import os
import platform
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from warptune.tasks.platforms.cuda.driver import libcuda

Kind = Literal["cpu", "cuda"]

# By compute capability. A table, since kernels are also chosen and compiled on machines without the GPU.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_OTHER_SHARED_KIB = 99
_TYPICAL_SMS = {"sm_75": 40, "sm_80": 108, "sm_86": 84, "sm_89": 128, "sm_100": 148}
_ID = re.compile(r"(.*) \(([^ ]*), (\d{1,9}) (SMs|cores)\)")


@dataclass(frozen=True, slots=True)
class Device:
    """A kind of hardware. A solver's functions get it if they have a parameter named `device`."""

    kind: Kind
    name: str
    arch: str
    units: int  # SMs, or all of the machine's CPUs: an affinity mask must not change the id that results go by

    @property
    def id(self) -> str:
        return f"{self.name} ({self.arch}, {self.units} {'SMs' if self.kind == 'cuda' else 'cores'})"

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 on a CPU."""
        found = re.match(r"sm_(\d+)", self.arch)
        return int(found[1]) if found else 0

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can ask for; 0 on a CPU."""
        return 1024 * _SHARED_KIB.get(self.capability, _OTHER_SHARED_KIB) if self.kind == "cuda" else 0


def typical_gpu(arch: str = "sm_90") -> Device:
    """Stands in for a GPU that is not here."""
    return Device("cuda", "GPU", arch, _TYPICAL_SMS.get(arch, 132))


def device_of(id: str) -> Device | None:
    """The reverse of `Device.id`. None for another tool's name."""
    found = _ID.fullmatch(id)
    return Device("cuda" if found[4] == "SMs" else "cpu", found[1], found[2], int(found[3])) if found else None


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
    """The GPUs that this process may use, by ordinal. Initialises the driver, but creates no context."""
    try:
        return [_cuda_device(*gpu) for gpu in libcuda.gpus()]
    except OSError:
        return []


def visible_gpus() -> tuple[str, ...]:
    """For each of `cuda_devices`, the CUDA_VISIBLE_DEVICES that gives another process that GPU alone."""
    count, visible = len(cuda_devices()), os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(map(str, range(count))) if visible is None else tuple(map(str.strip, visible.split(",")[:count]))


def local_devices() -> list[Device]:
    """Each kind of device on this machine, GPUs first.

    Leaves CUDA uninitialised, so that a user's program can still fork, or change CUDA_VISIBLE_DEVICES.
    """
    try:
        if libcuda.is_initialised():
            gpus = libcuda.gpus()
        else:
            gpus = _gpus_of_a_child(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
    except OSError:
        gpus = []
    return [*(_cuda_device(*gpu) for gpu in dict.fromkeys(gpus)), cpu_device()]


def _labelled(name: str) -> str:
    """WARPTUNE_DEVICE_LABEL tells apart hardware that has one name, such as cards with and without a power cap."""
    return " ".join([*name.split(), *os.environ.get("WARPTUNE_DEVICE_LABEL", "").split()])


def _cuda_device(name: str, major: int, minor: int, units: int) -> Device:
    return Device("cuda", _labelled(name), f"sm_{major}{minor}", units)


@cache
def _gpus_of_a_child(visible: str | None, order: str | None) -> list[libcuda.Gpu]:
    """The arguments are the variables that decide the answer. They reach the child in its environment."""
    import ast
    import subprocess

    # In a frozen or embedding program, `sys.executable` is that program.
    if re.match("python|pypy", Path(sys.executable or "").name):
        with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError, SyntaxError):
            command = [sys.executable, "-S", "-P", libcuda.__file__]
            child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60)
            return list(ast.literal_eval(child.stdout.rpartition(b"\n")[2].decode()))
    return libcuda.gpus()
