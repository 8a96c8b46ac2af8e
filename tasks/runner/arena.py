"""One geometry's arrays on a rank's device: guarded, restorable and checkable."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warptune.tasks.core.dtypes import limits_of
from warptune.tasks.core.values import Values
from warptune.tasks.runner.backend import Backend, Bytes, Comparison, CorruptedError, DeviceArray
from warptune.tasks.runner.workspace import FIRST_POISON, GUARD_BYTES, Workspace
from warptune.tasks.spec.dataset import Dataset, custom_verdict
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.tolerance import Array, as_bytes, as_reals, describe_mismatch, is_float, same_bytes

_BEFORE, _DATA, _AFTER = slice(GUARD_BYTES), slice(GUARD_BYTES, -GUARD_BYTES), slice(-GUARD_BYTES, None)
_SPOTS = 16  # in each array that a kernel writes, besides its first and last element
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class _Frame:
    """One array argument, as flat bytes on the device. Only `live` is ever written."""

    name: str
    live: DeviceArray  # between its guards
    initial: DeviceArray
    guards: DeviceArray  # what both must hold, one after the other
    expected: DeviceArray | None  # None for an input

    def protected(self) -> list[Comparison]:
        """The parts that no kernel may write, and what they must hold."""
        guards = [Comparison(self.live[side], self.guards[side]) for side in (_BEFORE, _AFTER)]
        return guards if self.expected is not None else [*guards, Comparison(self.live[_DATA], self.initial)]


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

    arrays: dict[str, tuple[DeviceArray, DeviceArray]] = field(default_factory=dict)  # with guards, and as arguments
    workspaces: dict[int, Workspace] = field(default_factory=dict)  # by size
    holder: object = None  # stands for the arena whose inputs the arrays hold
    drifting_repeats: int | None = None  # calls in a row that are known to drift, on some dataset


class Arena:
    """One dataset of a geometry on the device: what its arguments must hold before and after a call."""

    def __init__(
        self, backend: Backend, operation: Operation, g: Values, dataset: Dataset, memory: KernelMemory | None = None
    ) -> None:
        self.backend, self.operation, self.g, self.dataset = backend, operation, g, dataset
        self.memory, self._token = memory or KernelMemory(), object()
        self._frames: dict[str, _Frame] = {}
        self.arguments: dict[str, Any] = {}
        for name, value in dataset.arguments.items():
            self.arguments[name] = value if isinstance(value, np.generic) else self._place(name)
        self._written = [frame for frame in self._frames.values() if frame.expected is not None]
        self._in_place = [frame for frame in self._written if not isinstance(dataset.arguments[frame.name], Out)]

        self._bounds = [(frame, part) for frame in self._frames.values() for part in frame.protected()]
        bounds = [part for _, part in self._bounds]
        results = [] if operation.check or not dataset.tolerances else [self._result(frame) for frame in self._written]
        self._compare_bounds = backend.comparer(bounds)
        self._compare_all = backend.comparer(bounds + results)
        self.in_place = [frame.name for frame in self._in_place]
        self.steady_repeats = 1  # calls in a row that are known not to drift
        self.activate()

    @property
    def _workspaces(self) -> dict[int, Workspace]:
        return self.memory.workspaces

    def workspace(self, size: int) -> DeviceArray:
        if size not in self._workspaces:
            self._workspaces[size] = Workspace(self.backend, size)
        return self._workspaces[size].array

    def free_workspaces(self, keep: int | None = None) -> None:
        self.memory.workspaces = {size: one for size, one in self._workspaces.items() if size == keep}

    def activate(self) -> None:
        """Puts this dataset into the kernel's arrays, unless it is there."""
        if self.memory.holder is not self._token:
            self.memory.holder = self._token
            self._restore(list(self._frames.values()))
            for frame, side in itertools.product(self._frames.values(), (_BEFORE, _AFTER)):
                self.backend.copy(frame.live[side], frame.guards[side])

    def reset(self, workspace_poison: int = FIRST_POISON) -> None:
        """Poisons the outputs and the workspaces, and restores the in-place arguments."""
        self._restore(self._written)
        for workspace in self._workspaces.values():
            workspace.poison(workspace_poison)

    def fill_outputs_plausibly(self) -> bool:
        """Gives each element of the outputs its neighbour's result, and says whether there are any such."""
        sizes = ((frame, self.arguments[frame.name].itemsize) for frame in self._written)
        outputs = [(one, size) for one, size in sizes if one.name not in self.in_place and len(one.initial) > size]
        for frame, size in outputs:
            assert frame.expected is not None
            self.backend.copy(frame.live[_DATA][:-size], frame.expected[size:])
        return bool(outputs)

    def restore_in_place(self) -> None:
        self._restore(self._in_place)

    def restore_all(self) -> None:
        """Restores every array and guard, and forgets how the arguments drift, which a wrong kernel may have taught."""
        self.memory.holder = None
        self.activate()
        for workspace in self._workspaces.values():
            workspace.restore_guards()
        self.steady_repeats, self.memory.drifting_repeats = 1, None

    def rewrite(self) -> None:
        """Writes each array over itself, which leaves the caches the same whatever the arrays hold."""
        arrays = [one.array for one in self._workspaces.values()] + [one.live for one in self._frames.values()]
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
        for frame in self._written:
            count, size = self.arguments[frame.name].size, self.arguments[frame.name].itemsize
            spread = (np.arange(_SPOTS) + rng.random(_SPOTS)) * count // _SPOTS
            for element in dict.fromkeys([count - 1, 0, *map(int, rng.permutation(spread))]) if count else ():
                part = slice(element * size, (element + 1) * size)
                spots.append(Spot(frame.name, element, frame.live[_DATA][part], frame.initial[part]))
        return spots

    def find_fault(self) -> str:
        """What is wrong after one call that followed `reset`; empty if nothing is."""
        fault = self._describe(self._compare_all())
        if fault or self.operation.check is None:
            return fault
        after = {**self.dataset.arguments, **{frame.name: self.download(frame.name) for frame in self._written}}
        return custom_verdict(self.operation, self.g, after, self.dataset.expected)

    def find_damage(self) -> str:
        """What is wrong with the inputs and the guards, after any number of calls; empty if nothing is."""
        return self._describe(self._compare_bounds())

    def has_drifted(self) -> bool:
        """Whether, of several calls in a row, the later ones had other work to do than the first.

        They did if they made infinities, NaNs, denormals or zeros, or changed nothing, as when sorting what is sorted.
        """
        pairs = [(self.download(frame.name), self.dataset.expected[frame.name]) for frame in self._in_place]
        return all(np.array_equal(as_bytes(got), as_bytes(once)) for got, once in pairs) or any(
            _abnormal(got) > _abnormal(once) for got, once in pairs if is_float(once.dtype)
        )

    def download(self, name: str) -> Array:
        like = self.dataset.expected.get(name, self.dataset.arguments[name])
        array: Array = shaped(self.backend.download(self._frames[name].live[_DATA]), like)
        return array

    def overwrite(self, name: str, data: Bytes) -> None:
        if len(data):
            self.backend.copy(self._frames[name].live[_DATA], self.backend.upload(data, writable=False))

    def close(self) -> None:
        """Frees this arena's copies, though a sampler may still refer to it."""
        del self._frames, self._written, self._in_place, self._bounds, self._compare_bounds, self._compare_all
        del self.dataset, self.arguments

    def _place(self, name: str) -> DeviceArray:
        array = self.dataset.initial(name)
        size = array.nbytes + 2 * GUARD_BYTES
        live, argument = self.memory.arrays.get(name, ((), None))
        if len(live) != size:
            live, argument = self.backend.allocate(size), None
        view = shaped(live[_DATA], array)
        if argument is None or any(getattr(view, of) != getattr(argument, of) for of in ("dtype", "shape", "strides")):
            argument = view
        self.memory.arrays[name] = live, argument
        expected = self.dataset.expected.get(name)
        self._frames[name] = _Frame(
            name,
            live,
            self.backend.upload(as_bytes(array), writable=False),
            self.backend.upload(self._guards(name, array), writable=False),
            None if expected is None else self.backend.upload(as_bytes(expected), writable=False),
        )
        return argument

    def _guards(self, name: str, array: Array) -> Bytes:
        """Makes guards of ordinary numbers that differ per array, since `y[n] += x[n]` would leave a NaN as it was."""
        rng = np.random.default_rng(list(self.dataset.arguments).index(name))
        if is_float(array.dtype):
            real = as_reals(array).dtype
            return as_bytes(rng.uniform(1.1, 1.9, 2 * GUARD_BYTES // real.itemsize).astype(real))
        return rng.integers(1, 255, 2 * GUARD_BYTES, dtype=np.uint8)

    def _restore(self, frames: list[_Frame]) -> None:
        for frame in frames:
            self.backend.copy(frame.live[_DATA], frame.initial)

    def _result(self, frame: _Frame) -> Comparison:
        assert frame.expected is not None
        expected, tolerance = self.dataset.expected[frame.name], self.dataset.tolerances[frame.name]
        if not is_float(expected.dtype):
            return Comparison(frame.live[_DATA], frame.expected)
        real = as_reals(expected).dtype
        got, wanted, shifts = frame.live[_DATA].view(real), frame.expected.view(real), tolerance.shifts
        if shifts is not None:
            shifts = self.backend.upload(as_bytes(shifts), writable=False).view(shifts.dtype)
        return Comparison(got, wanted, tolerance.rtol, tolerance.atol, shifts)

    def _describe(self, failed: list[int]) -> str:
        """Says on the host how the comparisons that `failed` on the device did so."""
        for workspace in self._workspaces.values():
            if damage := workspace.find_damage():
                return damage
        for index in sorted(failed):
            if index < len(self._bounds):
                return self._describe_damage(self._bounds[index][0])
            if fault := self._describe_result(self._written[index - len(self._bounds)]):
                return fault
        return ""

    def _describe_damage(self, frame: _Frame) -> str:
        initial = self.dataset.initial(frame.name)
        guards, live = self._guards(frame.name, initial), self.backend.download(frame.live)
        self._require_intact(frame.initial, as_bytes(initial))
        self._require_intact(frame.guards, guards)
        before, after = (live[side] != guards[side] for side in (_BEFORE, _AFTER))
        if before[0] or after[-1]:
            raise CorruptedError(f"it wrote at least {GUARD_BYTES} bytes outside {frame.name}")
        if after.any():
            return f"wrote past the end of {frame.name}: {int(after.argmax())} bytes after it"
        if before.any():
            return f"wrote before the start of {frame.name}: {GUARD_BYTES - int(before.argmax())} bytes ahead of it"
        element = int((live[_DATA] != as_bytes(initial)).argmax()) // initial.itemsize
        return f"changed its input {frame.name}: first at element {element}"

    def _describe_result(self, frame: _Frame) -> str:
        name, expected = frame.name, self.dataset.expected[frame.name]
        initial = self.dataset.initial(name)
        self._require_intact(frame.initial, as_bytes(initial))
        self._require_intact(frame.expected, as_bytes(expected))
        poison = initial if isinstance(self.dataset.arguments[name], Out) else None
        return describe_mismatch(name, self.download(name), expected, self.dataset.tolerances[name], poison)

    def _require_intact(self, on_device: DeviceArray, on_host: Bytes) -> None:
        """Raises CorruptedError if our own copy has changed: an earlier config's stray write is not this one's."""
        if not same_bytes(self.backend.download(on_device), on_host):
            raise CorruptedError("memory outside the kernel's arguments was overwritten")


def shaped(data: Any, like: Array) -> Any:
    """Flat bytes, seen with the dtype, shape and order of `like`."""
    typed = data.view(like.dtype)
    return typed.reshape(like.shape) if like.flags.c_contiguous else typed.reshape(like.shape[::-1]).T


def _abnormal(array: Array) -> int:
    magnitudes = np.abs(as_reals(array))
    limits = limits_of(magnitudes.dtype)
    # Any long run of float16 passes through the denormals, and they cost nothing there.
    floor = 0 if magnitudes.dtype == np.float16 else limits.tiny
    with np.errstate(invalid="ignore"):  # bfloat16 warns of NaN
        return int(magnitudes.size - np.count_nonzero((magnitudes >= floor) & (magnitudes <= limits.max)))
