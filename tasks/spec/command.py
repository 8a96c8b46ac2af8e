"""`wt.Command`: a solver that is an outside program."""

import numbers
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warptune.tasks.core.devices import Kind
from warptune.tasks.core.errors import call_spec
from warptune.tasks.core.platform import HOST
from warptune.tasks.core.values import Scalar, Values, as_value
from warptune.tasks.spec.solvers import Solver, callers_folder

MOST_RANKS = 4096

Words = Sequence[Scalar | os.PathLike[str]]


@dataclass(kw_only=True, eq=False)
class Command(Solver):
    """An outside program, which finds its arguments as files in its working folder. See docs/outside-programs.md.

    `run`: the command as a list of words, or a function of `(g, c)` that gives one. No shell sees it.
    `build`: a command in the same form. It runs in a copy of the sources, once for each distinct list, and is cached.
    `sources`: the files and folders that it needs, inside the spec's folder.
    `ranks`: a number, or a function of `(g, c)`. A trial then takes that many devices, and starts under MPI.
    `device`: the kind that each rank gets, such as `"cpu"` or `"cuda"`.
    `launcher`: a function of the list of hosts that gives the words to replace `mpiexec -n N`.
    """

    run: Words | Callable[[Values, Values], Words]
    build: Words | Callable[[Values, Values], Words] | None = None
    sources: Sequence[str | os.PathLike[str]] = ()
    ranks: int | Callable[[Values, Values], int] | None = None
    device: Kind = HOST
    launcher: Callable[[list[str]], Words] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_functions("launcher")
        if self.workspace is not None:
            raise self.error("an outside program has memory of its own. Remove workspace=.")
        self.folder = callers_folder(__name__)
        self.sources = [self.sources] if isinstance(self.sources, str | os.PathLike) else self.sources
        if not isinstance(self.sources, list | tuple) or not all(
            isinstance(source, str | os.PathLike) for source in self.sources
        ):
            raise self.error(f"sources must be a list of paths, not {self.sources!r}.")
        self._require_kind(self.device)
        if self.launcher and self.ranks is None:
            raise self.error("a launcher starts MPI ranks. Say how many with ranks=.")
        no_values = Values({})
        for given, resolve in ((self.run, self.run_words), (self.build, self.build_words), (self.ranks, self.width)):
            if not callable(given):
                resolve(no_values, no_values)

    def runs_on(self, kind: Kind) -> bool:
        return kind == self.device

    def run_words(self, g: Values, c: Values) -> tuple[str, ...]:
        return self._words("run", self._resolved("run", g, c))

    def build_words(self, g: Values, c: Values) -> tuple[str, ...]:
        return () if self.build is None else self._words("build", self._resolved("build", g, c))

    def launcher_words(self, hosts: list[str]) -> tuple[str, ...]:
        return self._words("launcher", self._resolved("launcher", hosts))

    def width(self, g: Values, c: Values) -> int:
        """How many devices a trial takes."""
        ranks = 1 if self.ranks is None else self._resolved("ranks", g, c)
        if not isinstance(ranks, numbers.Integral) or isinstance(ranks, bool) or not 1 <= int(ranks) <= MOST_RANKS:
            raise self.error(f"ranks must be a whole number from 1 to {MOST_RANKS:,}, not {ranks!r}.")
        return int(ranks)

    def _resolved(self, name: str, *arguments: object) -> Any:
        given = getattr(self, name)
        return call_spec(f"solver {self.name!r}: {name}", given, *arguments) if callable(given) else given

    def _words(self, name: str, given: object) -> tuple[str, ...]:
        if not isinstance(given, list | tuple) or not given:
            raise self.error(
                f'{name} must be a list of arguments, as in ["./solver", "--tile", 8], not {given!r}. No shell is used.'
            )
        try:
            words = tuple(map(_word, given))
        except ValueError as error:
            raise self.error(f"{name}: {error}") from None
        if not words[0] or any("\0" in word for word in words):
            raise self.error(f"{name} must start with a program, and hold no NUL character: {given!r}.")
        return words


def _word(given: object) -> str:
    if isinstance(given, tuple | list | None):
        raise ValueError(f"{given!r} is not one argument. Leave out None, and spread a tuple, as in [*c.tile].")
    return os.fsdecode(given) if isinstance(given, os.PathLike) else str(as_value(given))
