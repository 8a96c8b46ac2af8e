"""`wt.diff`: reads the selected configs of perf-dbs and published files, and compares them."""

import math
import numbers
import os
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from warptune.database.access import PathName, downloaded, path_text, reading, spelling_flags
from warptune.orchestrator.model.results import Rates
from warptune.storage.lookup.published import read_published
from warptune.storage.queries import diff as changes
from warptune.storage.queries.diff import Change, Diff, Fields
from warptune.tasks.core.devices import is_gpu
from warptune.tasks.core.display import Summarised, Summary
from warptune.tasks.core.errors import OptionError, StorageError
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import Entry
from warptune.tasks.core.text import escape_controls, is_address
from warptune.tasks.core.values import as_key

EntryKey = tuple[str, str, str]  # operation, device and geometry
NO_COMMON_DEVICE = "the two sides have no device in common. To compare two machines, add {}."


@dataclass(frozen=True, slots=True)
class Side:
    """One side of a comparison: the selected configs of a perf-db or a published file."""

    entries: list[Entry] = field(default_factory=list)
    fields: Fields = field(default_factory=dict)
    rates: Mapping[EntryKey, Rates] = field(default_factory=dict)  # a published file has none
    damaged: bool = False
    other_devices: frozenset[str] = frozenset()  # that it had before `only`

    @property
    def devices(self) -> frozenset[str]:
        return self.other_devices.union(entry.device for entry in self.entries)

    def only(self, places: Set[EntryKey]) -> "Side":
        kept = [entry for entry in self.entries if place_of(entry) in places]
        return replace(self, entries=kept, other_devices=self.devices)

    def rates_of(self, entry: Entry | None) -> Rates | None:
        return self.rates.get(place_of(entry)) if entry and self.rates else None


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class DiffResult(Summarised, Diff):
    """How two sets of selected configs differ.

    `changes` has a `wt.Change` for each geometry and device, `counts` their number by kind, and `mean_ratio` the
    geometric mean of new time over old.
    """

    failed: tuple[Change, ...] = ()  # slower by more than `fail_slower`
    failure: str = ""  # why it does not pass, if it does not
    notes: tuple[str, ...] = ()
    _old: Side = field(default_factory=Side)
    _new: Side = field(default_factory=Side)

    @property
    def passes(self) -> bool:
        """Whether `fail_slower` is met, or was not given. A check that could not be made has not passed."""
        return not self.failure

    def to_json(self) -> dict[str, Any]:
        """The counts and changes, under the keys of `warptune diff --json`."""
        return Diff.to_json(self) | {"failed": [change.to_json() for change in self.failed]}

    def _summary(self) -> Summary:
        fields = {**self._old.fields, **self._new.fields}
        has_devices = len({change.entry.device for change in self.changes}) > 1
        notable = sorted(self.notable, key=lambda change: -abs(math.log(change.ratio or 1)))
        rows = ([one.entry.operation, one.entry.device * has_devices, *one.cells(fields)] for one in notable)
        headers = ["operation", "device", "geometry", "change", ">old", ">new", ">by", "config"]
        notes = [f"Failed: {self.failure}."] if self.failure else []
        return Summary(self.sentence, headers, rows, len(notable), [*notes, *self.notes])


def diff(old: PathName, new: PathName, *, fail_slower: float | None = None, across_devices: bool = False) -> DiffResult:
    """Compares two sets of selected configs, as `warptune diff` does.

    `old` and `new` are each a perf-db, `DB@SNAPSHOT` or a published file, here or on S3. With `fail_slower`, the
    result `passes` only if no geometry is slower by more than its noise and that many percent; nothing is raised.
    `across_devices` compares a device that only `old` has with one that only `new` has.
    """
    with spelling_flags(diff):
        check_limit(fail_slower)
        sides = read_side(path_text("old", old)), read_side(path_text("new", new))
        return compare(*sides, fail_slower, across_devices)


