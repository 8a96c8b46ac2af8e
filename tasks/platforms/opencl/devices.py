"""Lists the OpenCL devices of all vendors, and chooses those to use."""

import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

VARIABLE = "WARPTUNE_OPENCL_DEVICES"
ARCH_PREFIX, CPU_PREFIX = "OpenCL", "cpu-"
NVIDIA, AMD = 0x10DE, 0x1002
_HIDES_NVIDIA = "CUDA_VISIBLE_DEVICES"


class Listing(NamedTuple):
    """One device, as one driver offers it."""

    slot: str  # the same in all of a machine's processes, whichever other devices they see
    driver: str
    vendor: int
    name: str
    arch: str  # the driver's version, since the driver is the compiler
    units: int

    @property
    def is_cpu(self) -> bool:
        return self.slot.startswith(CPU_PREFIX)


def has_pyopencl() -> bool:
    from importlib.util import find_spec

    return find_spec("pyopencl") is not None


def visible() -> list[Listing]:
    """The devices that this process may use."""
    named = os.environ.get(VARIABLE)
    if named == "" or not has_pyopencl():
        return []
    return choose(listings(), named)


def listings() -> Collection[Listing]:
    """All devices. Only a process that uses pyopencl loads the drivers: importing Triton after PoCL's is a crash."""
    return installed() if "pyopencl" in sys.modules else _listed_by_a_child(os.environ.get(_HIDES_NVIDIA))


def choose(listed: Collection[Listing], named: str | None) -> list[Listing]:
    """The named devices. By default the GPUs, or else the CPU, each through only the first driver that offers it."""
    if named is not None:
        return [one for one in listed if one.slot in map(str.strip, named.split(","))]
    wanted = [one for one in listed if not one.is_cpu] or listed
    first: dict[int | None, str] = {}
    return [one for one in wanted if first.setdefault(None if one.is_cpu else one.vendor, one.driver) == one.driver]


@cache
def installed() -> dict[Listing, Any]:
    """Each device, with pyopencl's object for it."""
    import pyopencl as cl

    found: dict[Listing, Any] = {}
    counts: Counter[str] = Counter()
    with contextlib.suppress(cl.Error):  # no driver at all
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):  # a driver whose hardware is absent
                # Intel's CPU driver also offers an emulated FPGA, which would pass for a GPU.
                for device in () if "Emulation" in platform.name else platform.get_devices():
                    is_cpu = bool(device.type & cl.device_type.CPU)
                    driver = CPU_PREFIX * is_cpu + re.split(r"[^a-z0-9]", platform.name.lower())[0]
                    # CUDA_VISIBLE_DEVICES renumbers NVIDIA's cards, here too.
                    has_bus = "cl_nv_device_attribute_query" in device.extensions
                    place = f"{device.get_info(0x400A):x}.{device.pci_bus_id_nv:x}" if has_bus else counts[driver]
                    counts[driver] += 1
                    arch = " ".join([ARCH_PREFIX, *re.findall(r"[^\s(),]+", device.driver_version)])
                    units = (os.cpu_count() or 1) if is_cpu else device.max_compute_units  # whatever it is pinned to
                    name = " ".join(device.name.split())
                    found[Listing(f"{driver}-{place}", driver, device.vendor_id, name, arch, units)] = device
    return found


@contextlib.contextmanager
def nvidia_shown() -> Iterator[None]:
    """Ranks and compile actors have the cards hidden from CUDA, and NVIDIA's OpenCL obeys that when it starts."""
    is_hidden = os.environ.get(_HIDES_NVIDIA) == ""
    if is_hidden:
        del os.environ[_HIDES_NVIDIA]
    try:
        yield
    finally:
        if is_hidden:
            os.environ[_HIDES_NVIDIA] = ""


@cache
def _listed_by_a_child(nvidia_cards: str | None) -> list[Listing]:
    """Leaves this process free to fork. The argument is the variable that decides the answer."""
    from warptune.tasks.platforms.discovery import answer_of_script  # the child needs nothing of warptune

    answer = answer_of_script(__file__)
    return list(installed()) if answer is None else [Listing(*one) for one in answer]


if __name__ == "__main__":
    sys.stdout.write(f"\n{list(map(tuple, installed()))!r}")
