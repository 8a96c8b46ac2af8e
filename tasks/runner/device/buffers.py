"""What kernels are given on a rank's device, between guards: arguments, prepared arguments and workspaces."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Bytes, Layout, address_of, guard_pattern, shaped
from warptune.tasks.runner.device.backend import Backend, Comparison, CorruptedError, DeviceArray
from warptune.tasks.spec.dataset import Dataset
from warptune.tasks.spec.operation import Out
from warptune.tasks.spec.tolerance import as_bytes, same_bytes

GUARD_BYTES = 4096
# As floats these are NaN and huge, and as integers -1 and huge: no one use of stale memory gets by on both.
FIRST_POISON, SECOND_POISON = 0xFF, 0x7F
_GUARD = 0xA5
UNTYPED = np.dtype("V1")  # for checking a signature: any pointer may take a workspace
_BEFORE, _DATA, _AFTER = slice(GUARD_BYTES), slice(GUARD_BYTES, -GUARD_BYTES), slice(-GUARD_BYTES, None)

# By an argument's name: the memory that starts with it, guards included, and the array that a kernel was given.
Pool = dict[str, tuple[DeviceArray, DeviceArray]]


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """One dense array, or the memory that some views share, as flat bytes. Only `live` is ever written."""

    backend: Backend
    names: tuple[str, ...]
    live: DeviceArray  # between its guards
    initial: DeviceArray
    guards: DeviceArray  # what both must hold, one after the other
    on_host: Callable[[], tuple[Bytes, Bytes]]  # makes `initial` and `guards` again

    @property
    def data(self) -> DeviceArray:
        return self.live[_DATA]

    def restore(self) -> None:
        self.backend.copy(self.data, self.initial)

    def intact_guards(self) -> list[Comparison]:
        return [Comparison(self.live[side], self.guards[side]) for side in (_BEFORE, _AFTER)]

    def describe_overrun(self) -> str:
        """How its guards were written; empty if they were not."""
        (initial, guards), name = self.on_host(), self.names[0]
        name = name if len(self.names) == 1 else f"the buffer of {', '.join(self.names)}"
        require_intact(self.backend, self.initial, initial)
        require_intact(self.backend, self.guards, guards)
        before, after = (self.backend.download(self.live[side]) != guards[side] for side in (_BEFORE, _AFTER))
        if before[0] or after[-1]:
            raise CorruptedError(f"it wrote at least {GUARD_BYTES} bytes outside {name}")
        if after.any():
            return f"wrote past the end of {name}: {int(after.argmax())} bytes after it"
        if before.any():
            return f"wrote before the start of {name}: {GUARD_BYTES - int(before.argmax())} bytes ahead of it"
        return ""


class DeviceArguments:
    """A dataset's arguments on a device. It takes the pool's memory and arrays where they fit, and leaves its own."""

    def __init__(self, backend: Backend, dataset: Dataset, pool: Pool) -> None:
        self.buffers: list[Buffer] = []
        self.buffer_of: dict[str, Buffer] = {}
        self.arguments: dict[str, Any] = dict(dataset.arguments)
        for names in _sharing_memory(dataset):
            on_host = partial(_on_host, dataset, names)
            initial, guards = (backend.upload(data, writable=False) for data in on_host())
            size, live = len(initial) + 2 * GUARD_BYTES, pool.get(names[0], ((), None))[0]
            buffer = Buffer(
                backend, names, live if len(live) == size else backend.allocate(size), initial, guards, on_host
            )
            self.buffers.append(buffer)
            for name in names:
                self.buffer_of[name], self.arguments[name] = buffer, _argument(dataset, name, buffer, pool)

    def restore(self) -> None:
        """Writes every array and its guards."""
        for buffer in self.buffers:
            buffer.restore()
            for side in (_BEFORE, _AFTER):
                buffer.backend.copy(buffer.live[side], buffer.guards[side])


@dataclass(slots=True)
class PreparedMemory:
    """What the prepared arguments of one config have in common, on all datasets."""

    pool: Pool = field(default_factory=dict)
    holder: object = None  # stands for those that the pool holds
    is_written: bool = False  # whether the kernel has changed an array that had values


class PreparedArrays:
    """What `prepare` made for one config and dataset. A `wt.Out` is scratch, and a kernel may write the others too."""

    def __init__(self, backend: Backend, dataset: Dataset, memory: PreparedMemory) -> None:
        self.dataset, self.memory, self._token = dataset, memory, object()
        self.placed = DeviceArguments(backend, dataset, memory.pool)
        buffers = self.placed.buffers
        self._scratch = [one for one in buffers if all(isinstance(dataset.arguments[name], Out) for name in one.names)]
        self._scratch = [one for one in self._scratch if one.names[0] not in dataset.layouts and len(one.initial)]
        self._given = [one for one in buffers if one not in self._scratch]
        guards = [guard for one in buffers for guard in one.intact_guards()]
        self._compare = backend.comparer(guards + [Comparison(one.data, one.initial) for one in self._given])

    def activate(self) -> None:
        if self.memory.holder is not self._token:
            self.memory.holder = self._token
            self.placed.restore()

    def poison(self, byte: int) -> None:
        for buffer in self._scratch:
            buffer.backend.fill(buffer.data, byte)

    def restore(self) -> None:
        for buffer in self._given if self.memory.is_written else ():
            buffer.restore()

    def find_damage(self) -> str:
        """How a guard was written, if one was. It also learns whether arrays must be restored before each call."""
        for index in sorted(self._compare()):
            if index < 2 * len(self.placed.buffers):
                return self.placed.buffers[index // 2].describe_overrun()
            self.memory.is_written = True
        return ""


class Workspace:
    """A solver's scratch memory, between guards."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self._whole = backend, backend.allocate(size + 2 * GUARD_BYTES)
        self.array = self._whole[GUARD_BYTES : GUARD_BYTES + size]
        intact = backend.upload(np.full(GUARD_BYTES, _GUARD, np.uint8), writable=False)
        guards = (self._whole[:GUARD_BYTES], self._whole[GUARD_BYTES + size :])
        self._compare = backend.comparer([Comparison(guard, intact) for guard in guards])
        self.restore_guards()

    def restore_guards(self) -> None:
        self._backend.fill(self._whole, _GUARD)

    def poison(self, byte: int) -> None:
        if len(self.array):
            self._backend.fill(self.array, byte)

    def find_damage(self) -> str:
        failed = self._compare()
        if not failed:
            return ""
        place = "past the end" if 1 in failed else "before the start"
        return f"wrote {place} of its {len(self.array):,}-byte workspace"


