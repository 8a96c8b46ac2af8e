"""How a compiled Triton kernel is started, without Triton."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from warptune.tasks.compilers.jobs import CompileJob, Macros, SourceTree
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.triton.compat import DIVISOR, hidden_arguments


class Part(NamedTuple):
    """What one launch needs compiled. A job and its binary have one for each launch."""

    entry: str  # the kernel's name, and a number if it has been launched before
    code: str
    macros: Macros


def as_job(parts: Sequence[Part]) -> tuple[SourceTree, tuple[str, ...], Macros]:
    """The tree, entries and macros of the job that compiles these parts."""
    files = tuple((f"kernel{n or ''}.json", part.code.encode()) for n, part in enumerate(parts))
    macros = tuple((f"{n}:{name}" if n else name, text) for n, part in enumerate(parts) for name, text in part.macros)
    return SourceTree(files[0][0], files), tuple(part.entry for part in parts), macros


def parts_of(job: CompileJob) -> list[Part]:
    named = [(*name.rpartition(":")[::2], text) for name, text in job.macros]
    return [
        Part(entry, code.decode(), tuple((name, text) for number, name, text in named if int(number or 0) == n))
        for n, (entry, (_, code)) in enumerate(zip(job.entries, job.tree.files, strict=True))
    ]


def join_binaries(binaries: Sequence[bytes]) -> bytes:
    """Several binaries as one, behind a line that lists their sizes."""
    return b"".join([json.dumps(list(map(len, binaries))).encode() + b"\n"] * (len(binaries) > 1) + list(binaries))


def split_binary(binary: bytes) -> list[bytes]:
    if not binary.startswith(b"["):
        return [binary]
    sizes, _, rest = binary.partition(b"\n")
    return [rest[start:end] for start, end in itertools.pairwise(itertools.accumulate(json.loads(sizes), initial=0))]


class LaunchNeeds(NamedTuple):
    """What a launch needs that only the compiler knows."""

    threads: int
    shared: int
    scratch: int  # bytes of global memory for each block, as for tensor descriptors


class Descriptor(NamedTuple):
    """A `TensorDescriptor`, less its array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: tuple[int, ...]
    flags: tuple[bool, ...]  # see `compat.descriptor_flags`

    def decomposed(self, array: Any) -> list[Any]:
        """What stands for a tensor map on a GPU that has none."""
        return [array, *map(np.int64, self.shape + self.strides), *map(np.uint8, self.flags)]


MakeMap = Callable[[int, Descriptor, Any], Any]  # the tensor map of a kernel's nth descriptor, over an array


class Slot(NamedTuple):
    """A parameter of the kernel, as it was compiled."""

    name: str
    kind: str  # Triton's name for its type, or `constexpr`
    position: int | None  # among the arguments; None if the solver gives the value
    value: Any = None  # that value, or the one that was compiled in
    is_multiple: bool = False  # of DIVISOR
    descriptor: Descriptor | None = None  # if the array is passed as one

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
class CompiledLaunch(Launch):
    """A launch whose block and shared memory are the binary's `LaunchNeeds`."""

    slots: tuple[Slot, ...]

    def __init__(self, grid: Any, entry: str, slots: tuple[Slot, ...]) -> None:
        super().__init__(grid, 1, entry=entry)
        object.__setattr__(self, "slots", slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledLaunch, (self.grid, self.entry, self.slots)

    def parameters(self, arguments: Sequence[Any], scratch: Any, make_map: MakeMap | None = None) -> tuple[Any, ...]:
        passed, numbers = [], itertools.count()
        for slot in self.slots:
            values = slot.passed(arguments)
            if one := slot.descriptor:
                values = [make_map(next(numbers), one, *values)] if make_map else one.decomposed(*values)
                values += [*map(np.int32, one.shape), *map(np.int64, one.strides)]
            passed += values
        return *passed, *hidden_arguments(scratch, np.uint64(0))
