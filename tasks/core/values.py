"""Geometries and configs: as users' code sees them, as keys, as text and as macros."""

import enum
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

Scalar = int | float | bool | str
Value = Scalar | None | tuple["Value", ...]  # of a parameter. A geometry has only scalars
K = TypeVar("K")
T = TypeVar("T")

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
_MACRO_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ESCAPES_A_MACRO = re.compile(r"[\x00-\x1f]|\\\s*$|/\*|//")


class Values(Mapping[str, Any]):
    """The `g` and `c` that a spec's functions get: a read-only mapping, which also reads by attribute, as `g.n`."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self.__dict__.update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no {name!r} here, only: {', '.join(self.__dict__) or 'nothing'}")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a geometry or config cannot be changed")

    def __getitem__(self, name: str) -> Any:
        return self.__dict__[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __eq__(self, other: object) -> bool:
        # Not through `items()`, which a parameter of that name hides.
        return isinstance(other, Mapping) and self.__dict__ == {name: other[name] for name in other}

    def __hash__(self) -> int:
        return hash(frozenset(self.__dict__.items()))

    def __repr__(self) -> str:
        return as_text(self.__dict__)


def as_key(values: Mapping[str, Value]) -> str:
    """Compact JSON with sorted names: how records and the perf-db hold a geometry or a config."""
    return _encode({name: values[name] for name in values})


def from_key(key: str) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(key)
    return as_config(values) if "[" in key else values


def as_config(values: Mapping[str, Any]) -> dict[str, Value]:
    """A config that was read from JSON, with its tuples back. Raises ValueError for what no parameter can be."""
    return {name: as_value(value) for name, value in values.items()}


def as_value(value: Any) -> Value:
    """A plain Python value, also for a NumPy one, a list or an enum's member: configs must survive JSON unchanged."""
    if isinstance(value, tuple | list):
        return tuple(map(as_value, value))
    value = value.value if isinstance(value, enum.Enum) and isinstance(value, int | str) else value
    plain = value.item() if hasattr(value, "dtype") and getattr(value, "ndim", None) == 0 else value
    if not isinstance(plain, int | float | str | None) or (isinstance(plain, float) and not math.isfinite(plain)):
        raise ValueError(f"{value!r} is not an integer, a finite float, a boolean, a string, None or a tuple of these.")
    return plain


def value_order(value: object) -> tuple[int, Any]:
    """A sort key for values of any type: None, numbers, strings and then tuples."""
    if isinstance(value, tuple):
        return 3, [value_order(item) for item in value]
    return (2, value) if isinstance(value, str) else (1, value) if isinstance(value, int | float) else (0, 0)


def as_text(values: Mapping[str, Value]) -> str:
    """Values as text, such as `m=64,n=8`, as `--shape` takes them."""
    return ",".join(f"{name}={value_text(values[name])}" for name in values)


def value_text(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(value_text, value))}{',' * (len(value) == 1)})"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def digest(*parts: str | bytes, size: int = 8) -> str:
    """A hash of `parts` in which their boundaries count, as 2 * `size` hex digits."""
    import hashlib  # here, since a look-up at run time hashes nothing, and its import takes milliseconds

    state = hashlib.blake2b(digest_size=size)
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        state.update(b"%d:" % len(data))
        state.update(data)
    return state.hexdigest()


def as_tuple(given: object) -> tuple[Any, ...]:
    """The items of an argument that may be several values, one, or None."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return () if given is None else (given,)
    return tuple(given)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Groups items by a key, keeping their order. Unlike `itertools.groupby`, it needs no sorting."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def distance(ours: Mapping[str, Scalar], theirs: Mapping[str, Scalar]) -> float:
    """The distance between two geometries: about the sum of the logarithms of their ratios."""
    return sum(_gap(value, theirs.get(name)) for name, value in ours.items())


def _gap(ours: object, theirs: object) -> float:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return abs(math.asinh(ours) - math.asinh(theirs))
    return float(ours != theirs)


def as_macros(values: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """As C macros. None gives none, and a tuple also gives one for each item: NAME_0, NAME_1, ... Raises ValueError."""
    for name in values:
        if (value := values[name]) is not None:
            yield _macro(name, value)
        if isinstance(value, tuple | list):
            yield from as_macros({f"{name}_{place}": item for place, item in enumerate(value)})


def _macro(name: str, value: object) -> tuple[str, str]:
    """A macro's name and text. Strings are pasted as code, so nothing in them may reach past the line."""
    try:
        text = _macro_text(as_value(value))
    except ValueError as error:
        raise ValueError(f"macro {name}: {error}") from None
    if not isinstance(name, str) or not _MACRO_NAME.fullmatch(name) or _ESCAPES_A_MACRO.search(text):
        raise ValueError(
            f"{name!r}={value!r} cannot be a macro. Use a C identifier, and a value of one line "
            "with no comment and no backslash at its end."
        )
    return name, text


def _macro_text(value: Value) -> str:
    """A value as code. A tuple is its items and commas, to put in braces or among a template's arguments."""
    if value is None:
        raise ValueError("None inside a tuple has no text in C.")
    if isinstance(value, tuple):
        return ",".join(f"{{{_macro_text(one)}}}" if isinstance(one, tuple) else _macro_text(one) for one in value)
    return str(int(value) if isinstance(value, bool) else value)
