"""`doctor`'s checks of NVIDIA's driver, libraries and GPUs. Run as a program, it tries the first visible GPU."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from warptune.tasks.core.devices import Device, typical_gpu
from warptune.tasks.core.errors import SetupError, install_hint
from warptune.tasks.core.platform import Platform
from warptune.tasks.core.versions import NVRTC
from warptune.tasks.doctor import Finding, State, compile_probe, examine, with_remark
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices, fitting_extra, require_driver
from warptune.tasks.runner.device.backend import Backend, Comparison

_GPU_LIMIT_S = 90
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # a PCI vendor and class
_CUDA = '#include <cuda_fp16.h>\nextern "C" __global__ void probe(__half* x) { *x = __float2half(1.f); }\n'


def check() -> Iterator[Finding]:
    gpus = cuda_devices()
    yield (driver := examine("NVIDIA driver", require_driver, needed=bool(gpus) or _has_unused_card()))
    yield (runtime := examine("NVRTC", lambda: _nvrtc(gpus or [typical_gpu()]), needed=bool(gpus)))
    yield (cupy := examine("CuPy", _cupy, needed=bool(gpus)))
    if {driver.state, runtime.state, cupy.state} == {State.OK}:
        yield from check_gpus(gpus[0].platform, __name__, CudaBackend.tool)


def check_gpus(platform: Platform, module: str, tool: str) -> Iterator[Finding]:
    """Tries each GPU with `module`, a program that calls `try_backend`."""

    def check_one(slot: str) -> Finding:
        return examine(f"GPU {slot}", lambda: _gpu(module, {platform.visibility_variable: slot}, tool))

    with ThreadPoolExecutor() as pool:
        yield from pool.map(check_one, platform.slots())


def _nvrtc(gpus: list[Device]) -> str:
    for arch in dict.fromkeys(gpu.arch for gpu in gpus):
        if not nvrtc.supports(arch):
            raise SetupError(f"{nvrtc.toolchain()} cannot compile for {arch}. Hide that GPU with CUDA_VISIBLE_DEVICES.")
        compile_probe("cuda", arch, "probe.cu", _CUDA, f"Its headers may be missing. {install_hint(fitting_extra())}")
    return with_remark(nvrtc.toolchain(), NVRTC)


def _has_unused_card() -> bool:
    """Whether the machine has a GPU that nobody has hidden on purpose."""
    try:
        return "CUDA_VISIBLE_DEVICES" not in os.environ and any(
            (card / "vendor").read_text().startswith(_NVIDIA)
            and (card / "class").read_text().startswith(_DISPLAY_CONTROLLER)
            for card in Path("/sys/bus/pci/devices").glob("*")
        )
    except OSError:  # a sandbox may list the cards and refuse to describe them
        return False


def _cupy() -> str:
    found = [f"{name} {version}" for name in ("cupy", "cupy-cuda12x", "cupy-cuda13x") if (version := _version(name))]
    if len(found) > 1:
        raise SetupError(f"{' and '.join(found)} clash. Uninstall all. {install_hint(fitting_extra())}")
    if not found and importlib.util.find_spec("cupy") is None:
        raise SetupError(f"not installed; GPUs need it. {install_hint(fitting_extra())}")
    return found[0] if found else "on the path"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpu(module: str, variables: dict[str, str], tool: str) -> str:
    """Tries a GPU in a process of its own, as a rank would: a broken GPU may hang or crash it."""
    command, fix = [sys.executable, "-P", "-m", module], f"Look at it with {tool}."
    try:
        done = subprocess.run(
            command,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_GPU_LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"it ran no kernel in {_GPU_LIMIT_S} s. {fix}") from None
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise SetupError(done.stdout.strip() or f"a test kernel failed: {last_words}. {fix}")
    return done.stdout.strip()


def try_backend(make: Callable[[], Backend]) -> None:
    """Runs a kernel on the first visible GPU, and prints what it found. Exits with 1 for a fault."""
    try:
        sys.stdout.write(_probe(make()))
    except SetupError as error:
        sys.stdout.write(str(error))
        sys.exit(1)


def _probe(backend: Backend) -> str:
    zeros, ones = (backend.upload(np.full(4096, byte, np.uint8), writable=False) for byte in (0, 1))
    if backend.comparer([Comparison(zeros, zeros), Comparison(zeros, ones)])() != [1]:
        raise SetupError(
            f"a test kernel gave a wrong result. Hide this GPU with {backend.device.platform.visibility_variable}."
        )
    room = f"{backend.capacity_bytes / 1e9:.3g} GB for arrays"
    return "; ".join([backend.device.id, room, *backend.warnings()])


if __name__ == "__main__":
    try_backend(CudaBackend)
