"""One geometry's arguments and what must become of them."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from warptune.tasks.arrays.layouts import Array, Bytes, Layout
from warptune.tasks.core.dtypes import is_array
from warptune.tasks.spec.operation import Out
from warptune.tasks.spec.tolerance import Accuracy, Tolerance, accuracy_of, as_bytes, poison_for, worse

SEARCH_SEED, RECHECK_SEED = 0, 1  # finalists are checked again on inputs that they have never seen


class Witness(NamedTuple):
    """A compiled config, whose results help to decide the expected ones of an operation with no reference."""

    config: str  # as text
    blocks: str  # its values less the compiler's options, as a key
    binary: bytes
    launches: tuple[Any, ...]
    is_trusted: bool  # whether it is the operation's `trusted_config`
    filled: tuple[str, ...]  # the arguments that its hook fills
    traits: tuple[str, ...]  # which of "dot" and "atomic" its code has


@dataclass(frozen=True, slots=True)
class Dataset:
    """One geometry's arguments for one seed, with the expected results and their tolerances."""

    arguments: Mapping[str, Any]  # arrays, NumPy scalars, None, and `Out`s with a tuple and a dtype
    expected: Mapping[str, Array] = field(default_factory=dict)  # empty while a GPU is still to compute it
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    making_s: float = field(default=0.0, compare=False)  # that the arguments took
    reference_fault: str = ""  # why agreeing with `expected` proves nothing, if it does not
    weak_spots: tuple[str, ...] = ()  # useless kernels that would pass
    further: tuple["Dataset", ...] = ()  # from the operation's `check_arguments`, with the seed of the recheck only
    maker: str = ""  # of a further one: which of those made it
    buffers: tuple[Bytes, ...] = ()  # behind the arguments that keep their strides, with zeros for outputs
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # of those arguments. All others are dense
    copied: tuple[str, ...] = ()  # how views were changed, for lack of `keep_strides`
    witnesses: tuple[Witness, ...] = ()  # in place of a reference, until a rank has called them
    disputes: tuple[str, ...] = ()  # among those
    odd_one_out: str = ""  # the trusted config, if they outvoted it

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the views, which pickle would make dense copies of."""
        state = {one.name: getattr(self, one.name) for one in fields(self)}
        state["arguments"] = {name: None if self._is_view(name) else one for name, one in self.arguments.items()}
        return _unpickled, (state,)

    @property
    def arrays(self) -> list[str]:
        return [name for name, value in self.arguments.items() if is_array(value)]

    @property
    def written(self) -> list[str]:
        """The outputs, and once the reference has run, the in-place arguments."""
        return list(self.expected) or [name for name, value in self.arguments.items() if isinstance(value, Out)]

    @property
    def footprint(self) -> int:
        """Bytes on a rank: each array, a copy to restore it from, and the expected results."""
        dense = sum(
            size_of(one) for name, one in self.arguments.items() if one is not None and name not in self.layouts
        )
        # A view that is written is compared as a dense copy, and the rest of its buffer with a third copy of that.
        results = sum(size_of(self.arguments[name]) * (1 + (name in self.layouts)) for name in self.written)
        written_buffers = {self.layouts[name].buffer for name in self.written if name in self.layouts}
        shared = sum(len(one) * (2 + (number in written_buffers)) for number, one in enumerate(self.buffers))
        return 2 * dense + shared + results + sum(tolerance.nbytes for tolerance in self.tolerances.values())

    @property
    def notes(self) -> list[str]:
        """What the user should know of its check."""
        fault = self.reference_fault and (
            f"{self.reference_fault}, so its results are not marked as checked. Choose other inputs or a wider "
            "dtype, or give the operation allow_non_finite=True if this is meant."
        )
        return [
            *(f"{change}. To pass it as it is, give the operation keep_strides=True." for change in self.copied),
            *self.disputes,
            *filter(None, [fault]),
            *(f"{spot}. Choose other inputs, or tighten the tolerance." for spot in self.weak_spots),
        ]

    def accuracy(self, result_of: Callable[[str], Array], whole: bool) -> Accuracy:
        """The worst of the outputs, which `result_of` gives by name."""
        each = (accuracy_of(result_of(name), one, self.tolerances[name], whole) for name, one in self.expected.items())
        return reduce(worse, each)

    def initial(self, name: str) -> Any:
        """What an argument holds when the kernel starts."""
        value = self.arguments[name]
        if not isinstance(value, Out):
            return value
        if name in self.expected:
            return poison_for(self.expected[name])
        scratch = np.empty(value.shape, value.dtype)
        as_bytes(scratch).fill(0xFF)
        return scratch

    def initial_buffer(self, number: int) -> Bytes:
        """What a buffer holds when the kernel starts."""
        outputs = [name for name, one in self.layouts.items() if one.buffer == number and not self._is_view(name)]
        buffer = self.buffers[number].copy() if outputs else self.buffers[number]
        for name in outputs:
            raw = self.layouts[name].raw()
            raw.on(buffer)[...] = self.initial(name).view(raw.dtype)
        return buffer

    def with_buffers(self, buffers: tuple[Bytes, ...]) -> "Dataset":
        views = {name: one.on(buffers[one.buffer]) for name, one in self.layouts.items() if self._is_view(name)}
        return replace(self, arguments={**self.arguments, **views}, buffers=buffers)

    def copy(self) -> "Dataset":
        """The same with arguments of its own, which may be changed."""
        arguments = {name: one if name in self.layouts else copy.copy(one) for name, one in self.arguments.items()}
        return replace(self, arguments=arguments).with_buffers(tuple(one.copy() for one in self.buffers))

    def _is_view(self, name: str) -> bool:
        return name in self.layouts and not isinstance(self.arguments[name], Out)


def _unpickled(state: dict[str, Any]) -> Dataset:
    return Dataset(**state).with_buffers(state["buffers"])


def size_of(value: Any) -> int:
    """The bytes of anything with a shape and a dtype."""
    return int(math.prod(map(int, value.shape)) * value.dtype.itemsize)
