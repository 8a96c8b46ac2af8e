"""What every solver has: a name, a space of configs, and functions of the geometry and the config."""

import inspect
import math
import numbers
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warptune.tasks.core.devices import Device, Kind
from warptune.tasks.core.display import Summary
from warptune.tasks.core.errors import SpecError, SpecWarning, call_spec, suggest
from warptune.tasks.core.platform import Platform, all_kinds, is_kind, platforms
from warptune.tasks.core.values import Value, Values, as_text, as_value, value_order

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MAY_TAKE_DEVICE = ("applies", "valid", "workspace", "launch", "grid", "flags", "build", "baselines")


@dataclass(frozen=True, slots=True)
class Skip:
    """False, with a reason, for `applies` and `valid` to return: `c.BLOCK <= g.n or wt.Skip("too long")`.

    `reason`: what a run and `--dry-run` say of the geometries or configs that were left out.
    """

    reason: str

    def __bool__(self) -> bool:
        return False


@dataclass(kw_only=True, eq=False)
class Solver:
    """One implementation of an operation. Every kind of solver takes these keywords.

    In its functions, `g` is the geometry and `c` the config. Most may also take a last parameter named `device`, which
    is a `Device`.

    `name`: its name in the perf-db. Name a baseline `library`, and results are compared with it.
    `params`: a list of values for each parameter. Every combination is a config.
    `configs`: in place of `params`, a list of dicts, for configs that are no cross product.
    `default`: the config to beat. Parameters that it leaves out take their first value.
    `applies`: a function of `g` that says whether it can do this geometry.
    `valid`: a function of `(g, c)` that says whether a config is worth compiling.
    `workspace`: a function of `(g, c)` that gives bytes of scratch memory, which the kernel gets as a last argument.
    `prepare`: a function of `(g, c, a)` that gives arguments which depend on the config. They are added, or replace
        those of their names. It is not timed.
    `baselines`: a function of `g` that gives a list of configs to take the default's place, such as a library's own
        choices.
    """

    name: str
    params: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    configs: Sequence[Mapping[str, Value]] | None = None  # in place of `params`, which then holds the values in them
    default: Mapping[str, Value] = field(default_factory=dict)
    applies: Callable[..., object] | None = None  # (g)
    valid: Callable[..., object] | None = None  # (g, c)
    workspace: Callable[..., object] | None = None  # (g, c)
    prepare: Callable[..., object] | None = None  # (g, c, a)
    baselines: Callable[..., object] | None = None  # (g)

    needs_widen = False  # whether it is searched only under --widen

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise SpecError(f"a solver's name must be text, not {self.name!r}.")
        self._require_functions("applies", "valid", "workspace", "prepare", "baselines")
        self._gave_text: set[str] = set()
        self._take_device = {name for name in _MAY_TAKE_DEVICE if _has_device_parameter(getattr(self, name, None))}
        if not isinstance(self.params or {}, Mapping) or not isinstance(self.default or {}, Mapping):
            raise self.error("params and default must be dicts, as in params={'tile': [8, 16]}, default={'tile': 8}.")
        self.params = {name: self._values_of(name, values) for name, values in (self.params or {}).items()}
        if self.configs is not None:
            self._read_configs(self.configs)
        self.default_given = bool(self.default)
        self.default = self._whole_default(self.default or {})

    def _repr_html_(self) -> str:
        """Its `repr` stays whole: a build's id hashes that of any solver that its functions reach."""
        return solvers_summary("Solver", [self]).html()

    def runs_on(self, kind: Kind) -> bool:
        raise NotImplementedError

    def fitted_to(self, operation: Any) -> "Solver":
        """Itself, or a copy if its space depends on the operation's arguments."""
        return self

    def platforms(self) -> list[Platform]:
        return [platform for platform in platforms() if self.runs_on(platform.kind)]

    def ask(self, function: str, device: Device, *arguments: Values) -> Any:
        """Calls one of its functions, with the device if that takes one."""
        named = {"device": device} if function in self._take_device else {}
        return call_spec(f"solver {self.name!r}: {function}", getattr(self, function), *arguments, **named)

    def refusal(self, device: Device, g: Values, c: Values | None = None) -> str:
        """Why `applies`, or with a config `valid`, says no. Empty if it does not."""
        name, arguments = ("applies", [g]) if c is None else ("valid", [g, c])
        if getattr(self, name) is None or (answer := self.ask(name, device, *arguments)) is True:
            return ""
        conditions = call_spec(f"solver {self.name!r}: {name}", _conditions, answer)
        if name not in self._gave_text and any(isinstance(one, str) and one for one in conditions):
            self._gave_text.add(name)
            text = f"`{name}` returned text, which counts as true. To refuse with a reason, return wt.Skip(reason)."
            warnings.warn(f"solver {self.name!r}: {text}", SpecWarning, stacklevel=1)
        if not (failed := [one for one in conditions if not one]):
            return ""
        if reason := next((one.reason for one in failed if isinstance(one, Skip) and one.reason), ""):
            return str(reason)
        code = getattr(getattr(self, name), "__code__", None)
        place = f" ({os.path.basename(code.co_filename)}, line {code.co_firstlineno})" if code else ""
        return f"`{name}` is false{place}"

    def defaults_for(self, device: Device, g: Values) -> list[Mapping[str, Value]]:
        """The configs that a geometry's winner must beat: its `baselines`, or else the default."""
        given = [] if self.baselines is None else self.ask("baselines", device, g)
        if not isinstance(given, list | tuple) or not all(isinstance(one, Mapping) for one in given):
            raise self.error(f"baselines must return a list of configs, not {given!r:.80}.")
        return [self._whole_default(one) for one in given] or [self.default]

    def workspace_bytes(self, device: Device, g: Values, c: Values) -> int | None:
        if self.workspace is None:
            return None
        size = self.ask("workspace", device, g, c)
        if not isinstance(size, numbers.Integral) or not 0 <= int(size) < 2**62:
            raise self.error(f"workspace must return a whole number of bytes, not {size!r}. Divide with //.")
        return int(size)

    def prepared(self, g: Values, c: Values, a: Mapping[str, Any]) -> object:
        """The arguments that `prepare` adds or replaces."""
        assert self.prepare is not None
        return call_spec(f"solver {self.name!r}: prepare", self.prepare, g, c, a)

    def parameters(self, arguments: Mapping[str, Any], workspace: Any) -> dict[str, Any]:
        """What its kernel is called with, given the operation's arguments."""
        if self.workspace is None:
            return dict(arguments)
        if "workspace" in arguments:
            raise self.error("it takes a workspace, and an argument has that name too. Rename the argument.")
        return {**arguments, "workspace": workspace}

    def error(self, text: str) -> SpecError:
        return SpecError(f"solver {self.name!r}: {text}")

    def _require_kind(self, device: object) -> None:
        if not is_kind(device):
            kinds = " or ".join(f'"{kind}"' for kind in sorted(all_kinds()))
            raise self.error(f"device must be {kinds}, not {device!r}.")

    def _require_functions(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise self.error(f"{name} must be a function, not {getattr(self, name)!r}.")

    def _require_signature(self, name: str) -> None:
        named = {"device": None} if name in self._take_device else {}
        try:
            inspect.signature(getattr(self, name)).bind("g", "c", **named)
        except (TypeError, ValueError) as error:
            raise self.error(f"{name} must be a function of (g, c): {error}.") from None

    def _values_of(self, name: str, values: object) -> tuple[Value, ...]:
        if not isinstance(name, str) or not IDENTIFIER.fullmatch(name):
            raise self.error(f"parameter name {name!r} must be made of letters, digits and underscores.")
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise self.error(f"parameter {name} must be a list of values, as in [{values!r}].")
        try:
            plain = [as_value(value) for value in values]
            if isinstance(values, set | frozenset):
                plain.sort(key=value_order)
        except ValueError as error:
            raise self.error(f"parameter {name}: {error}") from None
        if not plain:
            raise self.error(f"parameter {name} has no values. List at least one.")
        return tuple({repr(value): value for value in plain}.values())

    def _read_configs(self, given: object) -> None:
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else []
        if not listed or not all(isinstance(config, Mapping) for config in listed):
            wrong = next((config for config in listed if not isinstance(config, Mapping)), given)
            raise self.error(f"configs must be a list of dicts, as in [{{'tile': 8}}, {{'tile': 16}}], not {wrong!r}.")
        names = dict.fromkeys(name for config in listed for name in config)
        params = {name: self._values_of(name, [one[name] for one in listed if name in one]) for name in names}
        if self.params and self.params != params:  # `dataclasses.replace` passes both
            raise self.error("it has both params and configs. Put every parameter in the configs, and remove params.")
        plain = ({name: as_value(config[name]) for name in names if name in config} for config in listed)
        self.params, self.configs = params, tuple({repr(config): config for config in plain}.values())

    def _whole_default(self, given: Mapping[str, Value]) -> dict[str, Value]:
        given = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
        for name, value in given.items():
            if name not in self.params:
                raise self.error(f"the default sets {name!r}, which is no parameter. {suggest(str(name), self.params)}")
            if value not in self.params[name]:
                raise self.error(
                    f"the default {name}={value!r} is outside the space. "
                    f"Add it to {'configs' if self.configs else 'params'}, "
                    f"or choose from {list(self.params[name][:20])}."
                )
        if self.configs:
            fitting = [config for config in self.configs if given.items() <= config.items()]
            if not fitting:
                raise self.error(f"the default {as_text(given)} is in none of the configs. Add it, or choose one.")
            return dict(next((config for config in fitting if given and config == given), fitting[0]))
        return {name: values[values.index(given.get(name, values[0]))] for name, values in self.params.items()}


def solvers_summary(title: str, solvers: Sequence[Solver]) -> Summary:
    def row(solver: Solver) -> list[object]:
        configs = len(solver.configs) if solver.configs else math.prod(map(len, solver.params.values()))
        return [solver.name, type(solver).__name__, f"{configs:,}", as_text(solver.default)]

    return Summary(title, ["solver", "kind", ">configs", "default"], map(row, solvers), len(solvers))


def defines_of(
    solver: Solver, function: Callable[[Values], object] | None, g: Values, params: Iterable[str] | None = None
) -> Mapping[str, Any]:
    """What a solver's `defines` gives, if it has one. It may not set `params`, which default to the solver's."""
    defines = call_spec(f"solver {solver.name!r}: defines", function, g) if function else {}
    if not isinstance(defines, Mapping) or defines.keys() & (solver.params if params is None else params):
        raise solver.error(f"defines must return a dict whose names are not parameters, not {defines!r}.")
    return defines


def _conditions(answer: Any) -> list[object]:
    """What `applies` or `valid` returned, as a flat list: Python would take [False] for true."""
    if isinstance(answer, list | tuple | set | frozenset | Iterator | ValuesView) or getattr(answer, "ndim", None):
        return [condition for part in answer for condition in _conditions(part)]
    return [answer is not Skip and answer]


def _has_device_parameter(function: Any) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("device")
    except (TypeError, ValueError):
        return False
    return parameter is not None and parameter.default is parameter.empty  # a default is the spec's own value


def callers_folder(*through: str) -> Path:
    """The folder of the file that is creating a solver; in a notebook, the current one. `through`: our modules."""
    frame, passed = inspect.currentframe(), (__package__, "dataclasses", *through)
    while frame is not None and any(frame.f_globals.get(key) in passed for key in ("__name__", "__package__")):
        frame = frame.f_back
    file = frame.f_globals.get("__file__") if frame else None
    return Path(file).resolve().parent if file else Path.cwd()
