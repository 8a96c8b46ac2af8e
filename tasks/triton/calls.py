"""Works out a solver's launches for a geometry and a config, with no arrays and no GPU."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from warptune.tasks.compilers.jobs import Macros
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import SpecError, call_spec
from warptune.tasks.core.values import Values, as_key, from_key
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.preparation import argument_specs, prepared_specs
from warptune.tasks.spec.shape_inference import ArraySpec
from warptune.tasks.spec.solvers import defines_of
from warptune.tasks.triton import compat
from warptune.tasks.triton.arguments import Fill, Number, Tensor, for_users, stand_in, stands_for
from warptune.tasks.triton.kernel import Kernel, layers_of
from warptune.tasks.triton.launch import CompiledLaunch, Part
from warptune.tasks.triton.solver import Triton, TritonLaunch, sample_geometries
from warptune.tasks.triton.specialising import Call

_WHOLE_GEOMETRY = ""  # a macro's name
_REMEMBERED = 4096
_WORKSPACE = ArraySpec((0,), np.dtype(np.uint8))


class TritonCalls:
    """A solver's calls of its kernels, as its decorators, hooks and `launch` make them."""

    def __init__(self, operation: Operation, solver: Triton, device: Device) -> None:
        self._operation, self._solver, self._device = operation, solver, device
        self._first = first = solver.kernels[0]
        for kernel in solver.kernels:
            _ = kernel.specialiser  # a kernel that cannot be rebuilt is refused now
        platform = device.platform
        self._small_bytes = (
            -1 if platform.is_emulated else compat.small_array_bytes(platform.triton_target(device.arch))
        )
        has_hooks = solver.hooks or (first.tuner and (first.tuner.reset_to_zero or first.tuner.pre_hook))
        # Whether geometry and config decide the binary apart from each other.
        self._is_separable = not (first.heuristics or solver.launch or solver.prepare or has_hooks)
        # Such a spec need not know of the autotuner, so a hook fills only wt.Outs, and is left out if it fails.
        self._gives_own_inputs = not (solver.configs or solver.launch or solver.prepare)
        self._of_geometry = lru_cache(_REMEMBERED)(lambda g: self._bind(g, self._stand_ins(g, None)))
        self._specs = lru_cache(_REMEMBERED)(partial(argument_specs, operation))
        self._planned = lru_cache(_REMEMBERED)(self._plan)
        self._prepared = lru_cache(_REMEMBERED)(self._stand_ins)
        self._launched_without = lru_cache(_REMEMBERED)(lambda g, c, varying: list(self._launched(g, c, varying)))
        self._kept = lru_cache(_REMEMBERED)(self._prune)

    def defines(self, g: Values) -> Macros:
        """Macros that are equal for geometries that share binaries, or else the geometry itself."""
        macros = () if self._solver.launch or self._solver.prepare else self._of_geometry(g).macros(self._small_bytes)
        return macros if self._is_separable else ((_WHOLE_GEOMETRY, as_key(g)),)

    def parts(self, defines: Macros, c: Values) -> list[Part]:
        """What to compile: one part for each launch."""
        if not self._is_separable:
            return [part for part, _ in self._planned(Values(from_key(defines[0][1])), c)]
        call = Call(self._solver, self._first, self._keywords(self._first, c))
        return [Part(self._first.name, self._first.code, (*defines, *call.macros(self._small_bytes)))]

    def launches(self, g: Values, c: Values) -> tuple[CompiledLaunch, ...]:
        return tuple(launch for _, launch in self._planned(g, c))

    @property
    def may_fill(self) -> bool:
        """Whether an autotuner's hook or `reset_to_zero` may add a launch."""
        tuner = self._first.tuner
        for g in sample_geometries(self._operation) if tuner and self._gives_own_inputs else ():
            with contextlib.suppress(SpecError):
                given = self._of_geometry(g).given
                outputs = {name for name, one in given.items() if isinstance(one, Tensor) and one.spec.is_output}
                return bool(outputs if tuner is None or tuner.pre_hook else outputs & {*tuner.reset_to_zero})
        return True

    def require_as_planned(self, g: Values, c: Values, prepared: Mapping[str, Any]) -> None:
        """Raises SpecError if the launches follow from a shape or a number that differs in a caller's arguments."""
        planned = self._prepared(g, c)
        if differing := frozenset(name for name, one in prepared.items() if not stands_for(planned[name], one)):
            self._launched_without(g, c, differing)

    def is_pruned(self, g: Values, c: Values) -> bool:
        """Whether the kernel's autotuner would leave out this config."""
        return bool(self._solver.pruning) and as_key(c) not in self._kept(g)

    def _plan(self, g: Values, c: Values) -> list[tuple[Part, CompiledLaunch]]:
        planned: list[tuple[Part, CompiledLaunch]] = []
        for call, grid in self._launched(g, c):
            name, is_taken = call.kernel.name, any(part.entry == call.kernel.name for part, _ in planned)
            entry = f"{name}#{len(planned) + 1}" if is_taken else name
            macros = () if self._is_separable else call.macros(self._small_bytes)
            planned.append((Part(entry, call.kernel.code, macros), call.launch(entry, grid)))
        return planned

    def _launched(self, g: Values, c: Values, varying: Collection[str] = ()) -> Iterator[tuple[Call, object]]:
        """Each call in turn, with its grid. The shapes and values of the `varying` arguments may not be read."""
        solver = self._solver
        if not solver.launch:
            call = self._unconfigured(g, c, varying).adding(self._keywords(self._first, c))
            yield from self._decorated(call, solver.ask("grid", self._device, g, c), solver.hooks.get(as_key(c)))
            return
        arguments: Any = self._stand_ins(g, c, varying)
        given = solver.ask("launch", self._device, g, c, arguments)
        launches = list(given) if isinstance(given, list | tuple) else [given]
        if not launches or not all(isinstance(launch, TritonLaunch) for launch in launches):
            raise solver.error(f"launch must return a wt.TritonLaunch or a list of them, not {given!r}.")
        for launch in launches:
            yield from self._decorated(self._call_of(launch), launch.grid, partial(_fill, launch.fills))

    def _unconfigured(self, g: Values, c: Values, varying: Collection[str] = ()) -> Call:
        return self._bind(g, self._stand_ins(g, c, varying)) if self._solver.prepare else self._of_geometry(g)

    def _decorated(self, call: Call, grid: Any, hook: Callable[..., object] | None) -> Iterator[tuple[Call, object]]:
        """The fills that hooks ask for, and then the call with what heuristics add."""
        call, tuner = self._with_heuristics(call, call.kernel.heuristics), call.kernel.tuner
        fills: list[Fill] = []
        shown = for_users(call.given, fills)
        for one in filter(None, (hook, tuner and tuner.pre_hook)):
            with contextlib.suppress(*[SpecError] * self._gives_own_inputs):
                call_spec(f"solver {self._solver.name!r}: the pre_hook", one, shown)
        for name in tuner.reset_to_zero if tuner and not tuner.pre_hook else ():
            if isinstance(tensor := shown.get(name), Tensor) and (self._solver.configs or tensor.spec.is_output):
                tensor.zero_()
        fills = [fill for fill in fills if fill.tensor.spec.is_output or not self._gives_own_inputs]
        yield from map(self._filling, {fill.tensor.position: fill for fill in fills}.values())
        if callable(grid):
            grid = call_spec(f"solver {self._solver.name!r}: the grid", grid, shown)
        yield call.adding({name: one for name, one in shown.items() if compat.is_descriptor(one)}), grid

    def _with_heuristics(self, call: Call, names: Iterable[str]) -> Call:
        for name in names:
            what, heuristic = f"solver {self._solver.name!r}: the heuristic {name}", call.kernel.heuristics[name]
            if isinstance(value := call_spec(what, heuristic, for_users(call.given)), Tensor):
                raise self._solver.error(f"the heuristic {name} returns an array. Give {name} in arguments.")
            call = call.adding({name: value})
        return call

    def _filling(self, fill: Fill) -> tuple[Call, object]:
        from warptune.tasks.triton.fill import BLOCK

        tensor, count = fill.tensor, fill.tensor.numel()
        axes = [] if tensor.is_contiguous() else list(zip(tensor.shape, tensor.stride(), strict=True))[::-1]
        value = float(fill.value) if tensor.is_floating_point() else int(fill.value)
        given = {"array": tensor, "count": count, "VALUE": value, "AXES": sum(axes, ()), "RANK": len(axes)}
        return Call(self._solver, self._fill, given | {"BLOCK": BLOCK}), -(-count // BLOCK)

    @cached_property
    def _fill(self) -> Kernel:
        from warptune.tasks.triton.fill import warptune_fill

        return Kernel(warptune_fill, self._solver.error)

    def _prune(self, g: Values) -> Collection[str]:
        """The keys of the configs that the kernel's autotuner keeps."""
        assert self._first.tuner
        call = self._unconfigured(g, Values(self._solver.default))
        call = self._with_heuristics(call, self._first.heuristics_above_tuner)
        configs = {as_key(one): compat.make_config(one) for one in self._solver.configs}
        what = f"solver {self._solver.name!r}: prune_configs_by, for {g!r},"
        kept = call_spec(what, self._first.tuner.prune, [*configs.values()], for_users(call.given))
        values = [one.all_kwargs() for one in kept]  # it may return copies
        return {key for key, config in configs.items() if config.all_kwargs() in values}

    def _call_of(self, launch: TritonLaunch) -> Call:
        solver, function = self._solver, layers_of(launch.kernel)[-1]
        kernel = next((one for one in solver.kernels if one.original is function), None)
        if kernel is None:
            raise solver.error(f"launch starts {getattr(function, '__name__', function)}. Add it to the list kernel=.")
        if len(launch.arguments) > len(kernel.parameters):
            raise solver.error(f"{kernel.name} takes {len(kernel.parameters)} arguments, and is given more.")
        positional = dict(zip(kernel.parameters, launch.arguments, strict=False))
        for name in launch.named:
            kernel.require_parameter("launch", name)
            if name in positional:
                raise solver.error(f"launch gives {kernel.name} its {name} twice.")
        given = positional | launch.named
        others = [one for name, one in kernel.parameters.items() if name not in given and name not in kernel.heuristics]
        if missing := [one.name for one in others if not one.has_default]:
            raise solver.error(f"launch gives {kernel.name} no {', '.join(missing)}.")
        defaults = {one.name: one.default for one in others}
        return Call(solver, kernel, defaults, {*positional, *defaults}).adding(given)

    def _keywords(self, kernel: Kernel, c: Values) -> dict[str, Any]:
        """A config, with the kernel's defaults for what only other configs set."""
        lacking = [one for name, one in kernel.parameters.items() if name in self._solver.params and name not in c]
        if missing := [one.name for one in lacking if not one.has_default and one.name not in kernel.heuristics]:
            raise self._solver.error(f"the config {c!r} lacks {missing[0]}, for which {kernel.name} has no default.")
        return {one.name: one.default for one in lacking if one.has_default} | vars(c)

    def _bind(self, g: Values, arguments: Mapping[str, Any]) -> Call:
        """The only kernel's call, less the config. An argument goes to its name, and the others fill what is left."""
        solver, kernel, defines = self._solver, self._first, self._defines(g, arguments)
        named = {*solver.params, *defines}
        free, (takers, missing) = kernel.free(named), kernel.takers(arguments, named)
        if missing or "" in takers:
            fix = f"Give {missing[0]} in arguments, params or defines." if missing else "Leave out those that it lacks."
            raise solver.error(
                f"besides its params and defines, {kernel.name} takes ({', '.join(free)}), "
                f"and the arguments are ({', '.join(arguments)}). {fix}"
            )
        given = {name: one.default for name, one in free.items() if name not in takers}
        return Call(solver, kernel, given, free.keys()).adding(
            defines | dict(zip(takers, arguments.values(), strict=True))
        )

    def _defines(self, g: Values, arguments: Collection[str]) -> dict[str, Any]:
        solver = self._solver
        if solver.has_own_configs:
            given = {*arguments, *defines_of(solver, solver.defines, g, params=())}
            if twice := [name for name in solver.params if name in given]:
                raise solver.error(
                    f"both the spec and @triton.autotune set {twice[0]}. "
                    "Leave it out of the spec, or give params={} to ignore the autotuner's list."
                )
        defines = defines_of(solver, solver.defines, g)
        for name in defines:
            self._first.require_parameter("defines", name)
        return dict(defines)

    def _stand_ins(self, g: Values, c: Values | None, varying: Collection[str] = ()) -> dict[str, Any]:
        """What stands for each argument: with a config, after `prepare`."""
        solver, descriptors = self._solver, dict[str, Any]()
        try:
            if c is not None and solver.prepare:
                specs = prepared_specs(self._operation, _watched(solver, descriptors), g, c)
            else:
                specs = self._specs(g)
        except MemoryError:
            raise solver.error(
                f"the arguments for {g!r} do not fit in this machine's memory. Leave that geometry out."
            ) from None
        variants = [solver.parameters(one, _WORKSPACE) for one in specs]
        if structs := [name for name, one in variants[0].items() if isinstance(one, np.void) and one.dtype.names]:
            raise solver.error(f"{structs[0]} is a struct, which Triton cannot take. Pass its fields one by one.")
        strict = bool(solver.launch or solver.prepare)  # other solvers' heuristics see the first dataset's shapes
        found = {name: stand_in(name, n, [one[name] for one in variants], strict) for n, name in enumerate(variants[0])}
        for name, one in found.items():
            if isinstance(one, Tensor) and name in varying:
                one.spec = replace(one.spec, shape=None)
            if isinstance(one, Number) and solver.prepare and (one.is_random or name in varying):
                found[name] = replace(one, is_hidden=True)
            if isinstance(one, Tensor) and name in descriptors:
                _ = one.shape  # a descriptor holds it
        return found | {name: replace(one, base=found[name]) for name, one in descriptors.items()}


def _fill(values: Mapping[str, float], arguments: Mapping[str, Any]) -> None:
    for name, value in values.items():
        (arguments[name].base if compat.is_descriptor(arguments[name]) else arguments[name]).fill_(value)


def _watched(solver: Triton, descriptors: dict[str, Any]) -> Triton:
    """A copy whose `prepare` also adds to `descriptors`, of which ranks get only the arrays."""

    def prepared(g: Values, c: Values, a: Mapping[str, Any]) -> object:
        return solver.prepared(g, c, a, descriptors)

    watched = copy.copy(solver)
    vars(watched)["prepared"] = prepared
    return watched
