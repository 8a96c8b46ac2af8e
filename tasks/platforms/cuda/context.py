"""This process's GPU: its stream, memory, modules and launches, and what its errors mean."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Bytes
from warptune.tasks.builder.compile import compile_once, compiler_for
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.core.dtypes import is_struct
from warptune.tasks.core.errors import SetupError, describe_exception
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.platforms.cuda.compiler.elf import variable_sizes
from warptune.tasks.platforms.cuda.driver.tensor_maps import tensor_map
from warptune.tasks.runner.device.backend import CorruptedError, DeviceArray, LaunchError
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.triton.launch import CompiledLaunch, LaunchNeeds, MakeMap, split_binary

HELPERS = Path(__file__).with_name("helpers.cu")
_OUT_OF_MEMORY = (
    "cudaErrorMemoryAllocation",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "hipErrorOutOfMemory",
    "_STATUS_ALLOC_FAILED",
)

_MAX_DYNAMIC_SHARED, _PREFERRED_CARVEOUT = 8, 9  # CUfunction_attribute
_SHARED_WITHOUT_OPT_IN = 48 * 1024


def compile_helpers(arch: str) -> bytes:
    tree = SourceTree(HELPERS.name, ((HELPERS.name, HELPERS.read_bytes()),))
    kind, entries = typical_gpu(arch).kind, ("gate", "evict", "compare", "copy_strided")
    compiled = compile_once(CompileJob(kind=kind, target=arch, toolchain="", tree=tree, entries=entries))
    if compiled.binary is None:
        raise SetupError(f"{compiler_for(kind).toolchain()} cannot compile for this GPU ({arch}): {compiled.log}")
    return compiled.binary


class Module:
    """A loaded binary, whose kernels go by the names that the spec gave. It is unloaded with its last reference."""

    def __init__(self, cupy: Any, binary: bytes) -> None:
        first, *others = split_binary(binary)  # each of a Triton solver's launches has a module of its own
        self._others = [Module(cupy, other) for other in others]
        self._symbols, cubin = nvrtc.unpack(first)
        self._cupy, self._cubin = cupy, cubin
        self._module = cupy.cuda.Module()
        self._module.load(cubin)

    def function(self, entry: str) -> Any:
        return self._module.get_function(self._symbols.get(entry, entry))

    def holding(self, entry: str | None) -> "Module":
        return next((other for other in self._others if entry in other._symbols), self)

    def triton_needs(self) -> tuple[LaunchNeeds, MakeMap | None]:
        layouts = json.loads(self._symbols.get("*", "[]"))
        make_map: MakeMap = lambda n, descriptor, array: tensor_map(layouts[n], descriptor, array.data.ptr)  # noqa: E731
        return LaunchNeeds(*map(int, self._symbols[""].split())), make_map if layouts else None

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


class LoadedLaunch:
    """One launch of a loaded kernel. Making it raises LaunchError if the GPU would refuse it."""

    def __init__(self, cupy: Any, module: Module, launch: Launch) -> None:
        self._launch, self.grid, self.block, self.shared = launch, launch.grid, launch.block, launch.shared
        self._scratch_bytes, self._is_empty = 0, False
        if isinstance(launch, CompiledLaunch):
            module = module.holding(launch.entry)
            needs, self._make_map = module.triton_needs()
            self.block, self.shared = (needs.threads, 1, 1), needs.shared
            self._scratch_bytes = needs.scratch * math.prod(launch.grid)
            self._is_empty = min(launch.grid) == 0  # Triton's launcher then does nothing
        # CuPy would quietly raise a size of 0 to 1, and wrap a large one around.
        if not self._is_empty and not all(1 <= size < 2**31 for size in (*self.grid, *self.block, self.shared + 1)):
            raise LaunchError(f"sizes out of range ({self})")
        self._function = module.function(launch.entry or "")
        if self.shared and not cupy.cuda.runtime.is_hip:  # AMD's need no opting in, and CuPy's call always fails there
            self._allow_shared(cupy.cuda.driver)

    def parameters(self, arguments: Sequence[Any], allocate: Callable[[int], DeviceArray]) -> tuple[Any, ...]:
        if not isinstance(self._launch, CompiledLaunch):
            return tuple(np.array(one) if is_struct(one) else one for one in arguments)  # CuPy's form of a struct
        scratch = allocate(self._scratch_bytes) if self._scratch_bytes else None
        return self._launch.parameters(arguments, scratch, self._make_map)

    def queue(self, parameters: tuple[Any, ...], stream: Any = None) -> None:
        if not self._is_empty:
            self._function(self.grid, self.block, parameters, self.shared, stream)

    def _allow_shared(self, driver: Any) -> None:
        try:
            # Only ever raised, since other geometries' kernels share the function.
            if self.shared > driver.funcGetAttribute(_MAX_DYNAMIC_SHARED, self._function.ptr):
                driver.funcSetAttribute(self._function.ptr, _MAX_DYNAMIC_SHARED, self.shared)
            if isinstance(self._launch, CompiledLaunch) and self.shared > _SHARED_WITHOUT_OPT_IN:
                driver.funcSetAttribute(self._function.ptr, _PREFERRED_CARVEOUT, 100)  # Triton prefers it to L1 too
        except RuntimeError as error:
            raise LaunchError(f"the GPU refused {self.shared} bytes of shared memory: {error}") from error

    def __str__(self) -> str:
        return f"{self._launch.entry}: grid={self.grid}, block={self.block}, shared={self.shared}"
