"""How a compiled Triton kernel is started, without Triton."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from warptune.tasks.spec.solvers import Launch
from warptune.tasks.triton.compat import DIVISOR, hidden_arguments


class LaunchNeeds(NamedTuple):
    """What a launch needs that only the compiler knows."""

    threads: int
    shared: int
    scratch: int  # bytes of global memory for each block, as for tensor descriptors


class Slot(NamedTuple):
    """A parameter of the kernel, as it was compiled."""

    name: str
    kind: str  # Triton's name for its type, or `constexpr`
    position: int | None  # among the arguments; None if the solver gives the value
    value: Any = None  # that value, or the one that was compiled in
    is_multiple: bool = False  # of DIVISOR

    def passed(self, arguments: Sequence[Any]) -> list[Any]:
        """What is passed for an argument: nothing for a constant. Raises ValueError if the code does not fit it."""
        if self.kind.startswith("*"):
            return [np.uint64(0) if self.position is None else arguments[self.position]]
        value = self.value if self.position is None else arguments[self.position].item()
        if self.kind == "constexpr":
            if value != self.value:
                raise ValueError(f"{self.name} must be {self.value}, which Triton compiled in, not {value}.")
            return []
        if self.is_multiple and value % DIVISOR:
            raise ValueError(f"{self.name} must be a multiple of {DIVISOR}, as Triton assumed, not {value}.")
        return [self._scalar(value)]

    def _scalar(self, value: Any) -> Any:
        if self.kind == "bf16":
            return np.uint16(int(np.float32(value).view(np.uint32)) >> 16)  # Triton's launcher cuts it short too
        dtype = np.dtype(f"{self.kind[0]}{max(1, int(self.kind.lstrip('iufp')) // 8)}")
        if dtype.kind != "f" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise ValueError(f"{self.name} was compiled as {dtype}, which cannot hold {value}.")
        return dtype.type(value)


@dataclass(frozen=True, init=False)
class TritonLaunch(Launch):
    """A launch whose block and shared memory are the binary's `LaunchNeeds`."""

    slots: tuple[Slot, ...]

    def __init__(self, grid: Any, entry: str, slots: tuple[Slot, ...]) -> None:
        super().__init__(grid, 1, entry=entry)
        object.__setattr__(self, "slots", slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return TritonLaunch, (self.grid, self.entry, self.slots)

    def parameters(self, arguments: Sequence[Any], scratch: Any) -> tuple[Any, ...]:
        passed = [value for slot in self.slots for value in slot.passed(arguments)]
        return *passed, *hidden_arguments(scratch, np.uint64(0))
