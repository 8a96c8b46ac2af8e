"""The back ends for an NVIDIA GPU: device 0 of CUDA_VISIBLE_DEVICES. Importing this does not import CuPy."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from warptune.tasks.arrays.layouts import Bytes, Layout
from warptune.tasks.core.devices import Device, Kind
from warptune.tasks.core.errors import SetupError, describe_exception
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.cuda.context import Context, Module
from warptune.tasks.platforms.cuda.driver import libcuda
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices, gpu_slot, require_cuda, require_driver
from warptune.tasks.platforms.cuda.driver.nvml import Monitor
from warptune.tasks.platforms.cuda.energy import CudaEnergyMeter
from warptune.tasks.platforms.cuda.kernels import CompiledKernel, PythonKernel
from warptune.tasks.platforms.cuda.timer import MAX_REPEATS, RACE_MARGIN, SAMPLE_US, Timer
from warptune.tasks.runner.device.backend import Backend, BoundKernel, Comparison, DeviceArray, EnergyMeter, Telemetry
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import Launch

_SHARE_FOR_ARRAYS = 0.8  # the rest is for modules, libraries' workspaces and the reference's temporaries
_NEARLY_ALL, _FREEING_S = 0.95, 20.0  # of a dead process's memory, and how long the driver may take to free it
_FLUSH_TIMES_L2 = 3  # replacement is not strictly oldest-first, so once over is not enough

THREADS = 256
_BYTES_PER_BLOCK = THREADS * 64
_BLOCKS_PER_SM = 16
_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")  # in the order of `Type` in helpers.cu

# The same layout as `Comparison` in helpers.cu.
ROW = np.dtype(
    [(name, np.uint64) for name in ("got", "expected", "shifts", "count")]
    + [("rtol", np.float64), ("atol", np.float64), ("type", np.uint32), ("end_block", np.uint32)]
)
# The same layout as `Axis` and `StridedCopy` in helpers.cu. More axes than these would have 2**32 elements.
_AXIS = np.dtype([(name, np.int64) for name in ("length", "target_stride", "source_stride")])
_STRIDED_COPY = np.dtype([(name, np.uint64) for name in ("target", "source", "count", "word")] + [("axes", _AXIS, 32)])


class CupyBackend:
    """What the back ends for NVIDIA's and AMD's GPUs share."""

    tool: str  # the vendor's command that shows a GPU's state
    sample_us = SAMPLE_US
    max_repeats = MAX_REPEATS
    quantile = 0.5
    race_margin = RACE_MARGIN
    wake_s = 0.0
    fewest_samples = 1

    def __init__(self, device: Device, slot: str, former_bytes: int) -> None:
        """`former_bytes`: the capacity of the process that this one replaces, whose memory may not be free yet."""
        self.device, self.slot = device, slot
        try:
            self._context = Context(self.device.arch)
            self._timer = Timer(self._context)
            gpu = self._context.cupy.cuda.Device(0)
            self._flush_bytes = _FLUSH_TIMES_L2 * self._cache_bytes(gpu)
            self.capacity_bytes = self._capacity(gpu, former_bytes)
            self._bus_id: str = gpu.pci_bus_id
        except (ImportError, RuntimeError, MemoryError) as error:
            raise SetupError(
                f"CuPy cannot use {self.slot} ({self.device.name}): {describe_exception(error)}. Check with "
                f"{self.tool} that no other process holds or fills it, and that only one CuPy is installed."
            ) from error
        self._evict = self._context.helpers.function("evict")
        self._zeros: DeviceArray = None

    def allocate(self, size: int) -> DeviceArray:
        with self._context.errors():
            return self._context.allocate(size)

    def fill(self, array: DeviceArray, byte: int) -> None:
        with self._context.errors():
            array.data.memset_async(byte, array.nbytes, self._context.stream)

    def upload(self, data: Bytes, writable: bool) -> DeviceArray:
        with self._context.errors():
            return self._context.upload(data)

    def download(self, array: DeviceArray) -> npt.NDArray[Any]:
        with self._context.errors():
            self._context.synchronize()
            # A spec's gpu_reference may return host values too.
            return np.asarray(
                array.get(self._context.stream) if isinstance(array, self._context.cupy.ndarray) else array
            )

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        if target.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {source.nbytes} bytes into {target.nbytes}")
        with self._context.errors():
            target.data.copy_from_device_async(source.data, source.nbytes, self._context.stream)

    def copy_strided(self, target: DeviceArray, to: Layout, source: DeviceArray, of: Layout) -> None:
        copy = _strided_copy(target.data.ptr, to, source.data.ptr, of)
        blocks = min(-(-int(copy["count"]) // THREADS), _BLOCKS_PER_SM * self.device.units)
        with self._context.errors():
            self._context.helpers.function("copy_strided")((blocks,), (THREADS,), (copy,), 0, self._context.stream)

    def comparer(self, comparisons: Sequence[Comparison]) -> Callable[[], list[int]]:
        with self._context.errors():
            return Comparer(self._context, comparisons, self.device.units)

    def flush_caches(self) -> None:
        stream = self._context.stream
        with self._context.errors():
            if self._zeros is None:
                self._zeros = self._context.allocate(self._flush_bytes)
                self._zeros.data.memset_async(0, self._flush_bytes, stream)
            arguments = (self._zeros, np.uint64(self._flush_bytes // 16))
            self._evict((8 * self.device.units,), (THREADS,), arguments, 0, stream)

    def load(self, binary: bytes) -> Module:
        with self._context.errors(of_candidate=True):
            return Module(self._context.cupy, binary)

    def set_constant(self, module: Module, symbol: str, array: DeviceArray) -> None:
        with self._context.errors(of_candidate=True):
            module.set_constant(symbol, array, self._context.stream)

    def bind(self, module: Module, entry: str, launches: Sequence[Launch], arguments: Mapping[str, Any]) -> BoundKernel:
        named = [one if one.entry else Launch(one.grid, one.block, one.shared, entry) for one in launches]
        with self._context.errors(of_candidate=True):
            return CompiledKernel(self._context, self._timer, module, named, tuple(arguments.values()))

    def bind_python(self, call: Callable[[], object]) -> BoundKernel:
        return PythonKernel(self._context, self._timer, call)

    def _cache_bytes(self, gpu: Any) -> int:
        return int(gpu.attributes["L2CacheSize"])

    def _capacity(self, gpu: Any, former_bytes: int) -> int:
        deadline = time.monotonic() + _FREEING_S
        while True:
            capacity = max(int(_SHARE_FOR_ARRAYS * gpu.mem_info[0]) - self._flush_bytes, 0)
            if capacity >= _NEARLY_ALL * former_bytes or time.monotonic() > deadline:
                return capacity
            time.sleep(0.05)


class CudaBackend(CupyBackend):
    """The `Backend` for kernels on an NVIDIA GPU."""

    tool = "nvidia-smi"

    def __init__(self, former_bytes: int = 0) -> None:
        require_cuda()
        super().__init__(cuda_devices()[0], gpu_slot(), former_bytes)
        self._monitor = Monitor(self._bus_id)

    def require_room_for_programs(self) -> None:
        if libcuda.admits_one_process(0):
            raise SetupError(
                f"{self.slot} is in exclusive-process mode, and warptune itself holds it for the other solvers or for "
                "gpu_reference. Choose only outside programs with --solver, in an operation without gpu_reference."
            )

    def energy_meter(self) -> EnergyMeter:
        return CudaEnergyMeter(self._context, self._timer, self._monitor)

    def telemetry(self) -> Telemetry:
        return self._monitor.telemetry()

    def warnings(self) -> list[str]:
        return self._monitor.warnings()


class CudaProgramBackend(CpuBackend):
    """For a GPU that only outside programs use: arrays stay on the host, so a program has the whole GPU."""

    race_margin = RACE_MARGIN
    fewest_samples = 1

    def __init__(self, scratch: Path, neighbours: int) -> None:
        require_driver()
        super().__init__(scratch, neighbours)
        self.device, self.slot = cuda_devices()[0], gpu_slot()
        self._monitor = Monitor(libcuda.bus_id(0), has_context=False)

    def telemetry(self) -> Telemetry:
        return self._monitor.telemetry()

    def warnings(self) -> list[str]:
        return self._monitor.warnings()


def open_backend(
    operations: Iterable[Operation], solvers: Iterable[str], scratch: Path, neighbours: int, former_bytes: int
) -> Backend:
    """Picks the back end for the chosen `solvers`; none means all. See `CupyBackend` for `former_bytes`."""
    is_opened = needs_context("cuda", operations, solvers)
    return CudaBackend(former_bytes) if is_opened else CudaProgramBackend(scratch, neighbours)


def needs_context(kind: Kind, operations: Iterable[Operation], solvers: Iterable[str]) -> bool:
    """Whether anything but outside programs will use the GPU."""
    names = set(solvers)
    return any(
        operation.has_device_reference or not isinstance(solver, Command)
        for operation in operations
        for solver in operation.solvers
        if solver.runs_on(kind) and (not names or solver.name in names)
    )


class Comparer:
    """All of a trial's comparisons, in one launch and one small read-back."""

    def __init__(self, context: Context, comparisons: Sequence[Comparison], sm_count: int) -> None:
        self._context = context
        self._comparisons = tuple(comparisons)  # keeps the arrays alive: the table has only their addresses
        self._kernel = context.helpers.function("compare")
        self._blocks = self._stamp = 0
        rows = []
        for c in comparisons:
            _require_comparable(c)
            self._blocks += min(-(-c.got.nbytes // _BYTES_PER_BLOCK), _BLOCKS_PER_SM * sm_count)
            kind = _DTYPES.index(c.got.dtype.name)
            addresses = (c.got.data.ptr, c.expected.data.ptr, 0 if c.shifts is None else c.shifts.data.ptr)
            rows.append((*addresses, c.got.size, c.rtol, c.atol, kind, self._blocks))
        self._table = context.upload(np.array(rows, ROW).view(np.uint8))
        self._flags = context.upload(np.zeros(len(rows), np.uint64).view(np.uint8))

    def __call__(self) -> list[int]:
        stream = self._context.stream
        with self._context.errors():
            if not self._blocks:
                stream.synchronize()
                return []
            self._stamp += 1
            self._kernel((self._blocks,), (THREADS,), (self._table, self._flags, np.uint64(self._stamp)), 0, stream)
            flags = self._flags.get(stream).view(np.uint64).tolist()
        return [index for index, flag in enumerate(flags) if flag == self._stamp]


def _strided_copy(target: int, to: Layout, source: int, of: Layout) -> npt.NDArray[Any]:
    """The argument of `copy_strided`, which moves words that are as wide as the strides allow."""
    run, axes = to.dtype.itemsize, []  # bytes in a row in both
    for length, ours, theirs in sorted(zip(to.shape, to.strides, of.strides, strict=True), key=lambda one: abs(one[1])):
        if ours == theirs == run:
            run *= length
        elif length > 1:
            axes.append((length, ours, theirs))
    target, source = target + to.offset, source + of.offset
    word = math.gcd(16, run, target, source, *(stride for axis in axes for stride in axis[1:]))
    axes.insert(0, (run // word, word, word))
    count = math.prod(axis[0] for axis in axes)
    return np.array((target, source, count, word, axes + [(1, 0, 0)] * (32 - len(axes))), _STRIDED_COPY)


def _require_comparable(comparison: Comparison) -> None:
    got, expected = comparison.got, comparison.expected
    dense = got.flags.c_contiguous and expected.flags.c_contiguous
    if not dense or got.dtype.name not in _DTYPES or (got.dtype, got.size) != (expected.dtype, expected.size):
        raise ValueError(
            f"cannot compare {got.size} {got.dtype} with {expected.size} {expected.dtype}: "
            "both must be contiguous, and the same number of bytes or floats"
        )
