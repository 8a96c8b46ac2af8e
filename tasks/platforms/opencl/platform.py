"""OpenCL's devices. Nothing here imports pyopencl until one of them is asked for."""

import os
from collections.abc import Collection

from warptune.tasks.core.errors import SetupError, install_hint
from warptune.tasks.core.platform import Hardware, Kind, Lazy, Platform
from warptune.tasks.platforms.opencl import devices

_NATIVE_KINDS = {devices.NVIDIA: "cuda", devices.AMD: "hip"}
_GPU_FILES = ("/dev/dri", "/dev/kfd", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0", "/dev/kgsl-3d0")
_LEAST_LOCAL_BYTES = 32 << 10  # that the standard promises


class OpenClPlatform(Platform):
    name = product = "OpenCL device"
    noun, unit, arrays, typical_arch = "an OpenCL device", "CUs", "pyopencl", devices.ARCH_PREFIX
    visibility_variable = devices.VARIABLE
    cross_compiles = is_in_lookups = False
    finalists, finalist_margin, slow_rank_factor = 8, 1.3, 2.0  # as for the CPU, which it may be

    compiler = Lazy(f"{__package__}.compiler:COMPILER")
    binding = Lazy(f"{__package__}.binding")
    open_backend = Lazy(f"{__package__}.backend:open_backend")
    check = Lazy(f"{__package__}.doctor:check")

    def discover(self, may_initialise: bool = True) -> list[Hardware]:
        return [(one.name, one.arch, one.units) for one in devices.visible()]

    def require(self) -> None:
        if not devices.has_pyopencl():
            raise SetupError(f"OpenCL needs pyopencl, which is not installed. {install_hint('opencl')}")
        if devices.visible():
            return
        if names := ", ".join(one.slot for one in devices.listings()):
            raise SetupError(f"{devices.VARIABLE} names no OpenCL device. Unset it, or choose from {names}.")
        raise SetupError(
            "no OpenCL device was found. Install your GPU's OpenCL driver, or PoCL for the CPU "
            "(on Debian: apt install pocl-opencl-icd)."
        )

    def preload(self) -> None:
        import pyopencl  # noqa: F401

    def slots(self) -> list[str]:
        return [one.slot for one in devices.visible()]

    def is_last_resort(self) -> bool:
        # Without a GPU's file there is none, and no driver need be loaded to learn that.
        return not any(map(os.path.exists, _GPU_FILES)) or all(one.is_cpu for one in devices.visible())

    def uses_host_cores(self, slot: str) -> bool:
        return slot.startswith(devices.CPU_PREFIX)

    def is_taken(self, slot: str, kinds: Collection[Kind]) -> bool:
        return any(_NATIVE_KINDS.get(one.vendor) in kinds for one in devices.visible() if one.slot == slot)

    def owns(self, arch: str, unit: str) -> bool:
        return unit == self.unit and arch.startswith(devices.ARCH_PREFIX)

    def shared_bytes(self, arch: str) -> int:
        return _LEAST_LOCAL_BYTES
