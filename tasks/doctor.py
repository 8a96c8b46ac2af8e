"""Tries each thing that tuning needs of this machine."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from warptune.tasks.builder.compile import compile_once
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.devices import Device, Kind, cuda_devices, typical_gpu, visible_gpus
from warptune.tasks.core.errors import SetupError, WarptuneError, describe_exception, install_hint
from warptune.tasks.core.versions import NVRTC, TRITON, Supported
from warptune.tasks.platforms.cpu import c
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.cuda.backend import fitting_extra, require_driver
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.runner.backend import LaunchError
from warptune.tasks.triton import compiler as triton

_GPU_LIMIT_S = 90
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # a PCI vendor and class
_PLAIN_C = "#include <math.h>\ndouble probe(double x) { return sqrt(x); }\n"
_OPENMP_C = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"
_CUDA = '#include <cuda_fp16.h>\nextern "C" __global__ void probe(__half* x) { *x = __float2half(1.f); }\n'


class State(StrEnum):
    OK = "ok"
    ABSENT = "absent"  # and this machine can tune without it
    FAULT = "fault"


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    state: State
    detail: str  # what was found; unless ok, the fix too


def examine(check: str, probe: Callable[[], str], *, needed: bool = True) -> Finding:
    try:
        return Finding(check, State.OK, probe())
    except (WarptuneError, OSError) as error:
        return Finding(check, State.FAULT if needed else State.ABSENT, describe_exception(error))


def check_machine() -> list[Finding]:
    gpus = cuda_devices()
    findings = [examine("temporary folder", _temporary_folder), examine("binary cache", _binary_cache)]
    findings.append(compiler := examine("C compiler", _c_compiler, needed=not gpus))
    if compiler.state == State.OK:
        findings.append(examine("OpenMP", _openmp, needed=False))
    findings += [
        driver := examine("NVIDIA driver", require_driver, needed=bool(gpus) or _has_unused_card()),
        runtime := examine("NVRTC", lambda: _nvrtc(gpus or [typical_gpu()]), needed=bool(gpus)),
        cupy := examine("CuPy", _cupy, needed=bool(gpus)),
        examine("Triton", _triton, needed=False),
    ]
    if {driver.state, runtime.state, cupy.state} == {State.OK}:
        with ThreadPoolExecutor() as pool:
            findings += pool.map(lambda gpu: examine(f"GPU {gpu}", lambda: _gpu(gpu)), visible_gpus())
    return findings


def _temporary_folder() -> str:
    folder = tempfile.gettempdir()
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise SetupError(f"{folder} is mounted noexec. Point TMPDIR at another disk.")
    return folder


def _binary_cache() -> str:
    folder = BinaryCache.from_environment().folder
    try:
        require_writable(folder)
    except OSError as error:
        raise SetupError(
            f"cannot write to {folder} ({error.strerror}), so every run compiles afresh. Set WARPTUNE_CACHE_DIR."
        ) from None
    return str(folder)


def require_writable(folder: Path) -> Path:
    """Tries the folder, or else the one in which it would be made, and returns that. Leaves nothing behind."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    with tempfile.NamedTemporaryFile(dir=existing, prefix=".", suffix=".tmp", buffering=0) as file:
        file.write(b"probe")
    return existing


def _c_compiler() -> str:
    toolchain = c.toolchain()
    _load(_compiled("cpu", "", _PLAIN_C, "Install the C library's headers (on Debian: apt install libc6-dev)."))
    return toolchain


def _openmp() -> str:
    _load(_compiled("cpu", "", _OPENMP_C, "Threaded C solvers need it: use gcc, or install libomp-dev for clang."))
    return "compiles and loads"


def _load(library: bytes) -> None:
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        try:
            CpuBackend(Path(folder)).load(library)
        except LaunchError as error:
            raise SetupError(f"what it builds does not load: {error}. Check CC and LD_LIBRARY_PATH.") from None


def _nvrtc(gpus: list[Device]) -> str:
    for arch in dict.fromkeys(gpu.arch for gpu in gpus):
        if not nvrtc.supports(arch):
            raise SetupError(f"{nvrtc.toolchain()} cannot compile for {arch}. Hide that GPU with CUDA_VISIBLE_DEVICES.")
        _compiled("cuda", arch, _CUDA, f"Its headers may be missing. {install_hint(fitting_extra())}")
    return with_remark(nvrtc.toolchain(), NVRTC)


def _compiled(kind: Kind, target: str, source: str, fix: str) -> bytes:
    name = "probe.cu" if kind == "cuda" else "probe.c"
    tree = SourceTree(name, ((name, source.encode()),))
    compiled = compile_once(CompileJob(kind=kind, target=target, toolchain="", tree=tree, entries=("probe",)))
    if compiled.binary is None:
        lines = compiled.log.splitlines()
        raise SetupError(f"a small test does not compile: {next((x for x in lines if 'error' in x), lines[0])}\n{fix}")
    return compiled.binary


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


def _triton() -> str:
    if importlib.util.find_spec("triton") is None:
        raise SetupError(f"not installed; only wt.Triton needs it. {triton.INSTALL_HINT}")
    return with_remark(triton.toolchain(), TRITON)


def with_remark(detail: str, library: Supported) -> str:
    """Says so if the library's version is in use only because it passed its self-test."""
    return f"{detail}; {library.remark}" if library.admitted else detail


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpu(slot: str) -> str:
    """In a process of its own, as a rank would: a broken GPU may hang or crash it."""
    command, fix = [sys.executable, "-P", "-m", f"{__package__}.platforms.cuda.probe"], "Look at it with nvidia-smi."
    try:
        done = subprocess.run(
            command,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": slot},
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