def compare(old: Side, new: Side, fail_slower: float | None, across_devices: bool) -> DiffResult:
    pairs = rivals(old.devices, new.devices) if across_devices else {}
    found = changes.diff(old.entries, new.entries, new.fields, pairs)
    notes = [f"Old results for {ours} are from {theirs}." for theirs, ours in pairs.items()]
    if old.devices and new.devices and old.devices.isdisjoint(new.devices) and not across_devices:
        notes.append(NO_COMMON_DEVICE.format("across_devices=True"))
    failed, failure = [] if fail_slower is None else found.slower_than(fail_slower), ""
    if failed:
        worse = "worse" if any(change.entry.energy_uj for change in failed) else "slower"
        failure = f"{count(len(failed), 'geometry')} {worse} by more than {fail_slower:g}%"
    elif fail_slower is not None and (old.damaged or new.damaged):
        failure = "a perf-db is damaged, so a slowdown could go unseen. `warptune db verify` names the files"
    elif fail_slower is not None and found.mean_ratio is None:
        failure = (
            "nothing could be compared, so a slowdown could go unseen. "
            "Both sides need a geometry that was timed on the same device, with the same cache mode and objective, "
            "and is not stale"
        )
    return DiffResult(found.changes, failed=tuple(failed), failure=failure, notes=tuple(notes), _old=old, _new=new)


def check_limit(fail_slower: float | None) -> None:
    if fail_slower is not None and not (isinstance(fail_slower, numbers.Real) and 0 <= fail_slower < math.inf):
        given = f"{fail_slower:g}" if isinstance(fail_slower, float) else repr(fail_slower)
        raise OptionError(f"--fail-slower: {given} is not a percentage of 0 or more. Write 5 for 5%.")


def place_of(entry: Entry) -> EntryKey:
    return entry.operation, entry.device, as_key(entry.geometry)


def read_side(name: str) -> Side:
    if (data := downloaded(name)) is not None or (os.path.exists(name) and not os.path.isdir(name)):
        published = read_published(name, data=data)
        places = {(entry.operation, entry.device) for entry in published.entries}
        return Side(published.entries, {(one, on): published.operations[one].on(on).fields for one, on in places})
    if not os.path.lexists(name) and "@" not in name and not is_address(name):
        raise StorageError(f"there is no perf-db or published file at {name}. Check the path.")
    return read_db(name)


def read_db(name: str) -> Side:
    from warptune.storage.queries.selection import Selection  # two published files need no Arrow

    with reading(name) as db:
        selection, rates = Selection(db), {}
        entries = selection.entries()
        for entry in entries:
            final = selection.verdict_of(entry).final
            if found := rates_of(entry, final.flops, final.bytes, final.points):
                rates[place_of(entry)] = found
        return Side(entries, selection.fields, rates, bool(db.damage))


def rates_of(entry: Entry, flops: float, bytes: float, points: float) -> Rates | None:
    """An entry's rates, if its final recorded work that can be true."""
    work = flops, bytes, points
    is_known = any(work) and all(0 <= amount < math.inf for amount in work)
    return Rates.of(*work, entry.time_us / 1e6) if is_known else None


def rivals(old: Set[str], new: Set[str]) -> dict[str, str]:
    """Pairs each device that only the old side has with one of the new side's, for --across-devices."""
    theirs, ours = sorted(old - new), sorted(new - old)
    if len(theirs) == len(ours) == 1:
        return {theirs[0]: ours[0]}
    pairs: dict[str, str] = {}
    for of_gpus in (True, False):
        alike = [[device for device in side if is_gpu(device) == of_gpus] for side in (theirs, ours)]
        if all(alike) and max(map(len, alike)) > 1:
            names = " with ".join(escape_controls(" or ".join(side)) for side in alike)
            raise OptionError(
                f"--across-devices cannot tell whether to compare {names}. Use a perf-db for each device."
            )
        pairs |= dict(zip(*alike, strict=False))
    return pairs
