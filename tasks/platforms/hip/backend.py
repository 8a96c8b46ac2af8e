"""The back ends for an AMD GPU: device 0 of HIP_VISIBLE_DEVICES. Importing this does not import CuPy."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from warptune.tasks.core.devices import Device, devices_of
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.platform import platform_of
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.cuda.backend import CupyBackend, needs_context
from warptune.tasks.platforms.cuda.timer import RACE_MARGIN
from warptune.tasks.platforms.hip import hiprtc, rocm
from warptune.tasks.runner.device.backend import Backend, Telemetry
from warptune.tasks.spec.operation import Operation

# The largest Infinity Cache of each family. It lies behind the L2 cache, and HIP does not report it.
_INFINITY_CACHE_MIB = {"gfx94": 256, "gfx95": 256, "gfx1": 128}


def require_gpus() -> list[Device]:
    if not (gpus := devices_of("hip")):
        raise SetupError(
            "no AMD GPU was found. Check that rocminfo lists one (a container needs /dev/kfd and /dev/dri), that "
            "HIP_VISIBLE_DEVICES does not hide it, and that ROCM_PATH names ROCm 6.3 or later."
        )
    return gpus


def require_cupy() -> str:
    """CuPy's distribution and version. Raises SetupError if it is missing, or is for NVIDIA's GPUs."""
    found = [
        f"{one.name} {one.version}" for one in importlib.metadata.distributions() if "cupy" in (one.name or "").lower()
    ]
    if importlib.util.find_spec("cupy") is None or any("cuda" in one for one in found):
        instead = f", and this is {' and '.join(found)}" if found else ""
        raise SetupError(f"AMD's GPUs need CuPy's ROCm build{instead}. {rocm.INSTALL_CUPY}")
    return found[0] if found else "on the path"


def require_hiprtc(gpus: Iterable[Device]) -> str:
    for gpu in gpus:
        if not hiprtc.supports(gpu.arch):
            raise SetupError(f"{hiprtc.toolchain()} cannot compile for {gpu.arch}. Set ROCM_PATH to a later ROCm.")
    return hiprtc.toolchain()


def require_hip() -> None:
    """Raises SetupError unless this machine can tune on an AMD GPU. Opens none."""
    gpus = require_gpus()
    require_cupy()
    require_hiprtc(gpus)


class HipBackend(CupyBackend):
    """The `Backend` for kernels on an AMD GPU. It reads no clocks, temperatures or energy."""

    tool = "amd-smi"

    def __init__(self, former_bytes: int = 0) -> None:
        require_hip()
        super().__init__(*_first_gpu(), former_bytes)

    def require_room_for_programs(self) -> None:
        """There always is: these GPUs have no exclusive mode."""

    def energy_meter(self) -> NoReturn:
        raise SetupError("--objective energy needs an NVIDIA GPU. Tune this device for time.")

    def telemetry(self) -> Telemetry:
        return Telemetry()

    def warnings(self) -> list[str]:
        return []

    def _cache_bytes(self, gpu: Any) -> int:
        l2_bytes: int = self._context.cupy.cuda.runtime.getDeviceProperties(gpu.id)["l2CacheSize"]
        behind = (mib << 20 for family, mib in _INFINITY_CACHE_MIB.items() if self.device.arch.startswith(family))
        return max([l2_bytes, *behind])


class HipProgramBackend(CpuBackend):
    """For a GPU that only outside programs use: arrays stay on the host, so a program has the whole GPU."""

    race_margin = RACE_MARGIN
    fewest_samples = 1

    def __init__(self, scratch: Path, neighbours: int) -> None:
        super().__init__(scratch, neighbours)
        self.device, self.slot = _first_gpu()

    def telemetry(self) -> Telemetry:
        return Telemetry()

    def warnings(self) -> list[str]:
        return []


def open_backend(
    operations: Iterable[Operation], solvers: Iterable[str], scratch: Path, neighbours: int, former_bytes: int
) -> Backend:
    is_opened = needs_context("hip", operations, solvers)
    return HipBackend(former_bytes) if is_opened else HipProgramBackend(scratch, neighbours)


def _first_gpu() -> tuple[Device, str]:
    return require_gpus()[0], f"GPU {platform_of('hip').slots()[0]}"
