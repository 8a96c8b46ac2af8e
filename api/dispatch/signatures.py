"""A prototype's signature: what must match it, and the function that users call in its place."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from warptune.tasks.core.errors import WarptuneError

Function = Callable[..., Any]

# Python binds the arguments and fills in the defaults, which is several times quicker than *args and **kwargs.
# A plan is a test of whether to explore again, and steps of (compatible, function): the first that fits is run.
# Without a function, it is for `decide` to say.
_FRONT = """
def front{parameters}:
    _wt_geometry = _wt_geometry_of({arguments})
    try:
        _wt_due, _wt_steps = _wt_plans[
            _wt_tuple(_wt_geometry.items()) if _wt_geometry.__class__ is _wt_dict else _wt_geometry
        ]
    except _wt_misses:
        pass
    else:
        if _wt_due is None or not _wt_due():
            for _wt_fits, _wt_run in _wt_steps:
                if _wt_fits is None or _wt_fits({arguments}):
                    if _wt_run is None:
                        break
                    return _wt_run({arguments})
    return _wt_decide(_wt_geometry, {arguments})
"""
_FORWARDED: dict[object, str] = {
    Parameter.VAR_POSITIONAL: "*{0}",
    Parameter.VAR_KEYWORD: "**{0}",
    Parameter.KEYWORD_ONLY: "{0}={0}",
}


class DispatchError(WarptuneError):
    """A dispatcher is set up wrongly, or has nothing to call."""


def signature_of(where: str, function: object) -> inspect.Signature:
    if not callable(function) or isinstance(function, staticmethod):
        raise DispatchError(f"{where} must be a function, not {function!r}. Put @staticmethod or @classmethod above.")
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(function) for test in tests):
        raise DispatchError(f"{where} is async or a generator, so a call ends before its work. Use a plain function.")
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        raise DispatchError(f"{where} has no signature to read. Wrap it in a function of your own.") from None


def require_same(where: str, function: object, prototype: inspect.Signature) -> None:
    """Checks that a function has the prototype's parameters. Annotations may differ, and defaults be left out."""
    signature = signature_of(where, function)
    pairs = zip(signature.parameters.values(), prototype.parameters.values(), strict=False)
    if _bare(signature) != _bare(prototype) or not all(_same_default(ours, theirs) for ours, theirs in pairs):
        raise DispatchError(f"{where} takes {signature}, but the prototype takes {prototype}. Make them the same.")


def require_accepts(where: str, function: Any, prototype: inspect.Signature) -> None:
    parameters = prototype.parameters.values()
    positional = [one for one in parameters if one.kind not in _FORWARDED]
    named = {one.name: one for one in parameters if one.kind is Parameter.KEYWORD_ONLY}
    try:
        signature = inspect.signature(function)
        # What the prototype gathers may fill any parameters.
        is_open = len(positional) + len(named) < len(parameters)
        (signature.bind_partial if is_open else signature.bind)(*positional, **named)
    except ValueError:  # a built-in function that does not say
        return
    except TypeError as error:
        raise DispatchError(f"{where} must be a function that takes the arguments {prototype}: {error}.") from None


def make_wrapper(signature: inspect.Signature, geometry: Function, plans: Mapping[Any, Any], decide: Function) -> Any:
    parameters = signature.parameters.values()
    arguments = ", ".join(_FORWARDED.get(one.kind, "{0}").format(one.name) for one in parameters)
    given = {"geometry_of": geometry, "plans": plans, "decide": decide, "tuple": tuple, "dict": dict}
    # Hashing or comparing an odd geometry may raise anything.
    names: dict[str, Any] = {f"_wt_{name}": value for name, value in (given | {"misses": Exception}).items()}
    # Only parameters' names go into the source, and `inspect` allows nothing but identifiers for those.
    exec(compile(_FRONT.format(parameters=_bare(signature), arguments=arguments), "<perf_dispatch>", "exec"), names)
    front, optional = names["front"], [one for one in parameters if one.default is not one.empty]
    front.__defaults__ = tuple(one.default for one in optional if one.kind is not Parameter.KEYWORD_ONLY)
    front.__kwdefaults__ = {one.name: one.default for one in optional if one.kind is Parameter.KEYWORD_ONLY}
    return front


def _bare(signature: inspect.Signature) -> inspect.Signature:
    return inspect.Signature([Parameter(one.name, one.kind) for one in signature.parameters.values()])


def _same_default(ours: Parameter, prototypes: Parameter) -> bool:
    return ours.default is ours.empty or repr(ours.default) == repr(prototypes.default)
