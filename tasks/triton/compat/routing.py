"""Sends a running program's launches to a function of ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

from warptune.tasks.triton.compat.tuners import autotuner_class

Route = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # kernel, its own `run`, arguments


def route_tuners(route: Route) -> None:
    """Sends every launch of an autotuner to `route`. A subclass that ends in Triton's `run` still runs its own part."""

    def patch(kind: Any) -> None:
        code = getattr(vars(kind).get("run"), "__code__", None)
        if code and (kind is base or not {"super", "Autotuner"} & set(code.co_names)):
            _route(kind, route)
        for subclass in kind.__subclasses__():
            patch(subclass)

    patch(base := autotuner_class())
    setattr(base, "__init_subclass__", classmethod(patch))  # noqa: B010


def route_jit_functions(route: Route) -> None:
    """Sends every launch of a jit function to `route`, also those that an autotuner makes."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    _route(JITFunction, route)
    if hasattr(InterpretedFunction, "run"):
        return _route(InterpretedFunction, route)

    def untuned(kernel: Any, /, *arguments: Any, **named: Any) -> Any:  # in Triton 3.5, each has a `run` of its own
        return kernel.run(*arguments, **named)

    def launch(kernel: Any, grid: object, /, *arguments: Any, **named: Any) -> Any:
        return route(kernel, untuned, arguments, named | {"grid": grid, "warmup": False})

    InterpretedFunction.__getitem__ = lambda kernel, grid: partial(launch, kernel, grid)


def _route(kind: Any, route: Route) -> None:
    original = getattr(kind.run, "unrouted", kind.run)

    def run(kernel: Any, /, *arguments: Any, **named: Any) -> Any:
        return route(kernel, original, arguments, named)

    vars(run)["unrouted"] = original
    kind.run = run
