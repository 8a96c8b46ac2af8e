"""Geometries and configs: as users' code sees them, as keys, and as text."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

Scalar = int | float | bool | str
K = TypeVar("K")
T = TypeVar("T")

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


class Values(Mapping[str, Any]):
    """The `g` and `c` of a spec: read-only, by attribute or by key."""

    def __init__(self, values: Mapping[str, Scalar]) -> None:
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


def as_key(values: Mapping[str, Scalar]) -> str:
    """Compact JSON with sorted names: how records and the perf-db hold a geometry or a config."""
    return _encode({name: values[name] for name in values})


def from_key(key: str) -> dict[str, Scalar]:
    values: dict[str, Scalar] = json.loads(key)
    return values


def as_text(values: Mapping[str, Scalar]) -> str:
    """Values as text, such as `m=64,n=8`, as `--shape` takes them."""
    return ",".join(f"{name}={value_text(values[name])}" for name in values)


def value_text(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def digest(*parts: str | bytes, size: int = 8) -> str:
    """A hash of `parts` in which their boundaries count, as 2 * `size` hex digits."""
    import hashlib  # here, since a look-up at run time hashes nothing, and its import takes milliseconds

    state = hashlib.blake2b(digest_size=size)
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        state.update(b"%d:" % len(data))
        state.update(data)
    return state.hexdigest()


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Groups items by a key, keeping their order. Unlike `itertools.groupby`, it needs no sorting."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
