"""Which geometries have their arrays on a rank's device, within its memory."""

import gc
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from warptune.tasks.arrays.layouts import shaped
from warptune.tasks.arrays.tensors import release_cached_memory, share_cupy_stream
from warptune.tasks.core.errors import call_spec
from warptune.tasks.core.values import Values
from warptune.tasks.runner.device.arena import Arena, KernelMemory
from warptune.tasks.runner.device.backend import Backend, DeviceArray
from warptune.tasks.spec.dataset import Dataset
from warptune.tasks.spec.dataset.arguments import as_given, reference_arguments, results_as_numpy
from warptune.tasks.spec.dataset.expected import with_results
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import Solver
from warptune.tasks.spec.tolerance import as_bytes

T = TypeVar("T")
_DATASETS_AT_ONCE = 3  # two with results, and one of unseen inputs


class ArenaCache:
    """The arenas of a rank. The least recently used give way when memory is short."""

    def __init__(self, backend: Backend, agree: Callable[[Operation, Values, Dataset], Dataset] | None = None) -> None:
        """`agree` gives the results of a dataset that has witnesses."""
        self._backend, self._agree = backend, agree
        self._arenas: dict[tuple[int, int], Arena] = {}  # by problem and seed, least recently used first

    def get(
        self, problem: int, seed: int, operation: Operation, g: Values, fetch: Callable[[], Dataset], workspace: int = 0
    ) -> Arena:
        """A dataset, in the kernel's arrays. Without room for several, it closes the geometry's other arenas."""
        arena = self._arenas.pop((problem, seed), None)
        siblings = [key for key in self._arenas if key[0] == problem]
        memory = self._arenas[siblings[0]].memory if siblings else None
        for key in siblings:
            sibling = self._arenas.pop(key)
            if self.has_room_for_several(sibling, workspace):
                self._arenas[key] = sibling
            else:
                sibling.close()
        arena = arena or self.build(operation, g, fetch(), memory)
        for other in self._arenas.values():
            if other.memory is not arena.memory:
                other.free_workspaces()
        self._arenas[problem, seed] = arena
        arena.activate()
        return arena

    def has_room_for_several(self, arena: Arena, workspace: int) -> bool:
        """Whether a geometry may keep all of its datasets on the device, beside `workspace` bytes."""
        return _DATASETS_AT_ONCE * arena.dataset.footprint + workspace <= self._backend.capacity_bytes

    def workspace(self, arena: Arena, size: int) -> DeviceArray:
        """A workspace, to which other geometries give way: whether it fits must not depend on what ran before."""
        self._make_room(arena.dataset.footprint + size, "the copies for checking and its workspace", arena)
        return self._evicting(partial(arena.workspace, size), but=arena)

    def prepare(self, arena: Arena, solver: Solver, c: Values) -> dict[str, Any]:
        """A config's arguments. Other geometries give way to what it prepares, as to a workspace."""
        return self._evicting(partial(arena.prepare, solver, c), but=arena)

    def release(self, problems: Collection[int]) -> None:
        self._arenas = {key: arena for key, arena in self._arenas.items() if key[0] not in problems}

    def build(self, operation: Operation, g: Values, dataset: Dataset, memory: KernelMemory | None) -> Arena:
        """An arena that the cache makes room for, and does not keep."""
        self._make_room(dataset.footprint, "the copies for checking")
        return self._evicting(
            lambda: Arena(self._backend, operation, g, self._completed(operation, g, dataset), memory)
        )

    def _make_room(self, needed: int, including: str, but: Arena | None = None) -> None:
        """Evicts by counting, since a CPU grants memory that it does not have. `needed` covers `but`, which stays."""
        capacity = self._backend.capacity_bytes
        if needed > capacity:
            raise MemoryError(f"with {including} it needs {needed / 1e9:.3g} GB of {capacity / 1e9:.3g} GB")
        others = [key for key, arena in self._arenas.items() if arena is not but]
        while needed + sum(self._arenas[key].dataset.footprint for key in others) > capacity:
            del self._arenas[others.pop(0)]

    def _evicting(self, allocate: Callable[[], T], but: Arena | None = None) -> T:
        """Calls `allocate`. If memory is short, evicts every arena except `but`, and calls it again."""
        try:
            return allocate()
        except MemoryError:
            if all(arena is but for arena in self._arenas.values()):
                raise
        self._arenas = {key: arena for key, arena in self._arenas.items() if arena is but}
        gc.collect()
        return allocate()

    def _completed(self, operation: Operation, g: Values, dataset: Dataset) -> Dataset:
        """The dataset with the results of `gpu_reference`, if it was left to this rank."""
        if operation.arrays == "torch" and self._backend.device.platform.arrays == "cupy":
            share_cupy_stream()
        if dataset.expected:
            return dataset
        if dataset.witnesses and self._agree:
            return self._agree(operation, g, dataset)
        completed = with_results(operation, g, dataset, partial(self._gpu_reference, operation, g))
        if operation.arrays == "torch":
            release_cached_memory()
        return completed

    def _gpu_reference(self, operation: Operation, g: Values, dataset: Dataset) -> object:
        buffers, on_device = [self._backend.upload(one, True) for one in dataset.buffers], reference_arguments(dataset)
        for name in dataset.arrays:
            if layout := dataset.layouts.get(name):
                on_device[name] = layout.on(buffers[layout.buffer])
            else:
                on_device[name] = shaped(self._backend.upload(as_bytes(on_device[name]), True), on_device[name])
        where = f"{operation.name}: {'gpu_reference' if operation.gpu_reference else 'reference'}"
        try:
            results = call_spec(
                where, operation.gpu_reference or operation.reference, g, as_given(operation, on_device)
            )
        finally:
            self._backend.download(self._backend.upload(np.zeros(1, np.uint8), True))  # raises if it broke the device
        if isinstance(on_host := results_as_numpy(where, results), Mapping):
            return {name: self._backend.download(value) for name, value in on_host.items()}
        return on_host
