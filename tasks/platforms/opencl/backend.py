"""The back end for the first visible OpenCL device. Times come from its queue's events."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from warptune.tasks.arrays.layouts import Bytes, Layout
from warptune.tasks.core.devices import devices_of
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.host import largest_cache_bytes, usable_memory_bytes
from warptune.tasks.core.platform import platform_of
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.cpu.contention import ContentionMonitor
from warptune.tasks.platforms.opencl import commands, devices
from warptune.tasks.platforms.opencl.arrays import BufferView
from warptune.tasks.platforms.opencl.commands import Call, Module
from warptune.tasks.platforms.opencl.compiler import build
from warptune.tasks.runner.device.backend import BoundKernel, Comparison, CorruptedError, LaunchError, Step, Telemetry
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.spec.tolerance import floats_match

_TYPES = ("uint8", "uint32", "float16", "bfloat16", "float32", "float64")  # as the enum in helpers.cl
_SHARE_FOR_ARRAYS = 0.7  # OpenCL does not say how much is free
_LEAST_FLUSH_BYTES = 512 << 20  # GPUs' drivers often report only the first level of cache
_GPU_GROUP, _GROUPS_PER_UNIT, _CPU_RUN = 64, 32, 4096
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


class OpenClBackend:
    sample_us = 100.0
    max_repeats = 32

    def __init__(self, neighbours: int = 1, uses_doubles: bool = True) -> None:
        """`neighbours`: how many ranks share this machine's memory."""
        for variable in ("POCL_CPU_MAX_CU_COUNT", "POCL_MAX_PTHREAD_COUNT"):  # a thread for each of the rank's cores
            os.environ.setdefault(variable, str(len(os.sched_getaffinity(0))))
        with devices.nvidia_shown() if os.environ.get(devices.VARIABLE) else nullcontext():
            platform_of("opencl").require()
        listing, self.device = devices.visible()[0], devices_of("opencl")[0]
        device, self.slot, self._is_cpu = devices.installed()[listing], listing.slot, listing.is_cpu
        self.quantile, self.race_margin = (CpuBackend.quantile, CpuBackend.race_margin) if self._is_cpu else (0.5, 1.3)
        self.wake_s, self.fewest_samples = (CpuBackend.wake_s, CpuBackend.fewest_samples) if self._is_cpu else (0.0, 1)
        self.capacity_bytes = int(_SHARE_FOR_ARRAYS * device.global_mem_size)
        if self._is_cpu or device.host_unified_memory:
            self.capacity_bytes = min(self.capacity_bytes, usable_memory_bytes() // (2 * neighbours))
        try:
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self.queue = cl.CommandQueue(cl.Context([device]), properties=profiling)
            source = Path(__file__).with_name("helpers.cl").read_text()
            has_doubles = uses_doubles and "cl_khr_fp64" in device.extensions
            helpers = build(cl.Program(self.queue.context, source), [f"-DHAS_DOUBLES={int(has_doubles)}"])
            self._compare, self._copy_strided = (cl.Kernel(helpers, name) for name in ("compare", "copy_strided"))
            group = 1 if self._is_cpu else min(_GPU_GROUP, device.max_work_group_size)
            self._sizes = (group * _GROUPS_PER_UNIT * device.max_compute_units,), (group,)
            self._run = np.uint64(_CPU_RUN if self._is_cpu else 1)
            self._require_working_helpers()
        except (cl.Error, CorruptedError, MemoryError) as error:
            raise SetupError(f"cannot use {self.slot} ({self.device.name}): {error}. Check its driver.") from error
        self._contention = ContentionMonitor()

    @contextmanager
    def errors(self, of_candidate: bool = False) -> Iterator[None]:
        """Gives OpenCL's errors their meaning. `of_candidate`: they refuse it, and nothing has run."""
        try:
            yield
        except cl.Error as error:
            if error.code in _NO_MEMORY:
                raise MemoryError(str(error)) from None
            raise (LaunchError if of_candidate else CorruptedError)(str(error)) from None

    def allocate(self, size: int) -> BufferView:
        with self.errors():
            return commands.allocate(self.queue, size)

    def fill(self, array: BufferView, byte: int) -> None:
        if len(array):
            with self.errors():
                cl.enqueue_fill_buffer(self.queue, array.data.buffer, np.uint8(byte), array.data.ptr, len(array))

    def upload(self, data: Bytes, writable: bool) -> BufferView:
        with self.errors():
            return commands.upload(self.queue, data)

    def download(self, array: BufferView) -> npt.NDArray[Any]:
        with self.errors():
            return commands.download(self.queue, array)

    def copy(self, target: BufferView, source: BufferView) -> None:
        if target.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {source.nbytes} bytes into {target.nbytes}")
        if size := source.nbytes:
            to, of = target.data, source.data
            with self.errors():
                cl.enqueue_copy(self.queue, to.buffer, of.buffer, byte_count=size, src_offset=of.ptr, dst_offset=to.ptr)

    def copy_strided(self, target: BufferView, to: Layout, source: BufferView, of: Layout) -> None:
        axes = sorted(zip(to.shape, to.strides, of.strides, strict=True), key=lambda axis: abs(axis[1]))
        with self.errors():
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            table = cl.Buffer(self.queue.context, flags, hostbuf=np.array([*axes, (1, 0, 0)], np.int64))
            places = (*_place(target, to.offset), *_place(source, of.offset))
            count, size = np.uint64(math.prod(to.shape)), np.uint32(to.dtype.itemsize)
            self._launch(self._copy_strided, *places, table, count, self._run, size)

    def comparer(self, comparisons: Sequence[Comparison]) -> Callable[[], list[int]]:
        flags = self.allocate(4 * len(comparisons))
        calls = [self._comparison(one, flags, index) for index, one in enumerate(comparisons)]

        def failing() -> list[int]:
            self.fill(flags, 0)
            with self.errors():
                for arguments in calls:
                    self._launch(self._compare, *arguments)
                self.queue.finish()
            doubted = np.flatnonzero(self.download(flags.view(np.uint32))).tolist()
            return [index for index in doubted if not self._match_on_host(comparisons[index])]

        return failing

    def flush_caches(self) -> None:
        with self.errors():
            self._launch(self._compare, *self._reading_ballast)

    def load(self, binary: bytes) -> Module:
        with self.errors(of_candidate=True):
            return Module(self.queue, binary)

    def set_constant(self, module: Any, symbol: str, array: BufferView) -> None:
        raise LaunchError("OpenCL takes constant memory as a __constant parameter")

    def bind(self, module: Module, entry: str, launches: Sequence[Launch], arguments: Mapping[str, Any]) -> BoundKernel:
        named = [one if one.entry else Launch(one.grid, one.block, one.shared, entry) for one in launches]
        with self.errors(of_candidate=True):
            for launch in named:
                module.require_launchable(launch)
            return _Kernel(self, Call(self.queue, module, named, arguments))

    def bind_python(self, call: Callable[[], object]) -> BoundKernel:
        raise LaunchError("a wt.Python solver cannot run on an OpenCL device")

    def require_room_for_programs(self) -> None:
        pass

    def energy_meter(self) -> NoReturn:
        raise SetupError("--objective energy needs an NVIDIA GPU. Tune this device for time.")

    def telemetry(self) -> Telemetry:
        return self._contention.telemetry() if self._is_cpu else Telemetry()

    def warnings(self) -> list[str]:
        return []

    def _launch(self, helper: Any, *arguments: Any) -> None:
        for position, value in enumerate(arguments):
            helper.set_arg(position, value)
        cl.enqueue_nd_range_kernel(self.queue, helper, *self._sizes)

    def _comparison(self, one: Comparison, flags: BufferView, index: int) -> tuple[Any, ...]:
        """The arguments of `compare`."""
        got, expected = one.got, one.expected
        if (got.dtype, got.size) != (expected.dtype, expected.size):
            raise ValueError(f"cannot compare {got.size} {got.dtype} with {expected.size} {expected.dtype}")
        if got.dtype == np.uint8 and not (got.size | got.data.ptr | expected.data.ptr) % 4:
            got = got.view(np.uint32)
        shifts = None if one.shifts is None else one.shifts.data.buffer
        # Rounded down, as the host decides whatever the device doubts.
        rtol, atol = (np.nextafter(np.float32(min(x, _LARGEST_FLOAT)), np.float32(0)) for x in (one.rtol, one.atol))
        count, kind = np.uint64(got.size), np.uint32(_TYPES.index(got.dtype.name))
        places = (*_place(got), *_place(expected))
        return *places, shifts, count, self._run, rtol, atol, kind, flags.data.buffer, np.uint32(index)

    def _match_on_host(self, one: Comparison) -> bool:
        if one.got.dtype == np.uint8:
            return False
        shifts = None if one.shifts is None else self.download(one.shifts)
        return floats_match(self.download(one.got), self.download(one.expected), one.rtol, one.atol, shifts)

    @cached_property
    def _reading_ballast(self) -> tuple[Any, ...]:
        """Arguments with which `compare` only reads, since written lines would be written back in a sample."""
        device = self.queue.device
        size = 2 * largest_cache_bytes() if self._is_cpu else max(3 * device.global_mem_cache_size, _LEAST_FLUSH_BYTES)
        ballast = self.allocate(min(size, device.global_mem_size // 8) // 4 * 4)
        self.fill(ballast, 0)
        return self._comparison(Comparison(ballast, ballast), self.allocate(4), 0)

    def _require_working_helpers(self) -> None:
        """Runs each once, which also keeps a driver that compiles at the first launch out of configs' deadlines."""
        data = np.arange(8, dtype=np.uint8)
        source, target, wanted = (self.upload(one, True) for one in (data, data, data[::-1]))
        self.copy_strided(target, Layout.of(data), source, Layout((8,), (-1,), data.dtype, 7))
        if self.comparer([Comparison(target, wanted), Comparison(target, source)])() != [1]:
            raise CorruptedError("warptune's own kernels give wrong results on it")


class _Kernel:
    is_host_bound = False

    def __init__(self, backend: OpenClBackend, call: Call) -> None:
        self._backend, self._call = backend, call

    def run(self) -> float:
        return self.sample(1, 1, None)[0]

    def sample(self, repeats: int, count: int, before: Callable[[], None] | None) -> list[float]:
        samples = []
        for _ in range(count):
            if before:
                before()
            with self._held_back() as gate:
                calls = [self._call.enqueue(gate) for _ in range(repeats)]
            with self._backend.errors():
                # From a call's first launch to its last. The driver's pauses between calls are no kernel's doing.
                samples.append(sum(one[-1].profile.end - one[0].profile.start for one in calls) / repeats / 1e3)
        return samples

    def interleave(self, steps: Sequence[Step]) -> None:
        with self._held_back() as gate:
            for step in steps:
                if step:
                    self._backend.copy(*step)
                else:
                    self._call.enqueue(gate)

    @contextmanager
    def _held_back(self) -> Iterator[list[Any]]:
        """Gives an event that holds launches back until all are queued, and then waits for them."""
        backend = self._backend
        self._call.set_arguments()
        with backend.errors():
            gate = cl.UserEvent(backend.queue.context)
            try:
                with backend.errors(of_candidate=True):
                    yield [gate]
            finally:
                gate.set_status(cl.command_execution_status.COMPLETE)
                backend.queue.finish()


def _place(array: BufferView, offset: int = 0) -> tuple[Any, np.uint64]:
    return array.data.buffer, np.uint64(array.data.ptr + offset)


def open_backend(
    operations: object, solvers: object, scratch: Path, neighbours: int, former_bytes: int
) -> OpenClBackend:
    return OpenClBackend(neighbours)
