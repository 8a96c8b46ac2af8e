"""A solver that is a Python function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from warptune.tasks.core.devices import Kind
from warptune.tasks.core.platform import platform_of
from warptune.tasks.spec.solvers.base import Solver


@dataclass(kw_only=True, eq=False)
class Python(Solver):
    """A Python function, such as a call of a library or of a JIT compiler's kernel.

    `call`: a function of `(g, c, **arguments)` that writes into the outputs, which are NumPy or CuPy arrays.
    `gpu_call`: takes the place of `call` on a GPU.
    `device`: `"cpu"` or `"cuda"`, if it runs on only one.
    `build`: a function of `(g, c)` that compiles a config away from the ranks. Its result is pickled, and reaches
        `call` as `built`.
    """

    call: Callable[..., object]
    gpu_call: Callable[..., object] | None = None  # in place of `call`, on a GPU
    device: Kind | None = None
    build: Callable[..., object] | None = None  # (g, c). Its result reaches `call` as `built`

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.call):
            raise self.error("call must be a function of (g, c, **arguments).")
        self._require_functions("gpu_call", "build")
        if self.build is not None:
            self._require_signature("build")
        if self.device is not None:
            self._require_kind(self.device)

    def runs_on(self, kind: Kind) -> bool:
        if self.device:
            return kind == self.device
        return platform_of(kind).arrays in ("numpy", "cupy") and not platform_of(kind).is_emulated

    def with_built(self, parameters: Mapping[str, Any], built: Callable[[], object]) -> Mapping[str, Any]:
        """What `call` gets: `parameters`, and what `build` gave if there is one."""
        if self.build is None:
            return parameters
        if "built" in parameters:
            raise self.error("call gets the result of build as `built`, which is an argument too. Rename the argument.")
        return {**parameters, "built": built()}

    def call_on(self, kind: Kind) -> Callable[..., object]:
        return self.gpu_call if self.gpu_call and platform_of(kind).arrays == "cupy" else self.call
