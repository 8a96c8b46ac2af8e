"""`@perf_dispatch`, and the methods of the function that it returns."""

import functools
import inspect
import os
import time
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast

from warptune.dispatch.dispatcher import CallDispatcher
from warptune.dispatch.settings import DispatchSettings
from warptune.dispatch.signatures import (
    DispatchError,
    Function,
    make_wrapper,
    require_accepts,
    require_same,
    signature_of,
)
from warptune.dispatch.stopwatches import Clock
from warptune.storage.lookup import dispatch_file

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
FilePath = str | os.PathLike[str]


class Dispatched(Protocol, Generic[P, R]):
    """What `perf_dispatch` returns: a plain function, so it is quick, can be a method and pickles by name."""

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> R: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any: ...

    def register(
        self, function: Function | None = None, /, *, compatible: Function | None = None, name: str | None = None
    ) -> Any:
        """Adds an implementation, and returns it unchanged.

        `function`: it takes the same arguments. Without one, this gives a decorator.
        `compatible`: a function of those arguments, asked on every call, that says whether it can do this one.
        `name`: its name in files, by default the function's.
        """

    def freeze(self, frozen: bool = True) -> None:
        """Stops all timing and exploring, or with `frozen` false starts them again."""

    def results(self) -> list[dispatch_file.DispatchResult]:
        """What its own timing has decided, for each geometry."""

    def save(self, path: FilePath) -> None:
        """Adds `results` to the file at `path`, which `warptune merge` and `load` read."""

    def load(self, path: FilePath) -> None:
        """Trusts the winners that the published or saved file at `path` has for this machine's devices."""


def perf_dispatch(
    *,
    geometry: Function,
    name: str | None = None,
    samples: int = 5,
    warmup: int = 1,
    explore_every: int | None = None,
    explore_seconds: float | None = None,
    epsilon: float = 0.0,
    max_geometries: int = 4096,
    timer: str = "auto",
    clock: Clock = time.perf_counter,
) -> Callable[[Callable[P, R]], Dispatched[P, R]]:
    """A decorator that makes a function call the fastest of the implementations registered with it.

    It needs no tuning run: the implementations take turns on the program's real calls, and are timed there. Their
    results are never compared. The decorated function's body never runs, and it gains the methods of `Dispatched`.

    `geometry`: a function of the same arguments. Calls for which it gives the same value share a winner.
    `name`: its name in files, by default the function's.
    `samples`, `warmup`: how many timed calls each implementation gets, and how many untimed ones first.
    `explore_every`, `explore_seconds`: time them all again after so many calls, or so long.
    `epsilon`: instead, the share of calls that time a random one.
    `max_geometries`: past this many, old ones are forgotten.
    `timer`: `"cpu"`, `"cupy"` or `"torch"`. By default it follows from the arguments.
    `clock`: the host's clock.
    """
    settings = DispatchSettings(
        samples=samples,
        warmup=warmup,
        explore_every=explore_every,
        explore_seconds=explore_seconds,
        epsilon=epsilon,
        max_geometries=max_geometries,
        timer=timer,
        clock=clock,
    )

    def decorate(prototype: Callable[P, R]) -> Dispatched[P, R]:
        signature = signature_of("perf_dispatch: the prototype", prototype)
        own_name = getattr(prototype, "__qualname__", "").rpartition("<locals>.")[2]
        dispatcher = CallDispatcher(_stable_name("perf_dispatch", own_name if name is None else name), settings)
        require_accepts(f"{dispatcher.name}: geometry", geometry, signature)
        front = functools.wraps(prototype)(make_wrapper(signature, geometry, dispatcher.plans, dispatcher.decide))
        vars(front).update(
            register=functools.partial(_register, dispatcher, signature),
            freeze=dispatcher.freeze,
            results=dispatcher.results,
            save=lambda path: dispatch_file.save(path, dispatcher.results()),
            load=lambda path: dispatcher.take_hints(dispatch_file.read_winners(path, dispatcher.name)),
        )
        return cast(Dispatched[P, R], front)

    return decorate


def _register(
    dispatcher: CallDispatcher,
    signature: inspect.Signature,
    function: Function | None = None,
    /,
    *,
    compatible: Function | None = None,
    name: str | None = None,
) -> Any:
    if function is None:
        return functools.partial(_register, dispatcher, signature, compatible=compatible, name=name)
    name = getattr(function, "__name__", "") if name is None else name
    where = f"{dispatcher.name}: implementation {name!r}"
    require_same(where, function, signature)
    if compatible is not None:
        require_accepts(f"{where}: compatible", compatible, signature)
    dispatcher.add(_stable_name(f"{dispatcher.name}.register", name), function, compatible)
    return function


def _stable_name(where: str, name: object) -> str:
    """Checks a name, which goes into files and into WARPTUNE_DISPATCH."""
    if not isinstance(name, str) or not name.isprintable() or not name or set(name) & set("<=, "):
        raise DispatchError(f"{where}: {name!r} cannot be a name. Give name=, with no space, comma, = or <.")
    return name
