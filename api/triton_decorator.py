"""Launches a Triton kernel with its published config, in place of `@triton.autotune` or above it."""

import copy
import itertools
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from warptune.interception.kernels import Hooked, Kernel, Launch, is_tensor_like
from warptune.interception.recording import also_recorded
from warptune.interception.serving import CHANGED, Server, device_of, left_to_triton, ranked, recorder_of_misses, warn
from warptune.interception.sites import Site, Started, claim
from warptune.storage.lookup.published import read_published
from warptune.storage.lookup.resolver import Answer, Legal, Published
from warptune.table import Table, TableWarning
from warptune.tasks.core.errors import OptionError, StorageError, suggest
from warptune.tasks.core.platform import platforms
from warptune.tasks.core.text import local_path
from warptune.tasks.core.values import Scalar, Value
from warptune.tasks.triton import compat
from warptune.tasks.triton.kernel import layers_of

if TYPE_CHECKING:
    from warptune.validation import SpecSource

Source = str | Callable[[dict[str, Any]], object]
_Reader = Callable[[tuple[Any, ...], dict[str, Any]], object]  # of a launch's positional and named arguments
_NOT_GIVEN = object()


def tuned(
    path: str | os.PathLike[str],
    operation: str,
    *,
    fields: Mapping[str, Source] | None = None,
    solver: str | None = None,
    spec: "SpecSource | None" = None,
    device: str | None = None,
    legal: Legal | None = None,
    misses: str | os.PathLike[str] | None = None,
) -> Callable[[Any], "TunedKernel"]:
    """A decorator that launches a Triton kernel with its published configs, and gives a `TunedKernel`.

    It goes above `@triton.jit` or `@triton.autotune`.

    `path`: the published file. It is read at the first launch, so a spec can import the kernel before it exists.
    `operation`: the name under which the kernel was tuned.
    `fields`: where a field's value comes from, if not from the argument of that name: another argument's name, or a
        function of the dict of arguments. An array stands for its dtype.
    `solver`: the kernel's name in the spec, if it is not the first solver.
    `spec`, `device`, `legal`, `misses`: as for `load`.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(operation, str):
        raise OptionError("wt.tuned takes a published file and an operation's name: @wt.tuned('tuned.json', 'matmul').")
    if not isinstance(fields or {}, Mapping):
        raise OptionError(f"fields must be a dict such as {{'m': 'rows', 'dtype': 'x_ptr'}}, not {fields!r}.")
    loading = {"spec": spec, "device": device, "legal": legal, "misses": misses}
    return partial(
        _decorated,
        partial(_kernel_class(), local_path(path).absolute(), operation, dict(fields or {}), solver, loading),
    )


def _decorated(make: Callable[[Any], "TunedKernel"], kernel: Any) -> Any:
    """Takes the place of the autotuner if there is one, below any heuristics that it needs."""
    if not hasattr(kernel, "arg_names"):
        raise OptionError(f"@wt.tuned must stand above @triton.jit, and {kernel!r} is no Triton kernel.")
    if compat.tuner_of(kernel) or not any(map(compat.tuner_of, layers_of(kernel))):
        return make(kernel)
    outer = copy.copy(kernel)
    outer.fn = _decorated(make, kernel.fn)
    return outer


@cache
def _kernel_class() -> type:
    """`TunedKernel` as an autotuner, since PyTorch takes no other decorator."""
    return type("TunedKernel", (TunedKernel, compat.autotuner_class()), {"__module__": __name__})


class _Loaded(NamedTuple):
    published: Published
    table: Table
    solver: str
    readers: dict[str, _Reader]  # by field


class _Outline(NamedTuple):
    """Stands for a tensor while PyTorch's compiler traces a launch."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int

    def data_ptr(self) -> int:
        return self.address

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return int(self.dtype.itemsize)


