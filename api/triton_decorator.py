"""Launches a Triton kernel with its published config, in place of `@triton.autotune`. It never tunes."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from warptune.storage.lookup.published import read_published
from warptune.storage.lookup.resolver import Answer, Legal
from warptune.table import Table, TableWarning
from warptune.tasks.core.errors import OptionError, StorageError, suggest
from warptune.tasks.core.platform import platforms
from warptune.tasks.core.values import Scalar, Value
from warptune.tasks.triton import compat

if TYPE_CHECKING:
    from warptune.validation import SpecSource

Source = str | Callable[[dict[str, Any]], object]
_Reader = Callable[[tuple[Any, ...], dict[str, Any]], object]  # of a launch's positional and named arguments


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
    """Goes above `@triton.jit`. The file is read at the first launch, so a spec can import the kernel before then.

    `fields`: where a field's value comes from, if not from the argument of that name: another argument's name, or a
    function of the dict of arguments. An array stands for its dtype.
    `solver`: the kernel's name in the spec, if it is not the first solver. The other keywords are those of `load`.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(operation, str):
        raise OptionError("wt.tuned takes a published file and an operation's name: @wt.tuned('tuned.json', 'matmul').")
    if not isinstance(fields or {}, Mapping):
        raise OptionError(f"fields must be a dict such as {{'m': 'rows', 'dtype': 'x_ptr'}}, not {fields!r}.")
    loading = {"spec": spec, "device": device, "legal": legal, "misses": misses}
    return partial(TunedKernel, Path(path).absolute(), operation, dict(fields or {}), solver, loading)


class _Loaded(NamedTuple):
    table: Table
    solver: str
    readers: dict[str, _Reader]  # by field


class TunedKernel:
    """A kernel under `tuned`. It has what Triton's own decorators look for: `fn`, `arg_names` and `run`."""

    def __init__(
        self, path: Path, operation: str, sources: dict[str, Source], solver: str | None, loading: Any, fn: Any
    ) -> None:
        if not hasattr(fn, "arg_names"):
            raise OptionError(f"@wt.tuned must stand above @triton.jit, and {fn!r} is no Triton kernel.")
        if any(hasattr(layer, "configs") for layer in _layers(fn)):
            raise OptionError("@wt.tuned takes the place of @triton.autotune. Remove that.")
        self.fn, self.arg_names = fn, fn.arg_names
        self._path, self._operation, self._sources = path, operation, sources
        self._solver, self._loading = solver, loading
        for name, source in sources.items():
            if not callable(source) and source not in self.arg_names:
                known = suggest(str(source), self.arg_names)
                raise self._error(f"the field {name} reads {source!r}, which is no argument. {known}")

    def __getitem__(self, grid: object) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)

    def run(self, /, *arguments: Any, **named: Any) -> Any:
        return self.fn.run(*arguments, **named, **self._answer(arguments, named).config)

    def warmup(self, /, *arguments: Any, **named: Any) -> Any:
        return self.run(*map(compat.as_warmup_argument, arguments), warmup=True, **named)

    def select(self, /, *arguments: Any, **named: Any) -> Answer:
        """What a launch with these arguments would use, and why."""
        return self._answer(arguments, named)

    def _answer(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Answer:
        table, solver, readers = self._loaded
        answer = table.select(self._operation, **{name: read(arguments, named) for name, read in readers.items()})
        if not answer.is_legal:
            fix = "" if answer.solver == solver else f" List {solver!r} first in the spec, and publish again."
            raise self._error(f"there is no config for {solver!r} here. {answer.why}{fix}")
        return answer

    @cached_property
    def _loaded(self) -> _Loaded:
        if not self._path.exists():
            raise StorageError(f"{self._path} does not exist. Run `warptune tune`, then `warptune publish` to it.")
        published = read_published(self._path, lazy=True)
        if self._operation not in published.operations:
            raise self._error(f"there is no such operation. {suggest(self._operation, published.operations)}")
        present = (one.kind for one in platforms() if one.runs_triton and one.is_gpu and one.discover())
        device = self._loading["device"] or next(present, None)  # the interpreter needs no GPU
        definition = published.operations[self._operation].on(published.devices_for(self._operation, device)[0])
        solver = self._solver or definition.default_solver
        if self._solver is None and not definition.default_config:
            raise self._error(f"its first solver, {solver!r}, has no parameters. Name the kernel's with solver=.")
        if unknown := [name for name in self._sources if name not in definition.fields]:
            raise self._error(f"there is no field {unknown[0]!r}. {suggest(str(unknown[0]), definition.fields)}")
        readers = {name: self._reader(name, field.default) for name, field in definition.fields.items()}
        legal = partial(_is_legal, solver, self._loading["legal"])
        table = Table(published, **self._loading | {"device": device, "legal": legal})
        if problems := table.problems():
            warnings.warn(" ".join(problems), TableWarning, stacklevel=2)
        return _Loaded(table, solver, readers)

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
        position, parameter = self.arg_names.index(name), inspect.signature(_layers(self.fn)[-1]).parameters[name]

        def read(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
            value = arguments[position] if position < len(arguments) else named.get(name, parameter.default)
            if type(value) is int:
                return value
            if value is parameter.empty:
                raise self._error(f"the launch does not give {name}, from which a field is read.")
            return value.dtype if hasattr(value, "data_ptr") else getattr(value, "value", value)  # of a constexpr

        return read

    def _first_dtype(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
        for position, name in enumerate(self.arg_names):
            value = arguments[position] if position < len(arguments) else named.get(name)
            if hasattr(value, "data_ptr"):
                return value.dtype  # type: ignore[union-attr]
        raise self._error("no argument is an array, so the dtype is unknown. Add fields={'dtype': ...}.")

    def _error(self, text: str) -> OptionError:
        return OptionError(f"@wt.tuned({self._path.name!r}, {self._operation!r}): {text}")


def _layers(kernel: Any) -> list[Any]:
    """A kernel's layers, from the outermost decorator down to the Python function."""
    return [kernel, *_layers(kernel.fn)] if hasattr(kernel, "fn") else [kernel]


def _is_legal(
    ours: str, legal: Legal | None, operation: str, geometry: dict[str, Scalar], solver: str, config: dict[str, Value]
) -> object:
    return solver == ours and (legal is None or legal(operation, geometry, solver, config))
