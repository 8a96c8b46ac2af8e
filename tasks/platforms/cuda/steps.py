"""One launch of a loaded kernel, as both a rank and a user's program start it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from warptune.tasks.platforms.cuda.context import Module
from warptune.tasks.runner.backend import DeviceArray, LaunchError
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.triton.launch import TritonLaunch

_MAX_DYNAMIC_SHARED, _PREFERRED_CARVEOUT = 8, 9  # CUfunction_attribute
_SHARED_WITHOUT_OPT_IN = 48 * 1024


class Step:
    """Raises LaunchError if the GPU would refuse it."""

    def __init__(self, cupy: Any, module: Module, launch: Launch) -> None:
        self._launch, self.grid, self.block, self.shared = launch, launch.grid, launch.block, launch.shared
        self._scratch_bytes, self._is_empty = 0, False
        if isinstance(launch, TritonLaunch):
            needs = module.triton_needs()
            self.block, self.shared = (needs.threads, 1, 1), needs.shared
            self._scratch_bytes = needs.scratch * math.prod(launch.grid)
            self._is_empty = min(launch.grid) == 0  # Triton's launcher then does nothing
        # CuPy would quietly raise a size of 0 to 1, and wrap a large one around.
        if not self._is_empty and not all(1 <= size < 2**31 for size in (*self.grid, *self.block, self.shared + 1)):
            raise LaunchError(f"sizes out of range ({self})")
        self._function = module.function(launch.entry or "")
        if self.shared:
            self._allow_shared(cupy.cuda.driver)

    def parameters(self, arguments: Sequence[Any], allocate: Callable[[int], DeviceArray]) -> tuple[Any, ...]:
        if not isinstance(self._launch, TritonLaunch):
            return tuple(arguments)
        return self._launch.parameters(arguments, allocate(self._scratch_bytes) if self._scratch_bytes else None)

    def queue(self, parameters: tuple[Any, ...], stream: Any = None) -> None:
        if not self._is_empty:
            self._function(self.grid, self.block, parameters, self.shared, stream)

    def _allow_shared(self, driver: Any) -> None:
        try:
            # Only ever raised, since other geometries' kernels share the function.
            if self.shared > driver.funcGetAttribute(_MAX_DYNAMIC_SHARED, self._function.ptr):
                driver.funcSetAttribute(self._function.ptr, _MAX_DYNAMIC_SHARED, self.shared)
            if isinstance(self._launch, TritonLaunch) and self.shared > _SHARED_WITHOUT_OPT_IN:
                driver.funcSetAttribute(self._function.ptr, _PREFERRED_CARVEOUT, 100)  # Triton prefers it to L1 too
        except RuntimeError as error:
            raise LaunchError(f"the GPU refused {self.shared} bytes of shared memory: {error}") from error

    def __str__(self) -> str:
        return f"{self._launch.entry}: grid={self.grid}, block={self.block}, shared={self.shared}"
