"""Triton's jit functions: what they are made of, and how to make one again."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class JitParameter(NamedTuple):
    """A parameter of a JIT function."""

    name: str
    is_constexpr: bool
    has_default: bool
    default: Any


def is_kernel(thing: object) -> bool:
    from triton.runtime.jit import JITFunction

    return isinstance(thing, JITFunction)


def is_function(thing: object) -> bool:
    """Whether a value is a function under `@triton.jit` or `@triton.constexpr_function`."""
    from triton.runtime.jit import JITCallable

    return isinstance(thing, JITCallable)


def is_gluon(kernel: Any) -> bool:
    return bool(kernel.is_gluon())


def is_variadic(kernel: Any) -> bool:
    return any(one.kind is one.VAR_POSITIONAL for one in inspect.signature(kernel.fn).parameters.values())


def as_compiled(thing: Any) -> Any:
    """What `@triton.jit` would have made of a function without TRITON_INTERPRET. Anything else is given back."""
    return _as_compiled(thing) if type(thing).__name__ == "InterpretedFunction" else thing


@cache
def _as_compiled(interpreted: Any) -> Any:
    from triton.runtime.jit import JITFunction

    return JITFunction(interpreted.fn, **interpreted.rewriter.kwargs)


def source_of(function: Any) -> str:
    """A JIT function's definition, without decorators."""
    return str(function.src)


def scope_of(function: Any) -> Mapping[str, Any]:
    """A JIT function's globals, and what it closes over."""
    return dict(function.get_capture_scope())


def parameters_of(kernel: Any) -> list[JitParameter]:
    return [JitParameter(one.name, one.is_constexpr, one.has_default, one.default) for one in kernel.params]


def settings_of(kernel: Any) -> dict[str, Any]:
    """What `make_kernel` needs besides the source."""
    options = {name: getattr(kernel, name) for name in _JIT_OPTIONS}
    return {
        "annotations": {one.name: one.annotation for one in kernel.params if one.annotation},
        "options": {name: sorted(one, key=str) if "special" in name else one for name, one in options.items()},
    }


def make_kernel(function: Any, settings: Mapping[str, Any]) -> Any:
    """Makes a JIT function as `triton.jit` does, whether or not TRITON_INTERPRET is set."""
    from triton.runtime.jit import JITFunction

    function.__annotations__ = settings["annotations"]
    return JITFunction(function, **settings["options"])
