"""One geometry's arrays on a rank's device: guarded, restorable and checkable."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from warptune.tasks.arrays.layouts import Array, Bytes, Layout, address_of, shaped
from warptune.tasks.arrays.tensors import as_tensor
from warptune.tasks.core.dtypes import limits_of
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.values import Values, as_key
from warptune.tasks.runner.device.backend import Backend, Comparison, CorruptedError, DeviceArray, LaunchError
from warptune.tasks.runner.device.buffers import (
    FIRST_POISON,
    Buffer,
    DeviceArguments,
    Pool,
    PreparedArrays,
    PreparedMemory,
    Workspace,
    require_intact,
)
from warptune.tasks.spec.dataset import Dataset
from warptune.tasks.spec.dataset.checks import custom_verdict
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.preparation import Arguments, derive, host_value
from warptune.tasks.spec.solvers import Solver
from warptune.tasks.spec.tolerance import as_bytes, as_reals, describe_mismatch, is_float

_SPOTS = 16  # in each array that a kernel writes, besides its first and last element
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class _Result:
    """An argument that a kernel writes."""

    name: str
    buffer: Buffer
    view: Layout | None  # its place in the buffer, unless it is all of that
    dense: DeviceArray  # the buffer's bytes, or for a view, room for a copy of its elements
    dense_layout: Layout
    expected: DeviceArray

    def restore(self) -> None:
        if self.view is None:
            return self.buffer.restore()
        self.copy_elements(self.buffer.data, self.buffer.initial)

    def copy_elements(self, target: DeviceArray, source: DeviceArray) -> None:
        """Copies a view between two versions of its buffer."""
        assert self.view is not None
        self.buffer.backend.copy_strided(target, self.view, source, self.view)

    def gather(self) -> None:
        if self.view is not None:
            self.buffer.backend.copy_strided(self.dense, self.dense_layout, self.buffer.data, self.view)

    def scatter(self) -> None:
        if self.view is not None:
            self.buffer.backend.copy_strided(self.buffer.data, self.view, self.dense, self.dense_layout)


@dataclass(frozen=True, slots=True)
class Spot:
    """One element that a kernel must write, as bytes on the device."""

    name: str
    element: int
    live: DeviceArray
    initial: DeviceArray

    def __str__(self) -> str:
        return f"element {self.element:,} of {self.name}"


@dataclass(slots=True)
class KernelMemory:
    """What a kernel is given. All datasets of a geometry share it, so no address or object tells one from another."""

    arrays: Pool = field(default_factory=dict)
    workspaces: dict[int, Workspace] = field(default_factory=dict)  # by size
    holder: object = None  # stands for the arena whose inputs the arrays hold
    drifting_repeats: int | None = None  # calls in a row that are known to drift, on some dataset
    # By solver and config: the memory that they have on all datasets, and each arena's arrays and call.
    prepared: dict[tuple[str, str], tuple[PreparedMemory, "_Calls"]] = field(default_factory=dict)
    in_use: PreparedArrays | None = None  # those of the kernel that was bound last


_Calls = WeakKeyDictionary[Any, tuple[PreparedArrays, dict[str, Any]]]


class Arena:
    """One dataset of a geometry on the device: what its arguments must hold before and after a call."""

    def __init__(
        self, backend: Backend, operation: Operation, g: Values, dataset: Dataset, memory: KernelMemory | None = None
    ) -> None:
        self.backend, self.operation, self.g, self.dataset = backend, operation, g, dataset
        self.memory, self._token = memory or KernelMemory(), object()
        self._placed = DeviceArguments(backend, dataset, self.memory.arrays)
        self.arguments = self._placed.arguments
        self._written = [self._result(name) for name in dataset.arguments if name in dataset.expected]
        self._in_place = [one for one in self._written if not isinstance(dataset.arguments[one.name], Out)]

        # A buffer with written views is compared with a copy that gets their elements, so only the rest can differ.
        self._copies = {
            buffer: backend.upload(buffer.on_host()[0], writable=True)
            for buffer in {one.buffer for one in self._written if one.view}
        }
        self._bounds = [(buffer, part) for buffer in self._placed.buffers for part in self._protected(buffer)]
        bounds = [part for _, part in self._bounds]
        results = [] if operation.check or not dataset.tolerances else [self._comparison(one) for one in self._written]
        self._compare_bounds = backend.comparer(bounds)
        self._compare_all = backend.comparer(bounds + results)
        self.in_place = [one.name for one in self._in_place]
        self.steady_repeats = 1  # calls in a row that are known not to drift
        self.activate()

    @property
    def needs_restoring(self) -> bool:
        """Whether the kernel changes its prepared arguments, so that no two calls may run in a row."""
        return self.memory.in_use is not None and self.memory.in_use.memory.is_written

    def prepare(self, solver: Solver, c: Values) -> dict[str, Any]:
        """The arguments of a config. From now on, what it has prepared is restored and checked with the rest."""
        self.memory.in_use = None
        if solver.prepare is None:
            return self.arguments
        key = solver.name, as_key(c)
        memory, calls = self.memory.prepared.setdefault(key, (PreparedMemory(), WeakKeyDictionary()))
        if self not in calls:
            calls[self] = self._prepared(solver, c, memory)
        self.memory.in_use, arguments = calls[self]
        self.memory.in_use.activate()
        return arguments

    def workspace(self, size: int) -> DeviceArray:
        if size not in self.memory.workspaces:
            self.memory.workspaces[size] = Workspace(self.backend, size)
        return self.memory.workspaces[size].array

    def free_workspaces(self, keep: int | None = None) -> None:
        self.memory.workspaces = {size: one for size, one in self.memory.workspaces.items() if size == keep}
        self.memory.prepared, self.memory.in_use = {}, None

    def activate(self) -> None:
        """Puts this dataset into the kernel's arrays, unless it is there."""
        if self.memory.holder is not self._token:
            self.memory.holder = self._token
            self._placed.restore()

    def reset(self, workspace_poison: int = FIRST_POISON) -> None:
        """Poisons the outputs and the scratch memory, and restores the in-place arguments."""
        self._restore(self._written)
        for scratch in filter(None, [*self.memory.workspaces.values(), self.memory.in_use]):
            scratch.poison(workspace_poison)

    def fill_outputs_plausibly(self) -> bool:
        """Gives each element of the outputs its neighbour's result, and says whether there are any such."""
        sizes = ((one, one.dense_layout.dtype.itemsize) for one in self._written)
        outputs = [(one, size) for one, size in sizes if one.name not in self.in_place and len(one.dense) > size]
        for one, size in outputs:
            one.gather()
            self.backend.copy(one.dense[:-size], one.expected[size:])
            one.scatter()
        return bool(outputs)

    def restore_in_place(self) -> None:
        self._restore(self._in_place)

    def restore_inputs(self) -> None:
        written = {one.buffer for one in self._written}
        for buffer in self._placed.buffers:
            if buffer not in written:
                buffer.restore()

    def restore_all(self) -> None:
        """Restores every array and guard, and forgets how the arguments drift, which a wrong kernel may have taught."""
        self.memory.holder = None
        self.activate()
        for workspace in self.memory.workspaces.values():
            workspace.restore_guards()
        for memory, _ in self.memory.prepared.values():
            memory.holder = None
        self.steady_repeats, self.memory.drifting_repeats = 1, None

    def rewrite(self) -> None:
        """Writes each array over itself, which leaves the caches the same whatever the arrays hold."""
        buffers = self._placed.buffers + (self.memory.in_use.placed.buffers if self.memory.in_use else [])
        arrays = [one.array for one in self.memory.workspaces.values()] + [one.live for one in buffers]
        spare = self.backend.allocate(min(_CHUNK_BYTES, max(map(len, arrays))))
        for array in arrays:
            for start in range(0, len(array), len(spare)):
                part = array[start : start + len(spare)]
                self.backend.copy(spare[: len(part)], part)
                self.backend.copy(part, spare[: len(part)])
        self.backend.download(spare[:1])  # it must outlive the queued copies

    def spots(self) -> list[Spot]:
        """Elements from all over the arrays that a kernel writes, and others every time."""
        rng, spots = np.random.default_rng(), []
        for one in self._written:
            count, size = self.arguments[one.name].size, self.arguments[one.name].itemsize
            spread = (np.arange(_SPOTS) + rng.random(_SPOTS)) * count // _SPOTS
            for element in dict.fromkeys([count - 1, 0, *map(int, rng.permutation(spread))]) if count else ():
                start = one.view.offset_of(element) if one.view else element * size
                part = slice(start, start + size)
                spots.append(Spot(one.name, element, one.buffer.data[part], one.buffer.initial[part]))
        return spots

    def find_fault(self) -> str:
        """What is wrong after one call that followed `reset`; empty if nothing is."""
        for one in self._written:
            one.gather()
        fault = self._describe(self._compare_all)
        if fault or self.operation.check is None:
            return fault
        if self.operation.arrays == "torch":
            expected = {one.name: shaped(one.expected, self.dataset.expected[one.name]) for one in self._written}
            return custom_verdict(self.operation, self.g, self.arguments, expected)
        after = {**self.dataset.arguments, **{one.name: self.download(one.name) for one in self._written}}
        return custom_verdict(self.operation, self.g, after, self.dataset.expected)

    def find_damage(self) -> str:
        """What is wrong with the inputs and the guards, after any number of calls; empty if nothing is."""
        return self._describe(self._compare_bounds)

    def has_drifted(self) -> bool:
        """Whether, of several calls in a row, the later ones had other work to do than the first.

        They did if they made infinities, NaNs, denormals or zeros, or changed nothing, as when sorting what is sorted.
        """
        pairs = [(self.download(name), self.dataset.expected[name]) for name in self.in_place]
        return all(np.array_equal(as_bytes(got), as_bytes(once)) for got, once in pairs) or any(
            _abnormal(got) > _abnormal(once) for got, once in pairs if is_float(once.dtype)
        )

    def download(self, name: str) -> Array:
        """What an argument holds now, as a dense array."""
        dataset, buffer = self._find(name)
        data = self.backend.download(buffer.data)
        if name in dataset.layouts:
            view: Array = dataset.layouts[name].on(data)
            return view.copy(order="F" if np.isfortran(dataset.expected.get(name, view)) else "C")
        array: Array = shaped(data, dataset.arguments[name])
        return array

    def overwrite(self, name: str, data: Bytes) -> None:
        """Sets an argument that is no view."""
        if len(data):
            self.backend.copy(self._find(name)[1].data, self.backend.upload(data, writable=False))

    def close(self) -> None:
        """Frees this arena's copies, though a sampler may still refer to it."""
        del self._placed, self._written, self._in_place, self._bounds, self._compare_bounds, self._compare_all
        del self.dataset, self.arguments, self._copies
        for _, calls in self.memory.prepared.values():
            calls.pop(self, None)

    def _find(self, name: str) -> tuple[Dataset, Buffer]:
        prepared = self.memory.in_use
        if prepared and name in prepared.placed.buffer_of:
            return prepared.dataset, prepared.placed.buffer_of[name]
        return self.dataset, self._placed.buffer_of[name]

    def _prepared(self, solver: Solver, c: Values, memory: PreparedMemory) -> tuple[PreparedArrays, dict[str, Any]]:
        def fetch(name: str) -> Any:
            if self.operation.arrays == "torch":
                return as_tensor(self.arguments[name])
            return host_value(self.operation, self.dataset.arguments[name])

        self._restore(self._written)
        a = Arguments(self.arguments, fetch, lambda name: address_of(self.arguments[name]))
        try:
            derived = derive(solver, self.g, c, a, self.dataset.written)
            arrays = PreparedArrays(self.backend, derived.as_dataset(self.operation, solver), memory)
        except SpecError as error:  # other configs may do better
            raise LaunchError(str(error)) from None
        return arrays, derived.merged(self.arguments, arrays.placed.arguments)

    def _result(self, name: str) -> _Result:
        buffer, view = self._placed.buffer_of[name], self.dataset.layouts.get(name)
        expected = self.dataset.expected[name]
        dense = self.backend.allocate(expected.nbytes) if view else buffer.data
        on_device = self.backend.upload(as_bytes(expected), writable=False)
        return _Result(name, buffer, view, dense, Layout.of(expected), on_device)

    def _protected(self, buffer: Buffer) -> list[Comparison]:
        """The parts that no kernel may write, and what they must hold."""
        if buffer not in self._copies and buffer.names[0] in self.dataset.expected:
            return buffer.intact_guards()
        return [*buffer.intact_guards(), Comparison(buffer.data, self._copies.get(buffer, buffer.initial))]

    def _restore(self, results: list[_Result]) -> None:
        for one in results:
            one.restore()
        if self.memory.in_use:
            self.memory.in_use.restore()

    def _comparison(self, result: _Result) -> Comparison:
        expected, tolerance = self.dataset.expected[result.name], self.dataset.tolerances[result.name]
        if not is_float(expected.dtype):
            return Comparison(result.dense, result.expected)
        real = as_reals(expected).dtype
        got, wanted, shifts = result.dense.view(real), result.expected.view(real), tolerance.shifts
        if shifts is not None:
            shifts = self.backend.upload(as_bytes(shifts), writable=False).view(shifts.dtype)
        return Comparison(got, wanted, tolerance.rtol, tolerance.atol, shifts)

    def _describe(self, compare: Callable[[], list[int]]) -> str:
        """Compares on the device, and says on the host how that failed."""
        for one in self._written:
            if one.view:
                one.copy_elements(self._copies[one.buffer], one.buffer.data)
        failed = compare()
        for scratch in filter(None, [*self.memory.workspaces.values(), self.memory.in_use]):
            if damage := scratch.find_damage():
                return damage
        for index in sorted(failed):
            if index < len(self._bounds):
                buffer = self._bounds[index][0]
                return buffer.describe_overrun() or self._describe_change(buffer)
            if fault := self._describe_result(self._written[index - len(self._bounds)]):
                return fault
        return ""

    def _describe_change(self, buffer: Buffer) -> str:
        live, wanted = self.backend.download(buffer.data), buffer.on_host()[0]
        first = buffer.names[0]
        if first not in self.dataset.layouts:
            element = int((live != wanted).argmax()) // self.arguments[first].itemsize
            return f"changed its input {first}: first at element {element}"
        wanted, views = wanted.copy(), {name: self.dataset.layouts[name].raw() for name in buffer.names}
        for name in views.keys() & self.dataset.expected.keys():
            views[name].on(wanted)[...] = views[name].on(live)
        for name, view in views.items():
            if (differs := view.on(live) != view.on(wanted)).any():
                return f"changed its input {name}: first at element {int(differs.argmax())}"
        if not (differs := live != wanted).any():
            raise CorruptedError("memory outside the kernel's arguments was overwritten")
        byte = int(differs.argmax()) - views[first].offset
        return f"wrote between the elements of {', '.join(views)}: {byte:+,} bytes from the start of {first}"

    def _describe_result(self, result: _Result) -> str:
        name, expected = result.name, self.dataset.expected[result.name]
        require_intact(self.backend, result.buffer.initial, result.buffer.on_host()[0])
        require_intact(self.backend, result.expected, as_bytes(expected))
        poison = self.dataset.initial(name) if isinstance(self.dataset.arguments[name], Out) else None
        return describe_mismatch(name, self.download(name), expected, self.dataset.tolerances[name], poison)


def _abnormal(array: Array) -> int:
    magnitudes = np.abs(as_reals(array))
    limits = limits_of(magnitudes.dtype)
    # Any long run of float16 passes through the denormals, and they cost nothing there.
    floor = 0 if magnitudes.dtype == np.float16 else limits.tiny
    with np.errstate(invalid="ignore"):  # bfloat16 warns of NaN
        return int(magnitudes.size - np.count_nonzero((magnitudes >= floor) & (magnitudes <= limits.max)))
