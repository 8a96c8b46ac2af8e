"""The one place that names hardware, for writing results and for looking them up."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.platform import (
    DEFAULT_GPU,
    HOST,
    UNKNOWN,
    Platform,
    all_kinds,
    by_preference,
    find_platform,
    platform_of,
)
from warptune.tasks.core.platform import Kind as Kind

GpuSlot = tuple[Kind, str]  # one GPU of a node: its kind, and the value of that platform's visibility variable

_ID = re.compile(r"(.*) \(([^()]*), (\d{1,9}) (\w+)\)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Device:
    """A model of hardware. A solver's functions get it if they have a parameter named `device`."""

    kind: Kind  # such as "cpu" or "cuda"
    name: str
    arch: str  # such as "x86_64" or "sm_90"
    units: int  # SMs, or all of the machine's CPUs, whatever the affinity mask, since results are stored by `id`

    @property
    def platform(self) -> Platform:
        return platform_of(self.kind)

    @property
    def id(self) -> str:
        """The name by which results are stored and published."""
        return f"{self.name} ({self.arch}, {self.units} {self.platform.unit})"

    @property
    def capability(self) -> int:
        """The compute capability: 90 for sm_90, and 0 on a CPU."""
        return self.platform.capability(self.arch)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can ask for; 0 on a CPU."""
        return self.platform.shared_bytes(self.arch)

    @property
    def compile_target(self) -> str:
        """What its binaries run on: all devices of an architecture, or only the model that built them."""
        return self.arch if self.platform.cross_compiles else f"{self.name} {self.arch}"


@lru_cache(1024)
def parse_device(id: str) -> Device:
    """The reverse of `Device.id`. Another tool's bare name is taken for a typical GPU's."""
    if not (found := _ID.fullmatch(id)):
        return typical_device(DEFAULT_GPU, name=id)
    name, arch, units, unit = found.groups()
    platform = find_platform(lambda one: one.owns(arch, unit))
    return Device(platform.kind if platform else UNKNOWN, name, arch, int(units))


def is_gpu(id: str) -> bool:
    return parse_device(id).platform.is_gpu


def most_alike(ids: Iterable[str], others: Iterable[str]) -> list[str]:
    """The `ids` of a kind that `others` has. Failing that, those that are a GPU or a CPU as one of `others` is."""
    ids, others = list(ids), list(others)
    kinds, sides = {parse_device(one).kind for one in others}, set(map(_side, others))
    return [one for one in ids if parse_device(one).kind in kinds] or [one for one in ids if _side(one) in sides]


def _side(id: str) -> tuple[bool, bool]:
    return is_gpu(id), parse_device(id).platform.is_emulated


def typical_device(kind: Kind, arch: str = "", name: str = "") -> Device:
    """A stand-in for a GPU that is not here."""
    platform = platform_of(kind)
    arch = arch or platform.typical_arch
    return Device(kind, name or platform.name, arch, platform.typical_units(arch))


def typical_gpu(arch: str = "sm_90") -> Device:
    """A stand-in for a GPU of an architecture, which decides its kind."""
    platform = find_platform(lambda one: one.arch_pattern and re.fullmatch(one.arch_pattern, arch))
    if platform is None:
        raise OptionError(f"--arch must look like sm_90 or gfx942, not {arch!r}.")
    return typical_device(platform.kind, arch)


def device_label() -> str:
    return " ".join(os.environ.get("WARPTUNE_DEVICE_LABEL", "").split())


def devices_of(kind: Kind, may_initialise: bool = True) -> list[Device]:
    """This process's devices of a kind, by ordinal. WARPTUNE_DEVICE_LABEL tells apart hardware of one name."""
    label, found = device_label().split(), platform_of(kind).discover(may_initialise)
    return [Device(kind, " ".join([*name.split(), *label]), arch, units) for name, arch, units in found]


def cpu_device() -> Device:
    return devices_of(HOST)[0]


def local_devices(kinds: Iterable[Kind] = ()) -> list[Device]:
    """Each model of device on this machine, GPUs first. Initialises no driver, so that a program can still fork."""
    kinds = [one.kind for one in by_preference(map(platform_of, kinds or real_kinds(all_kinds())))]
    return list(dict.fromkeys(one for kind in kinds for one in devices_of(kind, may_initialise=False)))


def real_kinds(kinds: Iterable[Kind]) -> list[Kind]:
    return [kind for kind in kinds if not platform_of(kind).is_emulated]


def gpus_of(kinds: Collection[Kind], beside: Collection[Kind] = ()) -> list[tuple[GpuSlot, Device]]:
    """The devices that are one rank each, which all are but the host. `beside`: the run's other kinds."""
    return [
        ((kind, slot), device)
        for kind in kinds
        if kind != HOST
        for slot, device in zip(platform_of(kind).slots(), devices_of(kind), strict=False)
        if not platform_of(kind).is_taken(slot, {*kinds, *beside})
    ]


def gpu_slots(kinds: Collection[Kind], beside: Collection[Kind] = ()) -> tuple[GpuSlot, ...]:
    return tuple(slot for slot, _ in gpus_of(kinds, beside))
