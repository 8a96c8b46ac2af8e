"""Runs a solver on the caller's CuPy, PyTorch or other GPU arrays, on their device and the caller's stream."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from warptune.tasks.arrays.tensors import as_dtype
from warptune.tasks.builtins.torch_views import on_cupy_stream
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.core.devices import devices_of
from warptune.tasks.core.errors import SetupError, SpecError, install_hint
from warptune.tasks.platforms.cuda.context import LoadedLaunch, Module
from warptune.tasks.platforms.cuda.driver import libcuda
from warptune.tasks.platforms.cuda.driver.devices import fitting_extra
from warptune.tasks.platforms.hip.rocm import INSTALL_CUPY
from warptune.tasks.runner.device.backend import LaunchError
from warptune.tasks.spec.parameters import ArgumentError, ArrayParameter, Parameter, describe
from warptune.tasks.spec.solvers import Launch

_DLPACK_GPU = (2, 13, 10)  # CUDA's device and managed memory, and ROCm's
_RELAXED_CAPTURE = 2  # CUstreamCaptureMode
_KEPT_FOR_GRAPHS: list[Any] = []
_BYTE_FLOATS = ("torch.float8", "torch.float4")
_WIDEST_ACCESS = 16  # bytes. A misaligned one ends the process's use of the GPU


@dataclass(frozen=True, slots=True)
class _ForeignStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class OnGpu:
    """Checks the arguments, and calls `run` with CuPy arrays and NumPy scalars while their GPU is the current one."""

    def __init__(self, parameters: Sequence[Parameter], run: Callable[..., object], is_written: object) -> None:
        self._cupy, self._parameters, self._run = _cupy(), parameters, run

    def __call__(self, given: Sequence[Any]) -> None:
        torch = sys.modules.get("torch")
        tensor = torch and next((one for one in given if isinstance(one, torch.Tensor) and one.is_cuda), None)
        if torch is None or tensor is None:
            return self._start(given)
        cuda, stream = self._cupy.cuda, _ForeignStream(torch.cuda.current_stream(tensor.device).cuda_stream)
        with cuda.Device(tensor.device.index):
            previous = cuda.get_current_stream()  # leaving a `with stream` would forget one that was set by `use`
            cuda.Stream.from_external(stream).use()
            try:
                detached = [one.detach() if isinstance(one, torch.Tensor) else one for one in given]
                return self._start(detached, partial(_torch_memory, cuda, torch, tensor.device))
            finally:
                previous.use()

    def _start(self, given: Sequence[Any], allocator: Callable[[int], Any] | None = None) -> None:
        values, places = [], {}
        for parameter, value in zip(self._parameters, given, strict=True):
            if isinstance(parameter, ArrayParameter):
                values.append(parameter.fit(_as_cupy(self._cupy, parameter.name, value)))
                places[values[-1].data.device_id] = parameter.name
            else:
                values.append(parameter.convert(value))
        if len(places) > 1:
            listed = " and ".join(f"{name} is on GPU {ordinal}" for ordinal, name in places.items())
            raise ArgumentError(f"{listed}. Move them to one.")
        if not places or self._cupy.cuda.runtime.getDevice() in places:
            self._run_with(values, allocator)
        else:
            with self._cupy.cuda.Device(*places):
                self._run_with(values, allocator)

    def _run_with(self, values: Sequence[Any], allocator: Callable[[int], Any] | None) -> object:
        """Runs with `allocator`. In a graph's capture, CuPy's pool may not grow, and would reuse live memory."""
        cuda = self._cupy.cuda
        if allocator is None:
            stream = cuda.get_current_stream()
            if not stream.ptr or not stream.is_capturing():
                return self._run(*values)
            allocator = partial(_graph_memory, cuda)
        with cuda.using_allocator(allocator):
            return self._run(*values)


def _as_cupy(cupy: Any, name: str, given: Any) -> Any:
    if isinstance(given, cupy.ndarray):
        return given
    try:
        if hasattr(given, "__dlpack_device__"):
            if given.__dlpack_device__()[0] in _DLPACK_GPU:
                if str(getattr(given, "dtype", "")).startswith(_BYTE_FLOATS):  # CuPy's DLPack has none of them
                    return cupy.from_dlpack(given.view(sys.modules["torch"].uint8)).view(as_dtype(given.dtype))
                return cupy.from_dlpack(given)
        elif hasattr(given, "__cuda_array_interface__"):
            return cupy.asarray(given)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArgumentError(f"{name} cannot be seen as a CuPy array: {error}") from None
    place = " on the CPU" if hasattr(given, "__dlpack_device__") else ""
    raise ArgumentError(f"{name} must be an array on a GPU, not {describe(given)}{place}.")


class Launcher:
    """A compiled solver's kernels, which are loaded on each GPU when it first runs them."""

    def __init__(
        self,
        binary: bytes,
        job: CompileJob,
        launches: Sequence[Launch],
        parameters: Sequence[Parameter],
        constants: Mapping[str, str],
    ) -> None:
        self._cuda, self._binary, self._arch, self._launches = _cupy().cuda, binary, job.target, launches
        self._arrays = [
            (n, one.name, min(one.alignment, _WIDEST_ACCESS))
            for n, one in enumerate(parameters)
            if isinstance(one, ArrayParameter)
        ]
        names = [one.name for one in parameters]
        self._constants = {symbol: names.index(name) for symbol, name in constants.items()}
        self._modules: dict[int, Module] = {}
        self._steps: dict[int, list[LoadedLaunch]] = {}

    def __call__(self, *values: Any) -> None:
        for position, name, alignment in self._arrays:
            if values[position].data.ptr % alignment:
                raise ArgumentError(f"{name} must start at a multiple of {alignment} bytes. Pass a copy.")
        try:
            self._start(values)
        except LaunchError as error:
            raise SpecError(f"the kernel cannot be launched: {str(error).removesuffix('.')}.") from None

    def _start(self, values: tuple[Any, ...]) -> None:
        ordinal = self._cuda.runtime.getDevice()
        steps = self._steps.get(ordinal) or self._load(ordinal)
        if self._constants:
            for symbol, position in self._constants.items():
                self._modules[ordinal].set_constant(symbol, values[position], self._cuda.get_current_stream())
            values = tuple(value for n, value in enumerate(values) if n not in self._constants.values())
        for step in steps:
            try:
                parameters = step.parameters(values, new_bytes)
            except ValueError as error:
                raise ArgumentError(str(error)) from None
            step.queue(parameters)

    def _load(self, ordinal: int) -> list[LoadedLaunch]:
        if (arch := _arch_of(self._cuda, ordinal)) != self._arch:
            raise ArgumentError(f"the arrays are on GPU {ordinal}, an {arch}, and the kernel is for {self._arch}.")
        module = self._modules[ordinal] = _module(_cupy(), self._binary, ordinal)
        self._steps[ordinal] = [LoadedLaunch(_cupy(), module, launch) for launch in self._launches]
        return self._steps[ordinal]


