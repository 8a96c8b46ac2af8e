"""Becomes the fake CuPy, on a GPU that knows one kernel: `twice`, whose behaviour follows its block size."""

import importlib.machinery
import sys
import types

from support.fake_cupy.api import make_api
from support.fake_cupy.gpu import Gpu
from warptune.tasks.backends import cuda_context, cuda_kernels, cuda_timer

FAULTY, WRONG, FASTEST = 96, 160, 128
gpu = Gpu()
api = make_api(gpu)
api.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
sys.modules.update({"cupy": api, "cupy.cuda": api.cuda, "pynvml": None})
cuda_timer.time = cuda_kernels.time = types.SimpleNamespace(perf_counter=lambda: gpu.now_us / 1e6)
load_module = cuda_context.Module.__init__


def twice(grid, block, arguments):
    """Gives its time."""
    if block[0] == FAULTY:
        gpu.fault = "cudaErrorIllegalAddress"
    arguments[0].view("float32")[...] = (3 if block[0] == WRONG else 2) * arguments[1].view("float32")
    return 5 + abs(block[0] - FASTEST) / 8


def teach_and_load(self, cupy, binary):
    if "twice" in cuda_context.nvrtc.unpack(binary)[0]:
        gpu.teach(binary, twice=twice)
    else:
        gpu.teach_helpers(binary)
    load_module(self, cupy, binary)


cuda_context.Module.__init__ = teach_and_load
