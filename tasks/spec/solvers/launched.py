"""Solvers whose kernels start on a grid of blocks: CUDA, HIP and OpenCL."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from warptune.tasks.core.devices import Kind
from warptune.tasks.core.errors import SpecError, suggest
from warptune.tasks.spec.solvers.base import IDENTIFIER
from warptune.tasks.spec.solvers.compiled import CompiledSolver


@dataclass(frozen=True, slots=True, init=False)
class Launch:
    """How one GPU kernel starts.

    `grid`: one to three numbers of blocks.
    `block`: one to three numbers of threads.
    `shared`: bytes of dynamic shared memory.
    `entry`: which kernel, in a solver of several.
    """

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int
    entry: str | None

    def __init__(
        self, grid: int | Sequence[int], block: int | Sequence[int], shared: int = 0, entry: str | None = None
    ) -> None:
        if not isinstance(shared, numbers.Integral):
            raise SpecError(f"wt.Launch: shared must be a whole number of bytes, not {shared!r}.")
        object.__setattr__(self, "grid", _three_sizes("grid", grid))
        object.__setattr__(self, "block", _three_sizes("block", block))
        object.__setattr__(self, "shared", int(shared))
        object.__setattr__(self, "entry", entry)


@dataclass(kw_only=True, eq=False)
class LaunchedSolver(CompiledSolver):
    """A compiled solver whose kernels start on a grid.

    `entry`: the kernel's name, or a list of kernels that run in turn with the same arguments.
    `launch`: a function of `(g, c)` that gives a `Launch`, or a list of them.
    """

    launch: Callable[..., Launch | Sequence[Launch]]  # (g, c)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.launch):
            raise self.error("launch must be a function of (g, c) that returns wt.Launch(grid=, block=).")

    def with_entries(self, given: Any) -> tuple[Launch, ...]:
        """What `launch` gave, each with its entry: its own, the only one, or the one at its position."""
        launches = list(given) if isinstance(given, list | tuple) else [given]
        if not launches or not all(isinstance(launch, Launch) for launch in launches):
            raise self.error(f"launch must return a wt.Launch or a list of them, not {given!r}.")
        entries = self.entries * len(launches) if len(self.entries) == 1 else self.entries
        if len(entries) != len(launches) and not all(launch.entry for launch in launches):
            raise self.error(f"launch gave {len(launches)} launches for {len(entries)} entries. Set entry= on each.")
        return tuple(
            Launch(launch.grid, launch.block, launch.shared, launch.entry or entries[position])
            for position, launch in enumerate(launches)
        )


@dataclass(kw_only=True, eq=False)
class Cuda(LaunchedSolver):
    """A CUDA or HIP kernel, built by NVRTC, nvcc or hiprtc. Parameters reach it as macros.

    `constants`: a dict from `__constant__` variables to the input arrays that are copied there instead of being passed.
    `compiler`: `"nvcc"` for a file that NVRTC refuses, such as one with host code.
    """

    kind: ClassVar[Kind] = "cuda"

    constants: Mapping[str, str] = field(default_factory=dict)  # arguments' names, by __constant__ variable
    compiler: Literal["nvrtc", "nvcc"] = "nvrtc"

    @property
    def compiler_name(self) -> str:
        return "" if self.compiler == "nvrtc" else self.compiler

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compiler not in ("nvrtc", "nvcc"):
            raise self.error(
                f'compiler must be "nvrtc" or "nvcc", not {self.compiler!r}. CUDA_HOME chooses among nvccs.'
            )
        if not isinstance(self.constants, Mapping) or not all(
            isinstance(symbol, str) and IDENTIFIER.fullmatch(symbol) and isinstance(name, str)
            for symbol, name in self.constants.items()
        ):
            raise self.error("constants must be a dict from __constant__ variables to the names of arguments.")

    def parameters(self, arguments: Mapping[str, Any], workspace: Any) -> dict[str, Any]:
        for name in self.constants.values():
            if not getattr(arguments.get(name), "ndim", 0):
                raise self.error(f"constants names {name!r}, which is no input array. {suggest(name, arguments)}")
        passed = {name: value for name, value in arguments.items() if name not in self.constants.values()}
        return super().parameters(passed, workspace)


Hip = Cuda


@dataclass(kw_only=True, eq=False)
class OpenCL(LaunchedSolver):
    """An OpenCL kernel. Parameters reach it as macros, and a launch's grid counts work-groups."""

    kind: ClassVar[Kind] = "opencl"


def _three_sizes(name: str, given: Any) -> tuple[int, int, int]:
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, numbers.Integral) for size in sizes):
        raise SpecError(f"wt.Launch: {name} must be one to three whole numbers, not {given!r}. Divide with //.")
    x, y, z = (int(size) for size in [*sizes, 1, 1][:3])
    return x, y, z