checked_call, compiled_function, on_current_stream = OnGpu, Launcher, on_cupy_stream


def new_bytes(size: int) -> Any:
    """A workspace from the call's allocator, which hands freed memory only to later work on the same stream."""
    return _cupy().empty(size, "uint8")


def upload(data: Any) -> Any:
    array = new_bytes(len(data))
    array.set(data)
    return array


def download(array: Any) -> Any:
    return array.get(order="F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C")


def from_device_tensor(name: str, tensor: Any) -> Any:
    return _as_cupy(_cupy(), name, tensor.detach())


def _arch_of(cuda: Any, ordinal: int) -> str:
    if cuda.runtime.is_hip:
        return str(cuda.runtime.getDeviceProperties(ordinal)["gcnArchName"].decode().partition(":")[0])
    return f"sm_{cuda.Device(ordinal).compute_capability}"


def _torch_memory(cuda: Any, torch: Any, device: Any, size: int) -> Any:
    """Allocates from PyTorch, which keeps what it gives out during a capture for as long as the graph lives."""
    tensor = torch.empty(size, dtype=torch.uint8, device=device)
    return cuda.MemoryPointer(cuda.UnownedMemory(tensor.data_ptr(), size, tensor, device.index), 0)


def _graph_memory(cuda: Any, size: int) -> Any:
    """Memory that is never freed, since nothing says when the graph is."""
    if cuda.runtime.is_hip:  # looked up through CuPy's module, to reach the very runtime that it is linked with
        exchange_mode = ctypes.CDLL(
            sys.modules["cupy_backends.cuda.api.runtime"].__file__
        ).hipThreadExchangeStreamCaptureMode
    else:
        exchange_mode = libcuda.library().cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    exchange_mode(ctypes.byref(mode))  # the other modes forbid allocating
    try:
        memory = cuda.Memory(size)
    finally:
        exchange_mode(ctypes.byref(mode))
    _KEPT_FOR_GRAPHS.append(memory)
    return cuda.MemoryPointer(memory, 0)


@cache
def _module(cupy: Any, binary: bytes, ordinal: int) -> Module:
    """Loads a binary on the current GPU, which must be `ordinal`.

    It is never unloaded, since a CUDA graph may hold its kernels.
    """
    return Module(cupy, binary)


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        is_amd = not devices_of("cuda", may_initialise=False) and devices_of("hip")
        fix = INSTALL_CUPY if is_amd else install_hint(fitting_extra())
        raise SetupError(f"running a kernel on a GPU needs CuPy ({error}). {fix}") from error
    return cupy
