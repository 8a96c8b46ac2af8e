"""NVIDIA's GPUs."""

import os
import re
from functools import cache

from warptune.tasks.core.platform import Hardware, Lazy, Platform
from warptune.tasks.platforms.cuda.driver import libcuda
from warptune.tasks.platforms.discovery import answer_of_script

# By compute capability. A table, since kernels are also chosen and compiled on machines without the GPU.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_OTHER_SHARED_KIB = 99
_TYPICAL_SMS = {"sm_75": 40, "sm_80": 108, "sm_86": 84, "sm_89": 128, "sm_100": 148}
# Of one SM, in its quickest type of 4 bits or more, with structured sparsity where it has that.
_OPERATIONS_PER_CYCLE = {
    **dict.fromkeys((60, 61, 62, 70), 1024),
    **dict.fromkeys((72, 75), 4096),
    **dict.fromkeys((86, 89, 120, 121), 8192),
    **dict.fromkeys((80, 87, 90), 16384),
    **dict.fromkeys((100, 101, 103, 110), 65536),
}
_BYTES_PER_CYCLE = 128  # the width of an SM's L1
_MOST_GHZ = 4.0


class CudaPlatform(Platform):
    product, unit, visibility_variable = "NVIDIA GPU", "SMs", "CUDA_VISIBLE_DEVICES"
    arch_pattern, typical_arch = r"sm_[0-9]{2,3}", "sm_90"
    is_ray_gpu = runs_triton = measures_energy = True

    compiler = Lazy(f"{__package__}.compiler.resources:COMPILER")
    binding = Lazy(f"{__package__}.binding")
    open_backend = Lazy(f"{__package__}.backend:open_backend")
    check = Lazy(f"{__package__}.doctor:check")
    require = Lazy(f"{__package__}.driver.devices:require_cuda")

    def discover(self, may_initialise: bool = True) -> list[Hardware]:
        try:
            if may_initialise or libcuda.is_initialised():
                gpus = libcuda.gpus()
            else:
                gpus = _gpus_of_a_child(self.visible(), os.environ.get("CUDA_DEVICE_ORDER"))
        except OSError:
            return []
        return [(name, f"sm_{major}{minor}", units) for name, major, minor, units in gpus]

    def preload(self) -> None:
        import cupy  # noqa: F401

    def typical_units(self, arch: str) -> int:
        return _TYPICAL_SMS.get(arch, 132)

    def capability(self, arch: str) -> int:
        found = re.match(r"sm_(\d+)", arch)
        return int(found[1]) if found else 0

    def shared_bytes(self, arch: str) -> int:
        return 1024 * _SHARED_KIB.get(self.capability(arch), _OTHER_SHARED_KIB)

    def ceilings(self, arch: str) -> tuple[float, float] | None:
        operations = _OPERATIONS_PER_CYCLE.get(self.capability(arch))
        return (_MOST_GHZ * operations, _MOST_GHZ * _BYTES_PER_CYCLE) if operations else None

    def triton_target(self, arch: str) -> tuple[str, int, int]:
        return "cuda", self.capability(arch), 32


@cache
def _gpus_of_a_child(visible: str | None, order: str | None) -> list[libcuda.Gpu]:
    """Asks the driver from a child process. The arguments are the variables that decide its answer."""
    answer = answer_of_script("-S", libcuda.__file__)
    return libcuda.gpus() if answer is None else answer
