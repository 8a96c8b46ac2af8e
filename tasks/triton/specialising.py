"""What Triton's JIT would make of one call: the macros to compile it with, and the slots to launch it with.

A macro's text is packed code for a constant, and otherwise a type and a hint, as in `i32 D`. One that is named
`-option` is for the compiler. A keyword such as `num_stages` may go to the kernel as well.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from warptune.tasks.compilers.jobs import Macros
from warptune.tasks.core.errors import SpecError, describe_exception
from warptune.tasks.triton import compat
from warptune.tasks.triton.arguments import Number, Tensor, for_triton
from warptune.tasks.triton.kernel import Kernel
from warptune.tasks.triton.launch import CompiledLaunch, Descriptor, Slot
from warptune.tasks.triton.solver import Triton


@dataclass(frozen=True)
class Call:
    """A kernel with some or all of its arguments and options, by name."""

    solver: Triton
    kernel: Kernel
    given: Mapping[str, Any]
    not_keywords: Collection[str] = ()  # so not options of the compiler, whatever their names

    def adding(self, more: Mapping[str, Any]) -> "Call":
        plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in more.items()}
        return replace(self, given={**self.given, **plain})

    def macros(self, small_bytes: int) -> Macros:
        """`small_bytes`: see `compat.small_array_bytes`."""
        given, pack = self.given, self.kernel.pack
        parameters = [
            (
                name,
                pack(name, for_triton(given[name]))
                if kind == "constexpr"
                else f"{kind} {_hint(hint, given[name], small_bytes)}",
            )
            for name, (kind, hint) in self._specialised.items()
        ]
        options = [
            (f"-{name}", pack(name, for_triton(given[name])))
            for name in compat.compiler_options()
            if given.get(name) is not None and name not in self.not_keywords
        ]
        return *parameters, *options

    def launch(self, entry: str, grid: object) -> CompiledLaunch:
        slots = tuple(
            self._slot(name, kind, hint == "D")
            for name, (kind, hint) in self._specialised.items()
            if kind != "constexpr" or isinstance(self.given[name], Number)
        )
        try:
            return CompiledLaunch(grid, entry, slots)
        except SpecError:
            raise self.solver.error(f"grid must return one to three whole numbers, not {grid!r}.") from None

    def _slot(self, name: str, kind: str, is_multiple: bool) -> Slot:
        value = self.given[name]
        if compat.is_descriptor(value):
            shape, strides, block = (tuple(map(int, one)) for one in (value.shape, value.strides, value.block_shape))
            descriptor = Descriptor(shape, strides, block, compat.descriptor_flags(value))
            return Slot(
                name, f"*{compat.type_name(value.base.spec.dtype)}", value.base.position, None, True, descriptor
            )
        position = value.position if isinstance(value, Tensor | Number) else None
        return Slot(name, kind, position, None if kind[0] == "*" else for_triton(value), is_multiple)

    @cached_property
    def _specialised(self) -> dict[str, compat.Specialisation]:
        """Each argument's specialisation, by Triton's rules and in the kernel's order, without compiler options."""
        given, names, error = self.given, self.kernel.parameters, self.solver.error
        for name in given.keys() & names.keys():
            self._require_passable(names[name], given[name])
        try:
            kinds = self.kernel.specialiser({name: for_triton(given.get(name)) for name in names})
        except (TypeError, KeyError, OverflowError, AssertionError, ValueError) as cause:
            raise error(f"Triton cannot take an argument ({describe_exception(cause)}).") from None
        for name, (kind, _) in zip(names, kinds, strict=True):
            if not isinstance(kind, str):
                raise error(f"{name} is a tuple. Pass its items one by one, or make it a tl.constexpr.")
            if name in given and (wanted := _misfit(kind, given[name])):
                what = "an array" if isinstance(given[name], Tensor) else repr(for_triton(given[name]))
                raise error(f"{name} is annotated as {kind}, and is given {what}. Give it {wanted}.")
        return {name: kind for name, kind in zip(names, kinds, strict=True) if name in given}

    def _require_passable(self, parameter: compat.JitParameter, value: Any) -> None:
        name, array = parameter.name, value.base if compat.is_descriptor(value) else value
        is_array = array is not value or isinstance(array, Tensor | np.ndarray) or hasattr(array, "data_ptr")
        if is_array and not (isinstance(array, Tensor) and array.position is not None):
            raise self.solver.error(f"{name} is an array that is none of the arguments. Add it in `prepare`.")
        if parameter.is_constexpr and (is_array or (isinstance(value, Number) and value.is_random)):
            what = "an array" if is_array else "random"
            raise self.solver.error(f"{name} is a tl.constexpr, but its argument, {array.name}, is {what}.")


def _hint(hint: str | None, value: object, small_bytes: int) -> str:
    """The binder's hint, and AMD's for a small array. An argument that is not to be specialised gets neither."""
    is_small = hint is not None and isinstance(value, Tensor) and value.spans_at_most(small_bytes)
    return "D" * (hint == "D") + "S" * is_small


def _misfit(kind: str, value: object) -> str:
    """What a parameter takes, if not `value`. Triton believes an annotation, and leaves checking to its launcher."""
    if kind == "constexpr" or compat.is_descriptor(value):
        return ""
    if kind.startswith("*"):
        return "" if isinstance(value, Tensor | None) else "an array or None"
    if kind.startswith(("fp", "bf")):
        return "" if isinstance(for_triton(value), int | float) else "a number"
    return "" if isinstance(for_triton(value), int) else "a whole number"
