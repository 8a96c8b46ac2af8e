"""Solvers that are built from a source file."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from warptune.tasks.core.devices import Device, Kind
from warptune.tasks.core.platform import platform_of
from warptune.tasks.core.values import Value, Values, as_macros
from warptune.tasks.spec.solvers.base import IDENTIFIER, Solver, callers_folder


@dataclass(kw_only=True, eq=False)
class CompiledSolver(Solver):
    """A solver built from a source file, to which parameters arrive as macros.

    `source`: the file, relative to the spec, or in a notebook to the current folder.
    `entry`: the name of the function in it.
    `flags`: for the compiler, as a list or one string, or a function of `(g, c)` that gives them.
    `defines`: a function of `g` that gives a dict of further macros, for the parts of a geometry that are compiled in.
    """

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
        try:
            return tuple(as_macros(values))
        except ValueError as error:
            raise self.error(str(error)) from None

    def _texts(self, name: str, given: object) -> tuple[str, ...]:
        if not isinstance(given, list | tuple) or not all(isinstance(item, str) and item for item in given):
            raise self.error(f"{name} must be text or a list of texts, not {given!r}.")
        return tuple(given)


@dataclass(kw_only=True, eq=False)
class C(CompiledSolver):
    """A C or C++ function, built by the system's compiler and run on the CPU. Parameters reach it as macros."""

    kind: ClassVar[Kind] = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.entries) != 1 or not IDENTIFIER.fullmatch(self.entries[0]):
            raise self.error(f"entry must be the name of one C function, not {self.entry!r}.")
