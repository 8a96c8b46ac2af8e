"""Works out what Triton's JIT would make of a call, with no arrays and no GPU."""

import math
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from warptune.tasks.compilers.jobs import Macros
from warptune.tasks.core.errors import SpecError, call_spec, describe_exception
from warptune.tasks.core.values import Values, as_key, from_key
from warptune.tasks.spec.dataset import RECHECK_SEED, SEARCH_SEED, make_dataset
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.shape_inference import ArraySpec, array_specs, infer_array_specs
from warptune.tasks.spec.solvers import defines_of
from warptune.tasks.triton import compat, packing
from warptune.tasks.triton.launch import Slot, TritonLaunch
from warptune.tasks.triton.solver import Triton

_WHOLE_GEOMETRY = ""  # a macro's name
_REMEMBERED = 4096
_WORKSPACE = ArraySpec((0,), np.dtype(np.uint8))


class _Tensor(ArraySpec):
    """What Triton, and heuristics, ask of an array on a rank."""

    def data_ptr(self) -> int:
        return 0

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, axis: int | None = None) -> Any:
        axes = range(len(self.shape))
        strides = tuple(math.prod(self.shape[:n] if self.is_fortran else self.shape[n + 1 :]) for n in axes)
        return strides if axis is None else strides[axis]


