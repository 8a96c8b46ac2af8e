"""Which geometries have their arrays on a rank's device, within its memory."""

import gc
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from warptune.tasks.backends.base import Backend
from warptune.tasks.checking import as_bytes
from warptune.tasks.dataset import Dataset, reference_arguments, with_results
from warptune.tasks.spec import Operation, call_spec
from warptune.tasks.values import Values
from warptune.tasks.workspace import Workspace, shaped


class Residents:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._workspaces: dict[int, Workspace] = {}  # least recently used first

    def get(self, problem: int, operation: Operation, g: Values, fetch: Callable[[], Dataset]) -> Workspace:
        workspace = self._workspaces.pop(problem, None) or self._build(operation, g, fetch(), None)
        self._workspaces[problem] = workspace
        return workspace

    def refill(self, problem: int, fetch: Callable[[], Dataset]) -> Workspace:
        """The same arrays with other contents, for one last use."""
        old = self._workspaces.pop(problem)
        return self._build(old.operation, old.g, fetch(), old.give_up_arrays())

    def release(self, problems: Iterable[int]) -> None:
        for problem in problems:
            self._workspaces.pop(problem, None)

    def _build(
        self, operation: Operation, g: Values, dataset: Dataset, recycled: Mapping[str, object] | None
    ) -> Workspace:
        needed, capacity = dataset.footprint, self._backend.capacity_bytes
        if needed > capacity:
            raise MemoryError(f"with the copies for checking it needs {needed / 1e9:.3g} GB of {capacity / 1e9:.3g} GB")
        while needed + sum(workspace.dataset.footprint for workspace in self._workspaces.values()) > capacity:
            del self._workspaces[next(iter(self._workspaces))]
        try:
            return Workspace(self._backend, operation, g, self._completed(operation, g, dataset), recycled)
        except MemoryError:
            if not self._workspaces:
                raise
        self._workspaces.clear()
        gc.collect()
        return self._build(operation, g, dataset, recycled)

    def _completed(self, operation: Operation, g: Values, dataset: Dataset) -> Dataset:
        """With the results of `gpu_reference`, if it was left to this rank."""
        if dataset.expected:
            return dataset
        assert operation.gpu_reference is not None
        on_device = {
            name: value if isinstance(value, np.generic) else shaped(self._backend.upload(as_bytes(value), True), value)
            for name, value in reference_arguments(dataset).items()
        }
        try:
            results: object = call_spec(f"{operation.name}: gpu_reference", operation.gpu_reference, g, on_device)
        finally:
            self._backend.download(self._backend.upload(np.zeros(1, np.uint8), True))  # raises if it broke the device
        if isinstance(results, Mapping):
            results = {name: self._backend.download(value) for name, value in results.items()}
        return with_results(operation, g, dataset, results)
