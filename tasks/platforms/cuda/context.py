"""This process's GPU: its stream, memory and modules, and what its errors mean."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from warptune.tasks.builder.compile import compile_once
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.errors import SetupError, describe_exception
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.platforms.cuda.compiler.elf import variable_sizes
from warptune.tasks.runner.backend import Bytes, CorruptedError, DeviceArray, LaunchError
from warptune.tasks.triton.launch import LaunchNeeds

HELPERS = Path(__file__).with_name("helpers.cu")
_OUT_OF_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "_STATUS_ALLOC_FAILED")


def compile_helpers(arch: str) -> bytes:
    tree = SourceTree(HELPERS.name, ((HELPERS.name, HELPERS.read_bytes()),))
    job = CompileJob(kind="cuda", target=arch, toolchain="", tree=tree, entries=("gate", "evict", "compare"))
    compiled = compile_once(job)
    if compiled.binary is None:
        raise SetupError(f"{nvrtc.toolchain()} cannot compile for this GPU ({arch}): {compiled.log}")
    return compiled.binary


class Module:
    """A loaded binary, whose kernels go by the names that the spec gave. It is unloaded with its last reference."""

    def __init__(self, cupy: Any, binary: bytes) -> None:
        self._symbols, cubin = nvrtc.unpack(binary)
        self._cupy, self._cubin = cupy, cubin
        self._module = cupy.cuda.Module()
        self._module.load(cubin)

    def function(self, entry: str) -> Any:
        return self._module.get_function(self._symbols.get(entry, entry))

    def triton_needs(self) -> LaunchNeeds:
        return LaunchNeeds(*map(int, self._symbols[""].split()))

    def set_constant(self, symbol: str, array: DeviceArray, stream: Any) -> None:
        size = self._variables.get(symbol)
        if size is None:
            raise LaunchError(f"there is no __constant__ {symbol}. Declare it outside any namespace, and not static.")
        if array.nbytes > size:
            raise LaunchError(f"__constant__ {symbol} has {size:,} bytes, and its argument has {array.nbytes:,}.")
        cuda = self._cupy.cuda
        memory = cuda.UnownedMemory(self._module.get_global_var(symbol), size, self._module, cuda.runtime.getDevice())
        cuda.MemoryPointer(memory, 0).copy_from_device_async(array.data, array.nbytes, stream)

    @cached_property
    def _variables(self) -> dict[str, int]:
        return variable_sizes(self._cubin)  # CuPy gives a variable's address, but not its size


class Context:
    """Device 0, through CuPy. Compiles nothing of CuPy's own: only copies, and kernels that it was handed."""

    def __init__(self, arch: str) -> None:
        import cupy

        self.cupy = cupy
        # A blocking stream, so that what a library queues on the default stream is ordered, and timed, with ours.
        self.stream = cupy.cuda.Stream(non_blocking=False)
        self.stream.use()
        self.helpers = Module(cupy, compile_helpers(arch))

    def synchronize(self) -> None:
        """Waits for every stream."""
        self.cupy.cuda.runtime.deviceSynchronize()

    def allocate(self, size: int) -> DeviceArray:
        """Bytes from the driver and not from CuPy's pool, which would keep them after they are freed."""
        self.cupy.get_default_memory_pool().free_all_blocks()  # what references and Python solvers left there
        pointer = self.cupy.cuda.MemoryPointer(self.cupy.cuda.Memory(size), 0)
        return self.cupy.ndarray((size,), np.uint8, pointer)

    def upload(self, data: Bytes) -> DeviceArray:
        array = self.allocate(data.size)
        array.set(data.reshape(-1), self.stream)
        self.stream.synchronize()  # the caller may change `data` now
        return array

    @contextlib.contextmanager
    def errors(self, *, of_candidate: bool = False) -> Iterator[None]:
        """Turns what is raised inside into the back end's errors. Others pass, unless a candidate is to blame."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self._require_usable()
            if isinstance(error, MemoryError) or any(name in str(error) for name in _OUT_OF_MEMORY):
                raise MemoryError(f"the GPU is out of memory: {error}") from error
            if of_candidate and not isinstance(error, LaunchError):
                raise LaunchError(describe_exception(error)) from error
            raise

    def _require_usable(self) -> None:
        # Error codes do not say whether they are sticky, and a fault may surface in any later call. So ask.
        try:
            self.synchronize()
        except RuntimeError as error:
            raise CorruptedError(str(error)) from error
