"""A Triton kernel as a spec gives it: a jit function, and what its decorators add."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from warptune.tasks.core.errors import SpecError, describe_exception, suggest
from warptune.tasks.triton import compat, packing


class Kernel:
    def __init__(self, decorated: Any, error: Callable[[str], SpecError]) -> None:
        """`error` makes the solver's error from a text."""
        self._error = error
        self.heuristics: dict[str, Callable[[dict[str, Any]], object]] = {}  # outermost first
        self.tuner: compat.Tuner | None = None
        self.heuristics_above_tuner: list[str] = []
        for layer in (layers := layers_of(decorated))[:-1]:
            self.heuristics |= compat.heuristics_of(layer)
            if not self.tuner and (tuner := compat.tuner_of(layer)):
                self.tuner, self.heuristics_above_tuner = tuner, list(self.heuristics)
        self.original = function = layers[-1]
        if not compat.is_kernel(function):
            raise error(f"kernel must be a function under @triton.jit, not {function!r}.")
        if compat.is_gluon(function):
            raise error("Gluon kernels are not supported. Launch it from a wt.Python solver.")
        if compat.is_variadic(function):
            raise error(f"{function.__name__} takes *arguments, which is not supported. Name each of them.")
        self.name: str = function.__name__
        self.parameters = {one.name: one for one in compat.parameters_of(function)}
        self.code = self.pack(self.name, function)
        for name in self.heuristics:
            self.require_parameter("@triton.heuristics", name)

    @cached_property
    def specialiser(self) -> Callable[[dict[str, Any]], list[compat.Specialisation]]:
        try:
            return compat.specialiser(packing.unpack(self.code))
        except Exception as error:
            raise self._error(f"{self.name} cannot be rebuilt from its source: {describe_exception(error)}") from error

    def pack(self, name: str, value: object) -> str:
        try:
            return packing.pack(name, value)
        except packing.PackingError as error:
            raise self._error(str(error)) from None

    def takers(self, arguments: Collection[str], keywords: Collection[str]) -> tuple[list[str], list[str]]:
        """The parameter that each argument goes to, or "", and those that then lack a value.

        An argument goes to its name, and the others fill what `keywords` and the heuristics leave.
        """
        free = self.free(keywords)
        spare = iter(name for name in free if name not in arguments)
        takers = [name if name in free else next(spare, "") for name in arguments]
        return takers, [name for name, one in free.items() if name not in takers and not one.has_default]

    def free(self, keywords: Collection[str]) -> dict[str, compat.JitParameter]:
        return {name: one for name, one in self.parameters.items() if name not in (*keywords, *self.heuristics)}

    def require_parameter(self, giver: str, name: object) -> None:
        if name not in (known := [*self.parameters, *compat.compiler_options()]):
            raise self._error(f"{giver} sets {name!r}, which {self.name} does not take. {suggest(str(name), known)}")


def layers_of(decorated: Any) -> list[Any]:
    """A kernel's decorators, outermost first, and then the jit function, or whatever else is under them."""
    layer = compat.as_compiled(decorated)
    is_decorator = not compat.is_kernel(layer) and hasattr(layer, "fn") and hasattr(layer, "arg_names")
    return [layer, *layers_of(layer.fn)] if is_decorator else [layer]