class TritonCalls:
    """A macro's text is packed code for a constant, and otherwise a type and a hint, as in `i32 D`.

    One that is named `-option` is for the compiler. A keyword such as `num_stages` may go to the kernel as well.
    """

    def __init__(self, operation: Operation, solver: Triton) -> None:
        self._operation, self._solver = operation, solver
        try:
            self._function = packing.unpack(solver.code)
        except Exception as error:
            raise solver.error(
                f"{solver.entry} cannot be rebuilt from its source: {describe_exception(error)}"
            ) from error
        self._specialiser = compat.specialiser(self._function)
        self._of_geometry = lru_cache(_REMEMBERED)(self._bind)

    def defines(self, g: Values) -> Macros:
        """Macros that are equal for geometries that share binaries. Heuristics read the config too, so come later."""
        macros = self._macros(*self._of_geometry(g))
        return ((_WHOLE_GEOMETRY, as_key(g)),) if self._solver.heuristics else macros

    def macros(self, defines: Macros, c: Values) -> Macros:
        if not self._solver.heuristics:
            return *defines, *self._macros(vars(c), ())
        g = Values(from_key(defines[0][1]))
        return self._macros(self._whole_call(g, c), self._of_geometry(g)[1])

    def launch(self, g: Values, c: Values, grid: object) -> TritonLaunch:
        given, (_, positions) = self._whole_call(g, c), self._of_geometry(g)
        self._macros({name: given[name] for name in self._solver.heuristics}, ())  # a fault here is only this trial's
        slots = tuple(
            Slot(name, kind, positions.get(name), None if kind[0] == "*" else given[name], hint == "D")
            for name, (kind, hint) in self._specialise(given).items()
            if kind != "constexpr" or positions.get(name) is not None
        )
        try:
            return TritonLaunch(grid, self._solver.entry, slots)
        except SpecError:
            raise self._solver.error(f"grid must return one to three whole numbers, not {grid!r}.") from None

    def _whole_call(self, g: Values, c: Values) -> dict[str, Any]:
        given = self._of_geometry(g)[0] | vars(c)
        for name, heuristic in self._solver.heuristics.items():
            value = call_spec(f"solver {self._solver.name!r}: the heuristic {name}", heuristic, dict(given))
            if isinstance(value, _Tensor):
                raise self._solver.error(f"the heuristic {name} returns an array. Give {name} in arguments.")
            given[name] = _as_python(value)
        return given

    def _macros(self, given: Mapping[str, Any], not_keywords: Container[str]) -> Macros:
        pack = self._solver.pack
        options = [
            (f"-{name}", pack(name, given[name]))
            for name in compat.compiler_options()
            if name in given and name not in not_keywords
        ]
        parameters = [
            (name, pack(name, given[name]) if kind == "constexpr" else f"{kind} {'D' * (hint == 'D')}")
            for name, (kind, hint) in self._specialise(given).items()
        ]
        return *parameters, *options

    def _specialise(self, given: Mapping[str, Any]) -> dict[str, tuple[str, object]]:
        """Each argument's specialisation, by Triton's rules and in the kernel's order, without compiler options."""
        names = self._function.arg_names
        try:
            kinds = self._specialiser({name: given.get(name) for name in names})
        except (TypeError, KeyError, OverflowError) as error:
            raise self._solver.error(f"Triton cannot take an argument ({describe_exception(error)}).") from None
        for name, (kind, _) in zip(names, kinds, strict=True):
            if not isinstance(kind, str):
                raise self._solver.error(f"{name} is a tuple. Pass its items one by one, or make it a tl.constexpr.")
            if name in given and (wanted := _misfit(kind, given[name])):
                what = "an array" if isinstance(given[name], _Tensor) else repr(given[name])
                raise self._solver.error(f"{name} is annotated as {kind}, and is given {what}. Give it {wanted}.")
        return {name: kind for name, kind in zip(names, kinds, strict=True) if name in given}

    def _bind(self, g: Values) -> tuple[dict[str, Any], dict[str, int | None]]:
        """All that the geometry decides, by the kernel's names, and the argument that each that is no keyword takes."""
        solver, defines = self._solver, self._defines(g)
        variants = [solver.parameters(one, _WORKSPACE) for one in self._arguments(g)]
        named = {*solver.params, *solver.heuristics, *defines}
        free = {one.name: one for one in compat.parameters_of(self._function) if one.name not in named}
        spare = iter(name for name in free if name not in variants[0])
        takers = [name if name in free else next(spare, "") for name in variants[0]]
        missing = [name for name, one in free.items() if name not in takers and not one.has_default]
        if missing or "" in takers:
            fix = f"Give {missing[0]} in arguments, params or defines." if missing else "Leave out those that it lacks."
            raise solver.error(
                f"besides its params and defines, {solver.entry} takes ({', '.join(free)}), "
                f"and the arguments are ({', '.join(variants[0])}). {fix}"
            )
        given = {name: one.default for name, one in free.items() if name not in takers} | defines
        for taker, name in zip(takers, variants[0], strict=True):
            given[taker] = self._stand_in(free[taker], name, [one[name] for one in variants])
        return given, {name: takers.index(name) if name in takers else None for name in free}

    def _defines(self, g: Values) -> dict[str, Any]:
        defines = defines_of(self._solver, self._solver.defines, g)
        for name in defines:
            self._solver.require_parameter("defines", name)
        return {name: _as_python(value) for name, value in defines.items()}

    def _arguments(self, g: Values) -> list[dict[str, ArraySpec | np.generic]]:
        """The arguments' specs: one set if no scalar is random, and otherwise both that a rank gets."""
        if not self._operation.check_arguments and (inferred := infer_array_specs(self._operation, g)):
            return [inferred]
        seeds = (SEARCH_SEED, RECHECK_SEED)
        try:
            datasets = (make_dataset(self._operation, g, seed, with_reference=False) for seed in seeds)
            return [array_specs(one.arguments) for dataset in datasets for one in (dataset, *dataset.further)]
        except MemoryError:
            raise self._solver.error(
                f"the arguments for {g!r} do not fit in this machine's memory. Leave that geometry out."
            ) from None

    def _stand_in(self, parameter: compat.JitParameter, name: str, variants: list[Any]) -> Any:
        """What Triton specialises on in an argument's place. A scalar becomes a Python number."""
        first = variants[0]
        is_scalar = isinstance(first, np.generic)
        is_random = is_scalar and any(first.tobytes() != other.tobytes() for other in variants)
        if parameter.is_constexpr and (is_random or not is_scalar):
            what = "random" if is_random else "an array"
            raise self._solver.error(f"{parameter.name} is a tl.constexpr, but its argument, {name}, is {what}.")
        if not is_scalar:
            return _Tensor(first.shape, first.dtype, first.is_fortran)
        if is_random and first.dtype.kind in "iu":
            return max(abs(int(one)) for one in variants) | 3  # as wide, and neither 1 nor a multiple of 16
        return first.item()


def _as_python(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _misfit(kind: str, value: object) -> str:
    """What a parameter takes, if not `value`. Triton believes an annotation, and leaves checking to its launcher."""
    if kind == "constexpr":
        return ""
    if kind.startswith("*"):
        return "" if isinstance(value, _Tensor | None) else "an array or None"
    if kind.startswith(("fp", "bf")):
        return "" if isinstance(value, int | float) else "a number"
    return "" if isinstance(value, int) else "a whole number"
