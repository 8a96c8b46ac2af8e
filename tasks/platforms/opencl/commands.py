"""One OpenCL queue's memory and launches, for ranks and for callable kernels alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from warptune.tasks.arrays.layouts import Bytes
from warptune.tasks.platforms.opencl.arrays import BufferView, Pointer
from warptune.tasks.platforms.opencl.compiler import build
from warptune.tasks.runner.device.backend import LaunchError
from warptune.tasks.spec.solvers import Launch


def allocate(queue: Any, size: int) -> BufferView:
    if size > (most := queue.device.max_mem_alloc_size):
        raise MemoryError(f"{size:,} bytes are more than the {most:,} that the device allows in one buffer")
    return BufferView((size,), np.uint8, Pointer(cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(size, 1))))


def upload(queue: Any, data: Bytes) -> BufferView:
    array = allocate(queue, len(data))
    if len(data):
        cl.enqueue_copy(queue, array.data.buffer, np.ascontiguousarray(data))
    return array


def download(queue: Any, array: BufferView) -> npt.NDArray[Any]:
    low, high = array.extent()
    data = np.empty(high - low, np.uint8)
    if len(data):
        cl.enqueue_copy(queue, data, array.data.buffer, src_offset=array.data.ptr + low)
    return np.ndarray(array.shape, array.dtype, data, -low, array.strides)


class Module:
    """A binary, loaded for one device."""

    def __init__(self, queue: Any, binary: bytes) -> None:
        self._device = queue.device
        self._program = build(cl.Program(queue.context, [queue.device], [binary]))
        self._kernels: dict[str, Any] = {}

    def kernel(self, entry: str) -> Any:
        if entry not in self._kernels:
            if entry not in self._program.kernel_names.split(";"):
                raise LaunchError(f"the program has no __kernel {entry}")
            self._kernels[entry] = cl.Kernel(self._program, entry)
        return self._kernels[entry]

    def require_launchable(self, launch: Launch) -> None:
        """Raises LaunchError for what some drivers would answer with an abort."""
        kernel, info = self.kernel(launch.entry or ""), cl.kernel_work_group_info
        if launch.shared:
            raise LaunchError("OpenCL takes no shared=. Declare a __local array in the kernel, with a macro as size")
        if min(*launch.grid, *launch.block) < 1 or max(launch.grid) >= 2**32:
            raise LaunchError(f"a grid of {launch.grid} work-groups of {launch.block} cannot be launched")
        x, y, z = launch.block
        if x * y * z > (most := kernel.get_work_group_info(info.WORK_GROUP_SIZE, self._device)):
            raise LaunchError(f"a work-group has {x * y * z:,} work-items, and this kernel may have {most:,}")
        used, most = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, self._device), self._device.local_mem_size
        if used > most:
            raise LaunchError(f"it needs {used:,} bytes of local memory, and the device has {most:,}")


class Call:
    """A module's launches, with their arguments."""

    def __init__(self, queue: Any, module: Module, launches: Sequence[Launch], arguments: Mapping[str, Any]) -> None:
        self._queue, self._arguments = queue, arguments  # a sub-buffer must not outlive its buffer
        self._values = {name: _as_argument(queue.device, name, value) for name, value in arguments.items()}
        self._launches = [
            (module.kernel(one.entry or ""), tuple(np.multiply(one.grid, one.block).tolist()), one.block)
            for one in launches
        ]

    def set_arguments(self) -> None:
        """Must precede `enqueue`, since other calls share the module's kernels."""
        for kernel, _, _ in self._launches:
            if kernel.num_args != len(self._values):
                raise LaunchError(f"{kernel.function_name} takes {kernel.num_args} arguments, not {len(self._values)}")
            for position, (name, value) in enumerate(self._values.items()):
                try:
                    kernel.set_arg(position, value)
                except cl.Error as error:
                    raise LaunchError(f"{name} does not fit its parameter of {kernel.function_name}: {error}") from None

    def enqueue(self, after: Sequence[Any] | None = None) -> list[Any]:
        """Queues one call, and returns the event of each launch."""
        return [
            cl.enqueue_nd_range_kernel(self._queue, kernel, size, block, None, after)
            for kernel, size, block in self._launches
        ]


def _as_argument(device: Any, name: str, value: Any) -> Any:
    if not isinstance(value, BufferView):
        return None if value is None else value.tobytes()
    buffer, start, alignment = value.data.buffer, value.data.ptr, device.mem_base_addr_align // 8
    if not start or not value.size:
        return buffer
    if start % alignment or value.extent()[0] < 0:
        raise LaunchError(
            f"{name} is a view that OpenCL cannot point at: it must start at a multiple of {alignment} bytes in its "
            "buffer, and have no negative stride. Pass the whole array and an offset"
        )
    if (parent := buffer.associated_memobject) is not None:  # a sub-buffer cannot be divided again
        return parent.get_sub_region(buffer.offset + start, buffer.size - start)
    # A memory pool's buffers lack the method.
    return cl.Buffer.from_int_ptr(buffer.int_ptr).get_sub_region(start, buffer.size - start)
