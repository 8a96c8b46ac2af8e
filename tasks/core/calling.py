"""Calls the functions of a spec, and says which one failed."""

from collections.abc import Callable
from typing import TypeVar

from warptune.tasks.core.errors import SpecError, describe_exception
from warptune.tasks.core.values import Values

T = TypeVar("T")


def call_spec(what: str, function: Callable[..., T], *arguments: object, **named: object) -> T:
    """Calls a function of the spec. If it raises, says which one, where, and for what."""
    try:
        return function(*arguments, **named)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        subject = " and ".join(repr(argument) for argument in arguments if isinstance(argument, Values) and argument)
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        raise SpecError(
            f"{what} failed{f' for {subject}' if subject else ''}: {describe_exception(error, file)}"
        ) from error
