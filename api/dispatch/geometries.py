"""Turns what a `geometry` function returns into named values that mean the same in every process."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

from warptune.tasks.core.text import escape_surrogates
from warptune.tasks.core.values import Scalar

_DEEPEST = 8
_LONGEST = 2000


def as_geometry(given: Any) -> dict[str, Scalar]:
    """Converts a value to named scalars; one with no names becomes the field `key`. Raises ValueError."""
    fields = _fields_of(given)
    if fields is None or not all(isinstance(name, str) and name.isidentifier() for name in fields):
        fields = {"key": given}
    return {name: _scalar(fields[name], 0) for name in fields}


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _scalar(value: Any, depth: int) -> Scalar:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    if isinstance(value, float) and math.isfinite(value) and abs(value) < 1e308:
        return float(value) + 0.0
    if hasattr(value, "dtype") and hasattr(value, "item") and not isinstance(value, float | str):
        if value.ndim:
            raise ValueError("an array, where its shape or dtype belongs")
        if type(item := value.item()) is not type(value):
            return _scalar(item, depth)
    text = _text(value, depth)
    if len(text) > _LONGEST:
        raise ValueError(f"a value longer than the limit of {_LONGEST:,} characters")
    return escape_surrogates(text)


def _text(value: Any, depth: int) -> str:
    if depth > _DEEPEST:
        raise ValueError(f"a value nested deeper than the limit of {_DEEPEST} levels")
    if isinstance(value, tuple | list):
        return f"({', '.join(str(_scalar(one, depth + 1)) for one in value[:_LONGEST])})"
    if (fields := _fields_of(value)) is not None:
        return _text({(_scalar(name, depth + 1), _scalar(fields[name], depth + 1)) for name in fields}, depth)
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(str(_scalar(one, depth + 1)) for one in value))}}}"
    text = str(value)
    if " at 0x" in text and not isinstance(value, str):
        raise ValueError(f"a {type(value).__qualname__}, which has no name but its address")
    return text
