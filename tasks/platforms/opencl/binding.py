"""Runs a solver on the caller's pyopencl arrays, in the queue of the first. It does not wait."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, NoReturn

import pyopencl as cl
from pyopencl.array import Array

from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.platforms.opencl import commands
from warptune.tasks.platforms.opencl.arrays import BufferView, Pointer
from warptune.tasks.runner.device.backend import LaunchError
from warptune.tasks.spec.parameters import ArgumentError, ArrayParameter, Parameter, ScalarParameter, describe
from warptune.tasks.spec.solvers import Launch

_QUEUE: ContextVar[Any] = ContextVar("queue")  # of the call in progress


def checked_call(
    parameters: Sequence[Parameter], run: Callable[..., object], is_written: Callable[[str], bool]
) -> Callable[[Sequence[Any]], object]:
    def call(given: Sequence[Any]) -> None:
        pairs = list(zip(parameters, given, strict=True))
        values = [one.convert(value) if isinstance(one, ScalarParameter) else _view(one, value) for one, value in pairs]
        arrays = {one.name: value for one, value in pairs if isinstance(one, ArrayParameter)}
        queue = _queue_of(arrays)
        token = _QUEUE.set(queue)
        try:
            # pyopencl's arrays carry the events of work in other queues.
            cl.enqueue_barrier(queue, wait_for=[event for one in arrays.values() for event in one.events])
            run(*values)
            done = cl.enqueue_marker(queue)
        except (cl.Error, LaunchError) as error:
            raise ArgumentError(f"the kernel cannot be launched: {error}.") from None
        finally:
            _QUEUE.reset(token)
        for array in arrays.values():
            array.add_event(done)

    return call


def compiled_function(
    binary: bytes, job: CompileJob, launches: Sequence[Launch], parameters: Sequence[Parameter], constants: object
) -> Callable[..., None]:
    names, lock = [one.name for one in parameters], threading.Lock()  # a kernel holds one set of arguments
    modules: dict[tuple[Any, Any], commands.Module] = {}

    def call(*values: Any) -> None:
        queue = _QUEUE.get()
        with lock:
            if (key := (queue.context, queue.device)) not in modules:
                if not job.target.startswith(f"{' '.join(queue.device.name.split())} "):
                    raise LaunchError(f"it was built for {job.target}, and the arrays are on {queue.device.name}")
                module = commands.Module(queue, binary)
                for launch in launches:
                    module.require_launchable(launch)
                modules[key] = module
            bound = commands.Call(queue, modules[key], launches, dict(zip(names, values, strict=True)))
            bound.set_arguments()
            bound.enqueue()

    return call


def _view(parameter: ArrayParameter, given: Any) -> BufferView:
    if not isinstance(given, Array) or not isinstance(given.base_data, cl.MemoryObjectHolder | None):
        raise ArgumentError(f"{parameter.name} must be a pyopencl array in a buffer, not {describe(given)}.")
    array = parameter.fit(given)
    return BufferView(array.shape, array.dtype, Pointer(array.base_data, array.offset), array.strides)


def _queue_of(arrays: dict[str, Any]) -> Any:
    queue = next((one.queue for one in arrays.values() if one.queue is not None), None)
    if queue is None or queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise ArgumentError("its first array must have an in-order queue. Give it one with `with_queue`.")
    for name, array in arrays.items():
        if array.context != queue.context:
            raise ArgumentError(f"{name} is in another OpenCL context than the first array.")
    return queue


def new_bytes(size: int) -> BufferView:
    return commands.allocate(_QUEUE.get(), size)


def upload(data: Any) -> BufferView:
    return commands.upload(_QUEUE.get(), data)


def download(array: BufferView) -> Any:
    return commands.download(_QUEUE.get(), array)


def from_device_tensor(name: str, tensor: Any) -> NoReturn:
    raise ArgumentError(f"{name} is a tensor on {tensor.device}, which OpenCL cannot read. Make it on the CPU.")


def on_current_stream() -> AbstractContextManager[object]:
    return nullcontext()
