"""This machine's NVIDIA GPUs, and whether its driver and libraries can tune on them."""

import ctypes
import importlib.util
import os

from warptune.tasks.core.devices import Device, devices_of
from warptune.tasks.core.errors import SetupError, install_hint
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.platforms.cuda.driver import libcuda

_OLDEST_CUDA = 12
_OLDEST_GPU_OF_CUDA_13 = 75


def cuda_devices() -> list[Device]:
    """The GPUs that this process may use, by ordinal. Initialises the driver, but creates no context."""
    return devices_of("cuda")


def require_cuda() -> None:
    """Raises SetupError unless this machine can run CUDA solvers. Creates no context."""
    supported, gpus, extra = require_driver(), cuda_devices(), fitting_extra()
    if importlib.util.find_spec("cupy") is None:
        raise SetupError(
            f"this machine has a GPU ({gpus[0].name}), but the `{extra}` extra is missing. {install_hint(extra)}"
        )
    try:
        major, _ = nvrtc.version()
    except SetupError:
        raise SetupError(f"CUDA solvers need NVRTC, which is missing. {install_hint(extra)}") from None
    toolchain = nvrtc.toolchain()
    switch = f"Uninstall CuPy and use the `{extra}` extra. {install_hint(extra)}"
    if driver_version() // 1000 < major:  # a cubin loads on any driver of its compiler's major version, or a later one
        raise SetupError(
            f"the NVIDIA driver supports {supported}, and {toolchain} needs CUDA {major}.0 "
            f"(driver 580 or later for 13.0). {switch}"
        )
    for gpu in gpus:
        if not nvrtc.supports(gpu.arch):
            other = "Choose another GPU with CUDA_VISIBLE_DEVICES."
            fix = switch if extra == "cuda12" and major > 12 else other
            raise SetupError(f"{toolchain} cannot compile for the {gpu.name} ({gpu.arch}). {fix}")


def require_driver() -> str:
    """The version of CUDA that the driver supports. Raises SetupError if it is absent or too old."""
    if not cuda_devices():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise SetupError(
            f"no NVIDIA driver or GPU was found{'' if visible is None else f' with CUDA_VISIBLE_DEVICES={visible!r}'}. "
            "Check that nvidia-smi lists one (a container needs --gpus all)."
        )
    version = driver_version()
    supported = f"CUDA {version // 1000}.{version % 1000 // 10}"
    if version // 1000 < _OLDEST_CUDA:
        raise SetupError(
            f"the NVIDIA driver supports {supported}, and warptune needs 12.0. Install driver 525 or later."
        )
    return supported


def fitting_extra() -> str:
    """`cuda12` if this machine's driver or one of its GPUs is too old for CUDA 13, and otherwise `cuda`."""
    gpus = cuda_devices()
    is_old = gpus and (driver_version() < 13_000 or any(gpu.capability < _OLDEST_GPU_OF_CUDA_13 for gpu in gpus))
    return "cuda12" if is_old else "cuda"


def driver_version() -> int:
    """The driver's version of CUDA, as 13,000 for 13.0."""
    version = ctypes.c_int()
    libcuda.library().cuDriverGetVersion(ctypes.byref(version))
    return version.value


def gpu_slot() -> str:
    return f"GPU {os.environ.get('CUDA_VISIBLE_DEVICES', '0').split(',')[0].strip()}"
