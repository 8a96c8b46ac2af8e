"""Stub GPUs, on which the real CuPy, NVRTC, cuda.bindings and pynvml run. For Linux on x86-64.

    gpu = stub_gpu.install(monkeypatch, gpus=2)    # in this process and its children; gives the `machine.Machine`
    project.environment = stub_gpu.environment(tmp_path, gpus=2)    # in other processes only
    tests/support/stub_gpu/run --gpus 2 warptune tune gemm

The driver, cuBLAS and NVML are Python. A launch runs the kernel's source on the CPU, through cuda_on_cpu.h. Data
changes as soon as work is queued, so a missing wait between streams gives no wrong value. Time is simulated for each
stream, and says nothing of a real GPU's.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / f"warptune-stub-gpu-{os.getuid()}"  # everything in it is named by its content
_MOST_GPUS = 8  # in one process: CuPy sizes its tables once
NAMES = {"sm_90": "Stub GPU", "sm_80": "Older stub GPU"}


@dataclasses.dataclass
class Settings:
    gpus: int = 1
    archs: str = "sm_90"  # of each GPU, with commas between. The last is that of all further ones
    sms: int = 2
    memory_mb: int = 64
    driver: int = 13_000  # as cuDriverGetVersion writes it
    exclusive: bool = False  # only one process at a time gets a context on a GPU
    linger_s: float = 0.0  # of real time, for which an exclusive GPU still refuses after its process has ended
    seed: int = 0
    jitter_us: float = 0.0  # the mean of what is added to each call's host time
    stall_us: float = 0.0  # what is added to a share of the calls
    stall_share: float = 0.02
    real_host: bool = False  # the real time between calls counts too, so times vary from run to run
    taught: str = ""  # a Python file whose functions stand for the kernels of their names. See `Machine.teach`


def environment(folder, **settings):
    """The variables that give a Python process stub GPUs. Processes that share `folder` share the GPUs."""
    from support.stub_gpu import libraries

    def ahead(name, *paths):
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))

    return {
        "STUB_GPU": json.dumps(dataclasses.asdict(Settings(**settings))),
        "STUB_GPU_FOLDER": str(folder),
        "STUB_GPU_TESTS": str(HERE.parents[1]),
        "LD_LIBRARY_PATH": ahead("LD_LIBRARY_PATH", libraries.build()),
        "PYTHONPATH": ahead("PYTHONPATH", HERE / "site", HERE.parents[1]),
        "CUPY_CACHE_DIR": str(CACHE / "cupy"),
        "CUPY_ACCELERATORS": "",  # CUB's kernels come prebuilt, with no source
    }


def initialised(folder):
    """The ids of the processes that have called cuInit, or anything that does."""
    return {int(path.suffix[1:]) for path in Path(folder).glob("cuInit.*")}


def device(arch="sm_90", sms=Settings.sms):
    from warptune.tasks.core.devices import Device

    return Device("cuda", name_of(arch), arch, sms)


def name_of(arch):
    return NAMES.get(arch, f"Stub {arch}")


def install(monkeypatch, **settings):
    """Gives this process new stub GPUs until the test ends. Skips the test where a real driver would be replaced.

    CuPy remembers each ordinal's arch for as long as the process lives, so here keep to sm_90, sm_90, sm_80.
    """
    import pytest

    from support.stub_gpu import hooks
    from support.stub_gpu.machine import Machine
    from warptune.tasks.platforms.cuda import binding as gpu
    from warptune.tasks.platforms.cuda import context, platform

    if not importlib.util.find_spec("cupy"):
        pytest.skip("CuPy is not installed")
    if hooks.has_real_driver():
        pytest.skip("one process cannot have both NVIDIA's driver and the stub")
    folder = tempfile.TemporaryDirectory(prefix="stub-gpu-")
    monkeypatch.setattr(hooks, "folder", folder)  # which is removed with its last reference
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in environment(folder.name, **settings).items():
        monkeypatch.setenv(name, value)
    hooks.install()
    hooks.connect()
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setattr(hooks, "machine", Machine(Settings(gpus=_MOST_GPUS), scratch))
        _reset_cupy()
    hooks.machine = Machine(Settings(**settings), folder.name)
    for module, name in [(gpu, "_module"), (platform, "_gpus_of_a_child")]:
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    monkeypatch.setattr(context, "compile_helpers", _cached(context.compile_helpers))
    hooks.simulate_time(monkeypatch.setattr)
    return hooks.machine


def _reset_cupy():
    import cupy

    cupy._default_memory_pool = cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(cupy._default_memory_pool.malloc)
    with contextlib.suppress(RuntimeError):
        cupy.cuda.Module().load(b"only sizes the table of contexts")
    for ordinal in range(_MOST_GPUS):
        with cupy.cuda.Device(ordinal):
            cupy.cuda.Stream.null.use()


_cached = functools.cache(functools.cache)
