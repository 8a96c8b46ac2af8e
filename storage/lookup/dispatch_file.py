"""The file of what `perf_dispatch` has learnt. Programs import this, so it needs no NumPy or Arrow."""

import contextlib
import fcntl
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from warptune.storage.fileio import read_json, replace_file, require_format
from warptune.storage.lookup.published import read_published
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.text import local_path
from warptune.tasks.core.values import Scalar, digest

FORMAT = 1
MOST_RESULTS = 50_000  # past this, the oldest leave the file

MARK = "warptune_dispatch"
_MOST_EARLIER = 64
REMEDY = "Give a file that a dispatcher's save() wrote."

GeometryKey = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class DispatchResult:
    """What a dispatcher measured for one geometry on one device."""

    operation: str
    device: str
    geometry: dict[str, Scalar]
    samples_us: dict[str, tuple[float, ...]]  # by implementation, the winner first
    default: str  # the implementation that was registered first

    @property
    def winner(self) -> str:
        """The name of the fastest implementation."""
        return next(iter(self.samples_us))


@dataclass(frozen=True, slots=True)
class SavedResults:
    """A file's results. Each keeps its number across saves, so its final can name those that it supersedes."""

    results: dict[int, DispatchResult]
    earlier: list[str]  # the runs that the file's former contents became

    @property
    def run_id(self) -> str:
        return f"dispatch-{digest(self.render(), size=12)}"

    def render(self) -> bytes:
        lines = ",".join(f"\n    {json.dumps(_document(number, one))}" for number, one in self.results.items())
        start = f'{{\n  "{MARK}": {FORMAT},\n  "earlier": {json.dumps(self.earlier)},\n'
        return f'{start}  "results": [{lines}\n  ]\n}}\n'.encode()


def geometry_key(geometry: Mapping[str, Scalar]) -> GeometryKey:
    """A geometry's identity, the same before and after a perf-db has typed and filled in its fields."""
    return tuple(sorted((name, canonical_text(value)) for name, value in geometry.items() if value != ""))


def save(path: str | os.PathLike[str], results: Sequence[DispatchResult]) -> None:
    """Adds results to a file, and keeps what it holds of other dispatchers, devices and geometries."""
    path = local_path(path)
    with _taking_turns(path):
        is_there = os.path.isfile(path) and path.stat().st_size
        remedy = "It was left as it is: save under another name."
        old = parse_saved(str(path), read_json(path, remedy), remedy) if is_there else SavedResults({}, [])
        numbers = {_identity(one): number for number, one in old.results.items()}
        merged, last = dict(old.results), max(old.results, default=0)
        for place, result in enumerate(results, last + 1):
            merged[numbers.setdefault(_identity(result), place)] = result
        new = SavedResults(dict(list(merged.items())[-MOST_RESULTS:]), old.earlier)
        if not is_there or new.render() != old.render():
            earlier = [*old.earlier, old.run_id][-_MOST_EARLIER:] if old.results else []
            replace_file(path, replace(new, earlier=earlier).render())


def read_winners(path: str | os.PathLike[str], operation: str) -> dict[GeometryKey, dict[str, str]]:
    """Reads the winners, by geometry and device, from a saved or a published file."""
    document = read_json(local_path(path), "Give a file that `warptune publish` or a dispatcher's save() wrote.")
    if isinstance(document, dict) and MARK in document:
        found = [(one, one.winner) for one in parse_saved(str(path), document, REMEDY).results.values()]
    else:
        found = [(entry, entry.solver) for entry in read_published(path).entries]  # type: ignore[misc]
    winners = defaultdict[GeometryKey, dict[str, str]](dict)
    for one, winner in found:
        if one.operation == operation:
            winners[geometry_key(one.geometry)][one.device] = winner
    return dict(winners)


def _document(number: int, result: DispatchResult) -> dict[str, Any]:
    names = {"number": number, "operation": result.operation, "device": result.device, "geometry": result.geometry}
    return names | {"default": result.default, "samples_us": list(result.samples_us.items())}


def parse_saved(name: str, document: Any, remedy: str) -> SavedResults:
    if not isinstance(document, dict) or type(version := document.get(MARK)) is not int:
        raise StorageError(f"{name} does not hold a dispatcher's results. {remedy}")
    require_format(name, version, FORMAT)
    earlier, listed, results = document.get("earlier"), document.get("results"), {}
    if not isinstance(listed, list) or not isinstance(earlier, list) or not all(map(_is_name, earlier)):
        raise StorageError(f'{name}: "results" must be a list, and "earlier" a list of names. {remedy}')
    for place, one in enumerate(listed, 1):
        fault = next(
            (key for key, holds in _CHECKS.items() if not isinstance(one, dict) or not holds(one.get(key))), ""
        )
        if fault or one["number"] in results:
            raise StorageError(f'{name}, result {place}: "{fault or "number"}" is missing or wrong. {remedy}')
        samples = {solver: tuple(map(float, times)) for solver, times in one["samples_us"]}
        results[one["number"]] = DispatchResult(
            one["operation"], one["device"], one["geometry"], samples, one["default"]
        )
    return SavedResults(dict(sorted(results.items())), earlier[-_MOST_EARLIER:])


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != "" and value.isprintable()


def _is_value(value: Any) -> bool:
    if isinstance(value, str):
        return not re.search("[\ud800-\udfff]", value)
    return isinstance(value, int | float) and abs(value) < (2**63 if isinstance(value, int) else 1e308)


def _is_timed(pair: Any) -> bool:
    has_form = isinstance(pair, list) and len(pair) == 2 and _is_name(pair[0]) and isinstance(pair[1], list)
    return has_form and bool(pair[1]) and all(type(us) in (int, float) and 1e-6 < us < 1e15 for us in pair[1])


_CHECKS: dict[str, Any] = {
    "number": lambda value: type(value) is int and 0 < value < 2**40,
    "operation": _is_name,
    "device": _is_name,
    "default": _is_name,
    "geometry": lambda value: isinstance(value, dict) and all(_is_name(n) and _is_value(value[n]) for n in value),
    "samples_us": lambda value: isinstance(value, list) and value and all(map(_is_timed, value)),
}


def _identity(result: DispatchResult) -> tuple[str, str, GeometryKey]:
    return result.operation, result.device, geometry_key(result.geometry)


def canonical_text(value: Scalar) -> str:
    """A value as text, which is the same for numbers that Python holds equal."""
    return str(int(value) if not isinstance(value, str) and value == int(value) else value)


@contextlib.contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    """Locks the folder, since the file itself is replaced. Where that cannot be done, the last writer wins.

    NFS keeps a folder's lock to one host, so the present file is locked too.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError):
            folder = Path(os.path.realpath(path)).parent
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would keep it past the close
        with contextlib.suppress(OSError, ValueError):
            while os.path.isfile(path):
                file = stack.enter_context(path.open("r+b"))
                fcntl.flock(file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or the lock's holder has replaced it
                    break
        yield
