"""Connects a process to the stub. Only its memory changes, and nothing heavy is imported until CUDA is called."""

import atexit
import ctypes
import functools
import importlib
import importlib.util
import json
import os
import struct
import sys
import threading
import time
import traceback
import types

from support.stub_gpu import Settings, sources, thrust

machine = None  # without one, there is no GPU
folder = None

_lock = threading.RLock()
_sleep = time.sleep
_caller = None  # the thread that last called CUDA


@functools.cache
def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "stub_handler")
    except OSError:
        return False


@functools.cache
def install():
    watch_nvrtc()
    _patch({"cupy_backends.cuda.api.runtime": _redirect_runtime, "cuda.bindings.cyruntime": _redirect_bindings})
    _patch({"cupy.cuda.thrust": thrust.replace})


@functools.cache
def watch_nvrtc():
    _patch({"cupy_backends.cuda.libs.nvrtc": sources.watch_cupy, "cuda.bindings.nvrtc": sources.watch_bindings})
    _patch({"warptune.tasks.platforms.cuda.compiler.nvcc": sources.watch_nvcc})


def _patch(patches):
    """Calls each function with the module of its name, now or once that is imported."""
    for name in patches.keys() & sys.modules.keys():
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport:
    def __init__(self, patches):
        self._patches, self._finding = patches, set()

    def find_spec(self, name, path, target=None):
        if name not in self._patches or name in self._finding:
            return None
        self._finding.add(name)
        spec = importlib.util.find_spec(name)
        self._finding.remove(name)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._patches.pop(name, id)(module))
        return spec


@functools.cache
def connect():
    """Loads the libraries, so that they are found by name. A process that was started on the stub gets its GPUs."""
    global machine
    from support.stub_gpu import libraries
    from support.stub_gpu.machine import Machine

    found = libraries.build() if folder else _started_with()
    driver, *_ = (ctypes.CDLL(str(path)) for path in [found / "libcuda.so.1", *found.glob("lib*")])
    ctypes.c_void_p.in_dll(driver, "stub_handler").value = _address(_handle)
    atexit.register(setattr, ctypes.c_int.in_dll(driver, "stub_closed"), "value", 1)
    if not folder:
        machine = Machine(Settings(**json.loads(os.environ["STUB_GPU"])), os.environ["STUB_GPU_FOLDER"])
        machine.on_context = simulate_time
    return driver, found


def _started_with():
    from pathlib import Path

    folders = map(Path, os.environ["LD_LIBRARY_PATH"].split(os.pathsep))
    return next(one for one in folders if (one / "runtime.json").exists())


def simulate_time(set_attribute=setattr):
    """The CUDA back end reads the simulated clock. A sleep of the thread that calls CUDA counts on it too."""

    def pass_time(seconds):
        machine.now_us += 1e6 * seconds

    def sleep(seconds):
        if threading.get_ident() == _caller and not machine.settings.real_host:
            pass_time(seconds)
        _sleep(seconds)

    clock = types.SimpleNamespace(**vars(time) | {"perf_counter": lambda: machine.now_us / 1e6, "sleep": pass_time})
    for name in ("timer", "kernels", "energy"):
        if hasattr(module := sys.modules.get(f"warptune.tasks.platforms.cuda.{name}"), "time"):
            set_attribute(module, "time", clock)
        elif hasattr(module, "perf_counter"):
            set_attribute(module, "perf_counter", clock.perf_counter)
    set_attribute(time, "sleep", sleep)


@functools.cache
def _function(name):
    """The function of this name, and a mask for each of its arguments."""
    api = "cublas" if name.startswith("cublas") else "nvml" if name.startswith("nvml") else "cuda"
    function = getattr(importlib.import_module(f"support.stub_gpu.{api}_api"), name)
    parameters = function.__code__.co_varnames[1 : function.__code__.co_argcount]
    return function, [2 ** (32 if one in function.__annotations__ else 64) - 1 for one in parameters]


@ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_ulong))
def _handle(name, words):
    global _caller
    from support.stub_gpu.machine import NO_MACHINE, CudaError

    with _lock, (current := machine or NO_MACHINE).inside():
        _caller = threading.get_ident()
        try:
            function, masks = _function(name.decode())
            return function(current, *[words[n] & mask for n, mask in enumerate(masks)]) or 0
        except CudaError as error:
            return error.code
        except BaseException:  # ctypes would go on as if the call had worked
            traceback.print_exc(limit=-3)
            return 999


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _redirect_runtime(module):
    """CuPy 14.2 links the CUDA runtime statically, so each of its functions is made to start with a jump."""
    driver, found = connect()
    offsets = json.loads((found / "runtime.json").read_text())
    base = _address(ctypes.CDLL(module.__file__).PyInit_runtime) - offsets.pop("PyInit_runtime")
    for name, offset in offsets.items():
        if function := getattr(driver, name, None):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p((base + offset) & ~4095), 8192, 7)
            ctypes.memmove(base + offset, b"\x48\xb8" + struct.pack("Q", _address(function)) + b"\xff\xe0", 12)


def _redirect_bindings(module):
    """Later versions call it through cuda.bindings, and take the addresses from its capsules."""
    driver, _ = connect()
    for name, capsule in module.__pyx_capi__.items():
        if function := getattr(driver, name, None):
            ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), function)