def require_intact(backend: Backend, on_device: DeviceArray, on_host: Bytes) -> None:
    """Raises CorruptedError if our own copy has changed: an earlier config's stray write is not this one's."""
    if not same_bytes(backend.download(on_device), on_host):
        raise CorruptedError("memory outside the kernel's arguments was overwritten")


def _sharing_memory(dataset: Dataset) -> Iterator[tuple[str, ...]]:
    yield from ((name,) for name in dataset.arrays if name not in dataset.layouts)
    for number in range(len(dataset.buffers)):
        yield tuple(name for name, layout in dataset.layouts.items() if layout.buffer == number)


def _on_host(dataset: Dataset, names: tuple[str, ...]) -> tuple[Bytes, Bytes]:
    first = names[0]
    guards = guard_pattern(dataset.arguments[first].dtype, list(dataset.arguments).index(first), 2 * GUARD_BYTES)
    if first in dataset.layouts:
        return dataset.initial_buffer(dataset.layouts[first].buffer), guards
    return as_bytes(dataset.initial(first)), guards


def _argument(dataset: Dataset, name: str, buffer: Buffer, pool: Pool) -> DeviceArray:
    layout: Layout | None = dataset.layouts.get(name)
    view = layout.on(buffer.data) if layout else shaped(buffer.data, dataset.arguments[name])
    live, former = pool.get(name, (None, None))
    if live is buffer.live and _outline(former, layout) == _outline(view, layout):
        view = former
    pool[name] = buffer.live, view
    return view


def _outline(array: DeviceArray, layout: Layout | None) -> tuple[object, ...]:
    return array.dtype, array.shape, array.strides, layout and address_of(array)
