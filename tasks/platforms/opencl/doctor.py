"""`doctor`'s checks of OpenCL."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version

from warptune.tasks.core.devices import Device, devices_of
from warptune.tasks.core.platform import platform_of
from warptune.tasks.doctor import Finding, State, compile_probe, examine
from warptune.tasks.platforms.opencl import devices

_PROBE = "kernel void probe(global int* x) { *x = 1; }\n"


def check() -> Iterator[Finding]:
    yield (driver := examine("OpenCL", _driver, needed=False))
    if driver.state == State.OK:
        platform = platform_of("opencl")
        for slot, device in zip(platform.slots(), devices_of(platform.kind), strict=True):
            yield examine(f"{platform.name} {slot}", partial(_compiles, device))


def _driver() -> str:
    platform_of("opencl").require()
    unused = ", ".join(one.slot for one in devices.listings() if one not in devices.visible())
    return f"pyopencl {version('pyopencl')}" + (f"; {devices.VARIABLE} could also name {unused}" if unused else "")


def _compiles(device: Device) -> str:
    compile_probe(device.kind, device.compile_target, "probe.cl", _PROBE, "Reinstall its OpenCL driver.", apart=True)
    return device.id