class TunedKernel:
    """A kernel under `tuned`, launched as usual with `kernel[grid](...)`."""

    fn: Any

    def __init__(
        self, path: Path, operation: str, sources: dict[str, Source], solver: str | None, loading: Any, fn: Any
    ) -> None:
        import triton

        self.replaced_tuner = tuner = fn if compat.tuner_of(fn) else None
        compat.as_one_config_tuner(self, tuner or triton.autotune([], key=[])(fn), _pruner(self._positions))
        self.arg_names: list[str] = fn.arg_names
        self._path, self._operation, self._sources = path, operation, sources
        self._solver, self._loading = solver, loading
        self._kernel = Kernel(self, tuner, fn.run) if tuner else Kernel(fn, None, fn.run)
        self._sites: dict[object, Site] = {}  # by geometry, where functions of the user's may decide that
        claim(self._kernel.innermost)
        for name, source in sources.items():
            if not callable(source) and source not in self.arg_names:
                known = suggest(str(source), self.arg_names)
                raise self._error(f"the field {name} reads {source!r}, which is no argument. {known}")

    def __getitem__(self, grid: object) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)

    def run(self, /, *arguments: Any, **named: Any) -> Any:
        if not self.replaced_tuner:
            config = (
                self._answer(arguments, named).config if self._is_published else self._unpublished(arguments, named)
            )
            return self.fn.run(*arguments, **named, **config)
        if not self._is_published:
            return self.replaced_tuner.run(*arguments, **named)
        is_looked_up = not self._server and (self._sources or self._loading["misses"])
        key = tuple(self._answer(arguments, named).geometry.values()) if is_looked_up else None
        if key not in self._sites:
            self._sites[key] = Site(self._kernel, also_recorded(self._server or self))
        return self._sites[key].run(arguments, named)

    def warmup(self, /, *arguments: Any, **named: Any) -> Any:
        return self.run(*map(compat.as_warmup_argument, arguments), warmup=True, **named)

    def select(self, /, *arguments: Any, **named: Any) -> Answer:
        """The `Answer` that a launch with these `arguments` and `named` ones would use. Nothing is launched."""
        if self._is_published and self._server:
            return self._server.answer(Launch(self._kernel, arguments, named))
        return self._answer(arguments, named)

    def candidates(self, launch: Launch) -> Iterator[Any]:
        answer = self._answer(tuple(launch.positional.values()), launch.named)
        has_one_hook = len({config.pre_hook for config in self._kernel.tuner.configs}) == 1
        return ranked(self._loaded.published, answer, launch, takes_unlisted=has_one_hook)

    def starting(self, launch: Launch, hooked: Hooked | None) -> Started:
        return lambda config: None

    @cached_property
    def configs(self) -> list[Any]:
        """Its own configs and the published ones, for PyTorch's compiler to prune."""
        own = list(self.replaced_tuner.configs) if self.replaced_tuner else []
        published = [self._unpublished((), None)] * (not own) if not self._is_published else self._published_configs()
        known = {repr(sorted(config.all_kwargs().items())): config for config in map(self._kernel.unlisted, published)}
        return own + list(known.values())

    def _published_configs(self) -> list[Mapping[str, Any]]:
        published = self._loaded.published
        listed = list(published.configs_of(key for key in published.index if key[0] == self._operation))
        listed += [choice["config"] for rule in published.rule_documents(self._operation) for choice in rule["choices"]]
        return [*listed, *(one.default_config for one in published.operations[self._operation].devices.values())]

    def _positions(self, facts: tuple[tuple[str, Any, Any], ...]) -> tuple[int, ...]:
        """Which of `configs` a traced launch may use: one, unless it is still to be autotuned."""
        named = {
            name: value if layout is None else _Outline(value, layout[0], layout[1], (n + 1) << 12)
            for n, (name, value, layout) in enumerate(facts)
        }
        leading = itertools.takewhile(named.__contains__, self.arg_names)
        launch = Launch(self._kernel, tuple(named.pop(name) for name in leading), named)
        if not self._is_published:
            chosen = launch.allowed if self.replaced_tuner else self.configs
        elif self.replaced_tuner:
            chosen = [next(iter((self._server or self).candidates(launch)))]
        else:
            chosen = [self._kernel.unlisted(self._answer(tuple(launch.positional.values()), named).config)]
        values = [config.all_kwargs() for config in self.configs]
        return tuple(values.index(config.all_kwargs()) for config in chosen)

    def _answer(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Answer:
        _, table, solver, readers = self._loaded
        answer = table.select(self._operation, **{name: read(arguments, named) for name, read in readers.items()})
        if not answer.is_legal:
            fix = "" if answer.solver == solver else f" List {solver!r} first in the spec, and publish again."
            raise self._error(f"there is no config for {solver!r} here. {answer.why}{fix}")
        return answer

    def _unpublished(self, arguments: tuple[Any, ...], named: dict[str, Any] | None) -> Mapping[str, Any]:
        """The config of a kernel with no autotuner and no file: the spec's default, or else the kernel's own."""
        if self._default is not None:
            return self._default
        given = {*self.arg_names[: len(arguments)], *(named or ()), *self._kernel.defaults}
        given.update(*map(compat.heuristics_of, self._kernel.layers))
        if named is not None and (missing := [name for name in self.arg_names if name not in given]):
            raise StorageError(
                f"{self._path} does not exist. Run `warptune tune`, then `warptune publish` to it. "
                f"Until then, {missing[0]} needs a default, a spec=, or @triton.autotune below @wt.tuned."
            )
        return {}

    @cached_property
    def _default(self) -> Mapping[str, Any] | None:
        if self._loading["spec"] is None:
            return None
        from warptune.validation import operations_of

        operations = (one for one in operations_of(self._loading["spec"]) if one.name == self._operation)
        solvers = (solver for one in operations for solver in one.solvers)
        return next((one.default for one in solvers if self._solver in (None, one.name)), None)

    @cached_property
    def _is_published(self) -> bool:
        """Whether the file has results for it. If not, it says so once."""
        name, kernel = self._path.name, self._kernel
        reason = "" if self._path.exists() else f"has no results, since {name} does not exist yet"
        if self.replaced_tuner and not reason:
            operation = self._published.operations.get(self._operation)
            if operation is None or self._device not in self._published.tuned_devices(self._operation):
                reason = f"is not tuned for this device in {name}, as {self._operation!r}"
            elif (recorded := operation.on(self._device).kernel) and recorded != kernel.id:
                reason = CHANGED
        if reason:
            warn(left_to_triton(kernel, reason))
            if self.replaced_tuner and kernel.is_interpreted:
                compat.time_without_driver(self.replaced_tuner)
        return not reason

    @cached_property
    def _published(self) -> Published:
        if not self._path.exists():
            raise StorageError(f"{self._path} does not exist. Run `warptune tune`, then `warptune publish` to it.")
        return read_published(self._path, lazy=True)

    @cached_property
    def _device(self) -> str:
        return device_of(self._published, self._operation, self._kernel, self._loading["device"])

    @cached_property
    def _server(self) -> Server | None:
        """The policy of `run`, if the operation is a recorded one."""
        if not (self.replaced_tuner and self._published.operations[self._operation].on(self._device).kernel):
            return None
        return Server(self._published, self._operation, self._device, recorder_of_misses(self._loading["misses"]))

    @cached_property
    def _loaded(self) -> _Loaded:
        published = self._published
        if self._operation not in published.operations:
            raise self._error(f"there is no such operation. {suggest(self._operation, published.operations)}")
        present = (one.kind for one in platforms() if one.runs_triton and one.is_gpu and one.discover())
        device = self._loading["device"] or next(present, None)  # the interpreter needs no GPU
        if self._device in published.tuned_devices(self._operation) and self._kernel.is_interpreted:
            device = self._device
        definition = published.operations[self._operation].on(published.devices_for(self._operation, device)[0])
        solver = self._solver or definition.default_solver
        if self._solver is None and not definition.default_config:
            raise self._error(f"its first solver, {solver!r}, has no parameters. Name the kernel's with solver=.")
        if unknown := [name for name in self._sources if name not in definition.fields]:
            raise self._error(f"there is no field {unknown[0]!r}. {suggest(str(unknown[0]), definition.fields)}")
        fields = {} if self._server else definition.fields
        readers = {name: self._reader(name, field.default) for name, field in fields.items()}
        legal = partial(_is_legal, solver, self._loading["legal"])
        table = Table(published, **self._loading | {"device": device, "legal": legal})
        if problems := table.problems():
            warnings.warn(" ".join(problems), TableWarning, stacklevel=2)
        return _Loaded(published, table, solver, readers)

    def _reader(self, field: str, default: Scalar | None) -> _Reader:
        alike = [name for name in self.arg_names if name.lower() == field.lower()]
        source = self._sources.get(field) or (field if field in alike else alike[0] if len(alike) == 1 else None)
        if callable(source):
            return lambda arguments, named: source(dict(zip(self.arg_names, arguments, strict=False)) | named)
        if source is not None:
            return self._argument_reader(source)
        if field == "dtype":
            return self._first_dtype
        if default is None:
            raise self._error(f"no argument is named as the field {field}. Add fields={{{field!r}: 'argument'}}.")
        return lambda arguments, named: default

    def _argument_reader(self, name: str) -> _Reader:
        position, default = self.arg_names.index(name), self._kernel.defaults.get(name, _NOT_GIVEN)

        def read(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
            value = arguments[position] if position < len(arguments) else named.get(name, default)
            if type(value) is int:
                return value
            if value is _NOT_GIVEN:
                raise self._error(f"the launch does not give {name}, from which a field is read.")
            return value.dtype if is_tensor_like(value) else getattr(value, "value", value)  # of a constexpr

        return read

    def _first_dtype(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
        for position, name in enumerate(self.arg_names):
            value = arguments[position] if position < len(arguments) else named.get(name)
            if is_tensor_like(value):
                return value.dtype  # type: ignore[union-attr]
        raise self._error("no argument is an array, so the dtype is unknown. Add fields={'dtype': ...}.")

    def _error(self, text: str) -> OptionError:
        return OptionError(f"@wt.tuned({self._path.name!r}, {self._operation!r}): {text}")


def _pruner(positions: Callable[[Any], tuple[int, ...]]) -> Callable[..., list[Any]]:
    """An `early_config_prune` that PyTorch's compiler can trace. A size that is symbolic counts by its first value."""

    def look_up(facts: Any) -> tuple[int, ...]:
        return positions(facts)

    vars(look_up)["_dynamo_marked_constant"] = True  # as torch.compiler.assume_constant_result, without PyTorch

    def prune(configs: list[Any], positional: dict[str, Any], /, **named: Any) -> list[Any]:
        import torch
        from torch.fx.experimental import symbolic_shapes

        hint = getattr(symbolic_shapes, "optimization_hint", operator.index)
        facts: list[tuple[str, Any, Any]] = []
        for name, value in {**positional, **named}.items():
            if isinstance(value, torch.Tensor):
                layout = tuple([hint(one) for one in value.shape]), tuple([hint(one) for one in value.stride()])
                facts.append((name, value.dtype, layout))
            elif isinstance(value, bool | str) or value is None:
                facts.append((name, value, None))
            elif isinstance(value, int | torch.SymInt):
                facts.append((name, hint(value), None))
            elif isinstance(value, float | torch.SymFloat):
                facts.append((name, 0.0, None))
        return [configs[position] for position in look_up(tuple(facts))]

    return prune


def _is_legal(
    ours: str, legal: Legal | None, operation: str, geometry: dict[str, Scalar], solver: str, config: dict[str, Value]
) -> object:
    return solver == ours and (legal is None or legal(operation, geometry, solver, config))
