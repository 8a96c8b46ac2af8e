"""Loaded modules and their launches, which run the recorded source through cuda_on_cpu.h."""

import ctypes
import functools
import importlib.util
import math
import re
import weakref
from pathlib import Path

import numpy as np

from support import host_builds
from support.stub_gpu import HERE, cubin, sources
from support.stub_gpu.machine import CYCLES_PER_US, Code, CudaError, memory, require
from warptune.tasks.compilers.jobs import SourceTree

_THREADS, _STATIC_SHARED, _REGISTERS, _DYNAMIC_SHARED, _CARVEOUT = 0, 1, 4, 8, 9  # CUfunction_attribute
_LANES_PER_SM = 128
_START_US = 1.0
_FAULTS = {"misaligned": Code.MisalignedAddress, "illegal address": Code.IllegalAddress, "assertion": Code.Assert}
_WITHOUT_PTX = {"ptx.cuh": HERE.with_name("gemm_ptx_on_cpu.cuh")}
# Only what stops a GPU too is looked for. Branches are counted for the time. Variables are found by their names.
_FLAGS = ["-fsanitize=alignment", "-fno-sanitize-recover=all", "-fwrapv", "-fsanitize-coverage=trace-pc", "-w"]
_FLAGS += ["-fno-strict-aliasing", "-fvisibility=default", "-fno-semantic-interposition", "-Wl,-Bsymbolic"]
_FLAGS += ["-fno-gnu-unique", "-fpermissive"]


class Module:
    """Each has variables of its own, which last from launch to launch."""

    def __init__(self, image, gpu):
        require(ctypes.string_at(image, 4) == b"\x7fELF", Code.InvalidKernelImage)
        self.gpu, self._cubin, self._functions = gpu, cubin.read_at(image), {}
        built, own = cubin.capability(self._cubin), int(gpu.arch[3:])
        require(built // 10 == own // 10 and built <= own, Code.NoKernelImageForDevice)
        self._kernels, self._variables = cubin.parse(self._cubin)
        self._source = sources.find(self._cubin)
        names = self._source["entries"] if self._source else {}
        self._entries = {one: names.get(one, one) for one in self._kernels if one in names or not one.startswith("_Z")}

    def function(self, symbol):
        require(symbol in self._kernels, Code.SymbolNotFound)
        if symbol not in self._functions:
            self._functions[symbol] = Function(self, self._entries.get(symbol, symbol), self._kernels[symbol])
        return self._functions[symbol]

    def variable(self, symbol):
        require(symbol in self._variables, Code.SymbolNotFound)
        address = ctypes.addressof(ctypes.c_char.in_dll(self.emulated.library, symbol))
        memory.add(address, self._variables[symbol], self.gpu)
        return address, self._variables[symbol]

    @functools.cached_property
    def emulated(self):
        if not (source := self._source):
            raise host_builds.KernelError("NVRTC did not compile it on the stub, so its source is unknown. Teach it.")
        files = {name.lstrip("/"): text.encode() for name, text in source["files"].items()}
        files |= {name: _WITHOUT_PTX[Path(name).name].read_bytes() for name in files if Path(name).name in _WITHOUT_PTX}
        folders = tuple(folder.lstrip("/") for folder in source["folders"])
        tree = SourceTree("stub_main.cu", (("stub_main.cu", source["text"].encode()), *files.items()), folders)
        flags = [f"-D{macro}" for macro in source["macros"]]
        if "<cupy/" in source["text"]:
            headers = Path(importlib.util.find_spec("cupy").origin).parent / "_core/include"
            flags += [f"-I{HERE / 'include'}", f"-I{headers}", "-D__CUDACC_VER_MAJOR__=13"]
            flags.append("-fno-sanitize=alignment")  # its reductions count on a GPU aligning their shared bytes
        return host_builds.CudaModule(tree, list(self._entries.values()), flags=flags, checks=_FLAGS)


class Function:
    def __init__(self, module, entry, kernel):
        self.module, self.entry, self.kernel, self.gpu_index = weakref.proxy(module), entry, kernel, module.gpu.index
        by_registers = 65536 // max(-(-kernel.registers // 8) * 8, 8) // 128 * 128
        self.attributes = {
            _THREADS: min(kernel.most_threads, by_registers),
            _STATIC_SHARED: kernel.shared_bytes,
            _REGISTERS: kernel.registers,
            _DYNAMIC_SHARED: (48 << 10) - kernel.shared_bytes,
        }

    def set_attribute(self, attribute, value):
        most = {_DYNAMIC_SHARED: self.module.gpu.shared_bytes - self.kernel.shared_bytes, _CARVEOUT: 100}
        require(value <= most.get(attribute, -1))
        self.attributes[attribute] = value

    def launch(self, machine, grid, block, shared, parameters):
        require(min(*grid, *block) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16 and block[2] <= 64)
        require(math.prod(block) <= self.kernel.most_threads and shared <= self.attributes[_DYNAMIC_SHARED])
        require(math.prod(block) <= self.attributes[_THREADS], Code.LaunchOutOfResources)
        sizes = self.kernel.parameter_sizes
        addresses = (ctypes.c_void_p * len(sizes)).from_address(parameters)
        values = [(ctypes.c_char * n).from_buffer_copy(ctypes.string_at(addresses[i], n)) for i, n in enumerate(sizes)]
        return Launch(machine, self, grid, block, shared, values)


class Launch:
    def __init__(self, machine, function, grid, block, shared, values):
        self.machine, self._function, self.name = machine, function, re.sub("<.*", "", function.entry)
        self.grid, self.block, self.shared, self.values = grid, block, shared, values

    def scalar(self, position, dtype):
        return np.frombuffer(self.values[position], dtype).item()

    def array(self, position, dtype, count=-1):
        """What this parameter points to: `count` items, or all up to the end of its allocation."""
        require(found := memory.find(address := self.scalar(position, np.uint64)), Code.IllegalAddress)
        size = found[0] - found[0] % np.dtype(dtype).itemsize
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype, count)

    def run(self):
        return self.machine.taught.get(self.name, Launch.emulate)(self)

    def emulate(self):
        """Runs the source. Its microseconds are the threads' cycles, shared evenly among the GPU's lanes."""
        try:
            cycles = self._function.module.emulated.launch(
                self._function.entry, self.grid, self.block, self.values, self.shared
            )
        except ReferenceError as error:  # a graph outlived its module
            raise CudaError(Code.LaunchFailure) from error
        except host_builds.KernelError as error:
            named = (code for words, code in _FAULTS.items() if words in str(error))
            raise CudaError(next(named, Code.LaunchFailure)) from error
        lanes = min(math.prod(self.grid) * math.prod(self.block), _LANES_PER_SM * self.machine.settings.sms)
        return _START_US + cycles / lanes / CYCLES_PER_US
