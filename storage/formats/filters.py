"""Narrows a perf-db to what one file of another tool can hold."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.resolver import matching_devices
from warptune.tasks.core.devices import parse_device
from warptune.tasks.core.errors import StorageError

_LISTED = 10


class Filters(TypedDict, total=False):
    """The options of `publish` that narrow a perf-db. `geometry` is the `wanted_values` of `--where`."""

    operation: str
    device: str
    geometry: Mapping[str, Sequence[str]]
    solver: str


def only(db: PerfDb, noun: str, flag: str, fitting: Iterable[str], known: Iterable[str]) -> str:
    """The single name in `fitting`, which are those of `known` that the user's `flag` leaves."""
    names = sorted(set(fitting))
    if not names:
        raise StorageError(f"{db.path} has no {noun} to write that fits {flag}. Choose from: {_listed(known)}.")
    if len(names) > 1:
        raise StorageError(
            f"a file of this format holds one {noun}, but {db.path} has {len(names)}. "
            f"Choose with {flag}: {_listed(names)}."
        )
    return names[0]


def one_device(db: PerfDb, devices: Iterable[str], wanted: str | None) -> str:
    """The single device that fits `wanted`: its id, its name, or a part of the id in any case."""
    known = set(devices)
    named = [device for device in known if wanted in (device, parse_device(device).name)]
    return only(db, "device", "--device", named or matching_devices(wanted, known), known)


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    more = f"; and {len(ordered) - _LISTED} more" if len(ordered) > _LISTED else ""
    return "; ".join(ordered[:_LISTED]) + more
