"""Which geometries have their arrays on a rank's device, within its memory."""

import gc
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from warptune.tasks.core.errors import call_spec
from warptune.tasks.core.values import Values
from warptune.tasks.runner.arena import Arena, shaped
from warptune.tasks.runner.backend import Backend, DeviceArray
from warptune.tasks.spec.dataset import Dataset, with_results
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.tolerance import as_bytes


class ArenaCache:
    """The arenas of a rank. The least recently used give way when memory is short."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._arenas: dict[int, Arena] = {}  # least recently used first

    def get(self, problem: int, operation: Operation, g: Values, fetch: Callable[[], Dataset]) -> Arena:
        arena = self._arenas.pop(problem, None) or self._build(operation, g, fetch(), None)
        for other in self._arenas.values():
            other.free_workspaces()
        self._arenas[problem] = arena
        return arena

    def refill(self, problem: int, fetch: Callable[[], Dataset]) -> Arena:
        """The same arrays with other contents, for one last use."""
        old = self._arenas.pop(problem)
        return self._build(old.operation, old.g, fetch(), old.give_up_arrays())

    def workspace(self, arena: Arena, size: int) -> DeviceArray:
        """A workspace, to which other geometries give way: whether it fits must not depend on what ran before."""
        self._make_room(arena.dataset.footprint + size, "the copies for checking and its workspace", arena)
        try:
            return arena.workspace(size)
        except MemoryError:
            if not self._evict_all(but=arena):
                raise
        return arena.workspace(size)

    def release(self, problems: Iterable[int]) -> None:
        for problem in problems:
            self._arenas.pop(problem, None)

    def _build(self, operation: Operation, g: Values, dataset: Dataset, recycled: Mapping[str, object] | None) -> Arena:
        self._make_room(dataset.footprint, "the copies for checking")
        try:
            return Arena(self._backend, operation, g, self._completed(operation, g, dataset), recycled)
        except MemoryError:
            if not self._evict_all():
                raise
        return self._build(operation, g, dataset, recycled)

    def _make_room(self, needed: int, including: str, but: Arena | None = None) -> None:
        """Evicts by counting, since a CPU grants memory that it does not have. `needed` covers `but`, which stays."""
        capacity = self._backend.capacity_bytes
        if needed > capacity:
            raise MemoryError(f"with {including} it needs {needed / 1e9:.3g} GB of {capacity / 1e9:.3g} GB")
        others = [problem for problem, arena in self._arenas.items() if arena is not but]
        while needed + sum(self._arenas[problem].dataset.footprint for problem in others) > capacity:
            del self._arenas[others.pop(0)]

    def _evict_all(self, but: Arena | None = None) -> bool:
        """Evicts every arena except `but`, and says whether there was any."""
        count = len(self._arenas)
        self._arenas = {problem: arena for problem, arena in self._arenas.items() if arena is but}
        gc.collect()
        return len(self._arenas) < count

    def _completed(self, operation: Operation, g: Values, dataset: Dataset) -> Dataset:
        """The dataset with the results of `gpu_reference`, if it was left to this rank."""
        if dataset.expected:
            return dataset
        return with_results(operation, g, dataset, partial(self._gpu_reference, operation, g))

    def _gpu_reference(self, operation: Operation, g: Values, arguments: Mapping[str, Any]) -> object:
        assert operation.gpu_reference is not None
        on_device = {
            name: value if isinstance(value, np.generic) else shaped(self._backend.upload(as_bytes(value), True), value)
            for name, value in arguments.items()
        }
        try:
            results: object = call_spec(f"{operation.name}: gpu_reference", operation.gpu_reference, g, on_device)
        finally:
            self._backend.download(self._backend.upload(np.zeros(1, np.uint8), True))  # raises if it broke the device
        if isinstance(results, Mapping):
            results = {name: self._backend.download(value) for name, value in results.items()}
        return results
