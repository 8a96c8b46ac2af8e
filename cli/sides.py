"""What `diff` and `bench` compare: the selected configs of a perf-db or of a published file."""

import math
import os
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from warptune.cli.text import printable
from warptune.orchestrator.results import Rates
from warptune.storage.diffing import Fields
from warptune.storage.published import read_published
from warptune.tasks.errors import OptionError, StorageError
from warptune.tasks.records import Entry
from warptune.tasks.values import as_key

Place = tuple[str, str, str]  # operation, device and geometry


@dataclass(frozen=True, slots=True)
class Side:
    entries: list[Entry]
    fields: Fields
    rates: Mapping[Place, Rates] = field(default_factory=dict)  # a published file has none
    damaged: bool = False
    other_devices: frozenset[str] = frozenset()  # that it had before `only`

    @property
    def devices(self) -> frozenset[str]:
        return self.other_devices.union(entry.device for entry in self.entries)

    def only(self, places: Set[Place]) -> "Side":
        kept = [entry for entry in self.entries if place_of(entry) in places]
        return replace(self, entries=kept, other_devices=self.devices)

    def rates_of(self, entry: Entry | None) -> Rates | None:
        return self.rates.get(place_of(entry)) if entry and self.rates else None


def place_of(entry: Entry) -> Place:
    return entry.operation, entry.device, as_key(entry.geometry)


def read_side(name: str) -> Side:
    if os.path.exists(name) and not os.path.isdir(name):
        published = read_published(name)
        places = {(entry.operation, entry.device) for entry in published.entries}
        return Side(published.entries, {(one, on): published.operations[one].on(on).fields for one, on in places})
    if not os.path.lexists(name) and "@" not in name:
        raise StorageError(f"there is no perf-db or published file at {name}. Check the path.")
    return read_db(name)


def read_db(name: str) -> Side:
    from warptune.cli.database import opened  # two published files need no Arrow
    from warptune.storage.selection import Selection

    with opened(name) as db:
        selection, rates = Selection(db), {}
        entries = selection.entries()
        for entry in entries:
            place = place_of(entry)
            final = selection.verdicts((*place, entry.cache, entry.objective))[0].final
            work = final.flops, final.bytes, final.points
            if any(work) and all(0 <= amount < math.inf for amount in work):
                rates[place] = Rates.of(*work, entry.time_us / 1e6)
        fields = {key: record.fields for key, record in selection.operations.items()}
        return Side(entries, fields, rates, bool(db.problems))


def rivals(old: Set[str], new: Set[str]) -> dict[str, str]:
    """For --across-devices: each old device that only its side has, and the new one that it is compared with."""
    theirs, ours = sorted(old - new), sorted(new - old)
    if len(theirs) == len(ours) == 1:
        return {theirs[0]: ours[0]}
    pairs: dict[str, str] = {}
    for is_gpu in (True, False):
        alike = [[device for device in side if device.endswith(" SMs)") == is_gpu] for side in (theirs, ours)]
        if all(alike) and max(map(len, alike)) > 1:
            names = " with ".join(printable(" or ".join(side)) for side in alike)
            raise OptionError(
                f"--across-devices cannot tell whether to compare {names}. Use a perf-db for each device."
            )
        pairs |= dict(zip(*alike, strict=False))
    return pairs
