"""`doctor`'s checks of ROCm and of AMD's GPUs. Run as a program, it tries the first visible GPU."""

from collections.abc import Iterator

from warptune.tasks.core.devices import Device, devices_of, typical_device
from warptune.tasks.doctor import Finding, State, compile_probe, examine
from warptune.tasks.platforms.cuda.doctor import check_gpus, try_backend
from warptune.tasks.platforms.hip import rocm
from warptune.tasks.platforms.hip.backend import HipBackend, require_cupy, require_gpus, require_hiprtc

_HIP = '#include <hip/hip_fp16.h>\nextern "C" __global__ void probe(__half* x) { *x = __float2half(1.f); }\n'


def check() -> Iterator[Finding]:
    if not (rocm.is_expected() and rocm.library_path("amdhip64")):
        return
    gpus = devices_of("hip")
    needed = bool(gpus) and not devices_of("cuda")  # beside NVIDIA's, it is most likely the CPU's own graphics
    findings = [
        examine("AMD driver", lambda: ", ".join(dict.fromkeys(gpu.arch for gpu in require_gpus())), needed=False),
        examine("hiprtc", lambda: _hiprtc(gpus or [typical_device("hip")]), needed=needed),
        examine("CuPy for ROCm", require_cupy, needed=needed),
    ]
    yield from findings
    if all(finding.state == State.OK for finding in findings):
        yield from check_gpus(gpus[0].platform, __name__, HipBackend.tool)


def _hiprtc(gpus: list[Device]) -> str:
    toolchain = require_hiprtc(gpus)
    for arch in dict.fromkeys(gpu.arch for gpu in gpus):
        compile_probe("hip", arch, "probe.hip", _HIP, "Set ROCM_PATH to a whole ROCm, 6.3 or later.")
    return toolchain


if __name__ == "__main__":
    try_backend(HipBackend)
