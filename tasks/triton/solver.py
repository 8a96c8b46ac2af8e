"""A solver that is a Triton kernel. Importing this does not import Triton."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from warptune.tasks.core.devices import Kind
from warptune.tasks.core.errors import suggest
from warptune.tasks.core.platform import platform_of
from warptune.tasks.core.values import Values
from warptune.tasks.spec.solvers import Solver
from warptune.tasks.triton import compat, compiler, packing


@dataclass(kw_only=True, eq=False)
class Triton(Solver):
    """A `@triton.jit` function. `params` and `defines(g)` are passed to it by name, and the arguments fill the rest."""

    kernel: Any
    grid: Callable[..., object]  # (g, c)
    defines: Callable[[Values], Mapping[str, object]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_functions("defines")
        if not callable(self.grid):
            raise self.error("grid must be a function of (g, c) that returns one to three whole numbers.")
        compiler.toolchain()
        function, self.heuristics = self._unwrap(self.kernel)
        self.entry: str = function.__name__
        self._kernel_parameters: list[str] = function.arg_names
        self.code = self.pack(self.entry, function)
        for name in [*self.params, *self.heuristics]:
            self.require_parameter("params" if name in self.params else "@triton.heuristics", name)
        if set(self.params.get("num_ctas", ())) - {1}:
            raise self.error("clusters of blocks are not supported, so num_ctas can only be 1. Leave it out.")

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the functions that only the driver uses: Triton's objects in them cannot be pickled."""
        left_out = dict.fromkeys(("kernel", "heuristics", "grid", "defines", "applies", "valid"))
        return vars(self) | left_out | {"workspace": self.workspace and True}  # a rank asks only if there is one

    def runs_on(self, kind: Kind) -> bool:
        return platform_of(kind).runs_triton

    def pack(self, name: str, value: object) -> str:
        try:
            return packing.pack(name, value)
        except packing.PackingError as error:
            raise self.error(str(error)) from None

    def require_parameter(self, giver: str, name: object) -> None:
        if name not in (known := [*self._kernel_parameters, *compat.compiler_options()]):
            raise self.error(f"{giver} sets {name!r}, which {self.entry} does not take. {suggest(str(name), known)}")

    def _unwrap(self, kernel: Any) -> tuple[Any, dict[str, Callable[[dict[str, Any]], object]]]:
        """The function under any decorators, and their heuristics, outermost first."""
        heuristics: dict[str, Any] = {}
        while not compat.is_kernel(kernel):
            if compat.is_interpreted(kernel):
                raise self.error("an interpreted kernel cannot be tuned. Unset TRITON_INTERPRET.")
            if not hasattr(kernel, "fn") or not hasattr(kernel, "arg_names"):
                raise self.error(f"kernel must be a function under @triton.jit, not {kernel!r}.")
            heuristics |= compat.heuristics_of(kernel)
            kernel = kernel.fn
        if compat.is_gluon(kernel):
            raise self.error("Gluon kernels are not supported. Launch it from a wt.Python solver.")
        if any(
            one.kind is inspect.Parameter.VAR_POSITIONAL for one in inspect.signature(kernel.fn).parameters.values()
        ):
            raise self.error(f"{kernel.__name__} takes *arguments, which is not supported. Name each of them.")
        return kernel, heuristics
