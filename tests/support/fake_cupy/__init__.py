"""A strict stand-in for the part of CuPy that warptune uses, so that the CUDA back end's logic runs with no GPU.

Data changes as soon as work is queued; only time is simulated. It shows nothing about a real driver.
"""

import importlib.machinery
import sys
import types

from support.fake_cupy.api import make_api
from support.fake_cupy.gpu import Gpu
from warptune.tasks.backends import cuda, cuda_context, cuda_timer
from warptune.tasks.devices import Device

DEVICE = Device("cuda", "Simulated GPU", "sm_90", 2)

_helpers = {}


def install(monkeypatch):
    """Makes `CudaBackend()` find a simulated GPU, which is returned."""
    gpu = Gpu()
    cupy = make_api(gpu)
    cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(cuda, "cuda_devices", lambda: [DEVICE])
    monkeypatch.setattr(cuda, "driver_version", lambda: 13_000)
    if not _helpers:
        _helpers[DEVICE.arch] = cuda_context.compile_helpers(DEVICE.arch)
    monkeypatch.setattr(cuda_context, "compile_helpers", _helpers.get)
    gpu.teach_helpers(_helpers[DEVICE.arch])
    for module in (cuda_timer,):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: gpu.now_us / 1e6))
    return gpu
