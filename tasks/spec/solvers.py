"""The kinds of solver that a spec may list."""

import inspect
import numbers
import os
import re
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from warptune.tasks.core.devices import Device, Kind
from warptune.tasks.core.errors import SpecError, SpecWarning, call_spec, suggest
from warptune.tasks.core.platform import Platform, all_kinds, is_kind, platform_of, platforms
from warptune.tasks.core.values import Value, Values, as_text, as_value, value_order

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MAY_TAKE_DEVICE = ("applies", "valid", "workspace", "launch", "grid", "flags", "build", "baselines")
_ESCAPES_A_MACRO = re.compile(r"[\x00-\x1f]|\\\s*$|/\*|//")


@dataclass(frozen=True, slots=True)
class Skip:
    """False, with a reason: for `applies` and `valid` to return."""

    reason: str

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True, slots=True, init=False)
class Launch:
    """How one GPU kernel starts. `entry` names it, in a solver of several kernels."""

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
class Solver:
    """One implementation of an operation. Without a `default`, its first values or its first config are it."""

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
        if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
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


@dataclass(kw_only=True, eq=False)
class CompiledSolver(Solver):
    """A solver built from a source file, to which parameters and `defines(g)` arrive as macros."""

    kind: ClassVar[Kind]

    source: str | os.PathLike[str]
    entry: str | Sequence[str]
    flags: Sequence[str] | Callable[..., Sequence[str]] = ()  # (g, c)
    defines: Callable[[Values], Mapping[str, Value]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_functions("defines")
        if not isinstance(self.source, str | os.PathLike):
            raise self.error(f"source must be the path of a file, not {self.source!r}.")
        self.folder = callers_folder()
        self.entries = self._texts("entry", [self.entry] if isinstance(self.entry, str) else self.entry)
        if callable(self.flags):
            self._require_signature("flags")
        else:
            self.flags = self._read_flags(self.flags)
        if not self.entries:
            raise self.error("entry must name the kernel's function.")
        for name, values in self.params.items():
            for value in values:
                if clashes := [other for other, _ in self.macros({name: value})[1:] if other in self.params]:
                    raise self.error(f"{clashes[0]} is a parameter, and the macro for an item of {name}. Rename one.")

    def runs_on(self, kind: Kind) -> bool:
        return kind == self.kind or (self.kind in platform_of(kind).also_builds and not self.compiler_name)

    @property
    def compiler_name(self) -> str:
        """Which of its platform's compilers builds it. Empty for the usual one."""
        return ""

    @property
    def has_recipes(self) -> bool:
        """Whether its trials record how they were built, since a config's values do not say it."""
        return callable(self.flags) or bool(self.compiler_name)

    def flags_for(self, device: Device, g: Values, c: Values) -> tuple[str, ...]:
        return self._read_flags(self.ask("flags", device, g, c) if callable(self.flags) else self.flags)

    def _read_flags(self, given: object) -> tuple[str, ...]:
        try:
            return self._texts("flags", shlex.split(given) if isinstance(given, str) else given or ())
        except ValueError as error:
            raise self.error(f"flags {given!r} cannot be split into words ({error}). Give a list.") from None

    def macros(self, values: Mapping[str, object]) -> tuple[tuple[str, str], ...]:
        """Values as macros. None defines none, and a tuple also gives one for each item: NAME_0, NAME_1, ..."""
        macros = []
        for name in values:
            if (value := values[name]) is not None:
                macros.append(self._macro(name, value))
            if isinstance(value, tuple | list):
                macros += self.macros({f"{name}_{place}": item for place, item in enumerate(value)})
        return tuple(macros)

    def _macro(self, name: str, value: object) -> tuple[str, str]:
        """A macro's name and text. Strings are pasted as code, so nothing in them may reach past the line."""
        try:
            text = _macro_text(as_value(value))
        except ValueError as error:
            raise self.error(f"macro {name}: {error}") from None
        if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name) or _ESCAPES_A_MACRO.search(text):
            raise self.error(
                f"{name!r}={value!r} cannot be a macro. Use a C identifier, and a value of one line "
                "with no comment and no backslash at its end."
            )
        return name, text

    def _texts(self, name: str, given: object) -> tuple[str, ...]:
        if not isinstance(given, list | tuple) or not all(isinstance(item, str) and item for item in given):
            raise self.error(f"{name} must be text or a list of texts, not {given!r}.")
        return tuple(given)


@dataclass(kw_only=True, eq=False)
class C(CompiledSolver):
    """A C function, built by the system's compiler."""

    kind: ClassVar[Kind] = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.entries) != 1 or not _IDENTIFIER.fullmatch(self.entries[0]):
            raise self.error(f"entry must be the name of one C function, not {self.entry!r}.")


@dataclass(kw_only=True, eq=False)
class LaunchedSolver(CompiledSolver):
    """A compiled solver whose kernels start on a grid."""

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
    """One CUDA kernel, or several that run in turn with the same arguments, built by NVRTC, nvcc or hiprtc."""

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
            isinstance(symbol, str) and _IDENTIFIER.fullmatch(symbol) and isinstance(name, str)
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
    """One OpenCL kernel, or several that run in turn with the same arguments. A launch's grid counts work-groups."""

    kind: ClassVar[Kind] = "opencl"


@dataclass(kw_only=True, eq=False)
class Python(Solver):
    """A function, called as `call(g, c, **arguments)` with the rank's own NumPy or CuPy arrays."""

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


def defines_of(
    solver: Solver, function: Callable[[Values], object] | None, g: Values, params: Iterable[str] | None = None
) -> Mapping[str, Any]:
    """What a solver's `defines` gives, if it has one. It may not set `params`, which default to the solver's."""
    defines = call_spec(f"solver {solver.name!r}: defines", function, g) if function else {}
    if not isinstance(defines, Mapping) or defines.keys() & (solver.params if params is None else params):
        raise solver.error(f"defines must return a dict whose names are not parameters, not {defines!r}.")
    return defines


def _macro_text(value: Value) -> str:
    """A value as code. A tuple is its items and commas, to put in braces or among a template's arguments."""
    if value is None:
        raise ValueError("None inside a tuple has no text in C.")
    if isinstance(value, tuple):
        return ",".join(f"{{{_macro_text(one)}}}" if isinstance(one, tuple) else _macro_text(one) for one in value)
    return str(int(value) if isinstance(value, bool) else value)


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


def _three_sizes(name: str, given: Any) -> tuple[int, int, int]:
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, numbers.Integral) for size in sizes):
        raise SpecError(f"wt.Launch: {name} must be one to three whole numbers, not {given!r}. Divide with //.")
    x, y, z = (int(size) for size in [*sizes, 1, 1][:3])
    return x, y, z


def callers_folder(*through: str) -> Path:
    """The folder of the file that is creating a solver; in a notebook, the current one. `through`: our modules."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, "dataclasses", *through):
        frame = frame.f_back
    file = frame.f_globals.get("__file__") if frame else None
    return Path(file).resolve().parent if file else Path.cwd()
