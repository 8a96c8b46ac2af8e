"""Runs `diff`: reads the selected configs of perf-dbs and published files, and prints how they differ."""

import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import groupby

from warptune.cli.terminal.layout import columns, styled
from warptune.cli.terminal.output import Exit, Output, warn
from warptune.cli.terminal.text import printable
from warptune.cli.views import rates
from warptune.orchestrator.model.results import Rates
from warptune.storage.lookup.published import read_published
from warptune.storage.queries.diff import Change, ChangeKind, Diff, Fields, diff
from warptune.tasks.core.devices import is_gpu
from warptune.tasks.core.errors import OptionError, StorageError
from warptune.tasks.core.formatting import MISSING, choice, count, microjoules, microseconds, number, short_geometry
from warptune.tasks.core.records import Entry
from warptune.tasks.core.text import is_address
from warptune.tasks.core.values import as_key

EntryKey = tuple[str, str, str]  # operation, device and geometry

_KINDS = list(ChangeKind)
_ENERGY_WORDS = {ChangeKind.SLOWER: "more energy", ChangeKind.FASTER: "less energy"}
_USERS_TEXT = ("geometry", "config", "operation", "dtype")
_FAILURES_LISTED = 20


@dataclass(frozen=True, slots=True)
class Side:
    """One side of a comparison: the selected configs of a perf-db or a published file."""

    entries: list[Entry]
    fields: Fields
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


def place_of(entry: Entry) -> EntryKey:
    return entry.operation, entry.device, as_key(entry.geometry)


def read_side(name: str) -> Side:
    data = _downloaded(name) if is_address(name) else None
    if data is not None or (os.path.exists(name) and not os.path.isdir(name)):
        published = read_published(name, data=data)
        places = {(entry.operation, entry.device) for entry in published.entries}
        return Side(published.entries, {(one, on): published.operations[one].on(on).fields for one, on in places})
    if not os.path.lexists(name) and "@" not in name and not is_address(name):
        raise StorageError(f"there is no perf-db or published file at {name}. Check the path.")
    return read_db(name)


def _downloaded(address: str) -> bytes | None:
    """The bytes of the file at an address, or None if it is no file."""
    from warptune.storage.db.locations import is_file, locate, reaching, read_regular

    if "@" in address.rpartition("/")[2] or not is_file(path := locate(address)):
        return None
    with reaching(path):
        return read_regular(path)


def read_db(name: str) -> Side:
    from warptune.cli.views.filters import opened  # two published files need no Arrow
    from warptune.storage.queries.selection import Selection

    with opened(name) as db:
        selection, rates = Selection(db), {}
        entries = selection.entries()
        for entry in entries:
            place = place_of(entry)
            final = selection.verdict_of(entry).final
            work = final.flops, final.bytes, final.points
            if any(work) and all(0 <= amount < math.inf for amount in work):
                rates[place] = Rates.of(*work, entry.time_us / 1e6)
        return Side(entries, selection.fields, rates, bool(db.damage))


def rivals(old: Set[str], new: Set[str]) -> dict[str, str]:
    """Pairs each device that only the old side has with one of the new side's, for --across-devices."""
    theirs, ours = sorted(old - new), sorted(new - old)
    if len(theirs) == len(ours) == 1:
        return {theirs[0]: ours[0]}
    pairs: dict[str, str] = {}
    for of_gpus in (True, False):
        alike = [[device for device in side if is_gpu(device) == of_gpus] for side in (theirs, ours)]
        if all(alike) and max(map(len, alike)) > 1:
            names = " with ".join(printable(" or ".join(side)) for side in alike)
            raise OptionError(
                f"--across-devices cannot tell whether to compare {names}. Use a perf-db for each device."
            )
        pairs |= dict(zip(*alike, strict=False))
    return pairs


def run(old: str, new: str, format: str, fail_slower: float | None, across_devices: bool) -> Exit:
    output = Output()
    check_limit(fail_slower)
    return report(output, read_side(old), read_side(new), format, fail_slower, across_devices)


def check_limit(fail_slower: float | None) -> None:
    if fail_slower is not None and not 0 <= fail_slower < math.inf:
        raise OptionError(f"--fail-slower: {fail_slower:g} is not a percentage of 0 or more. Write 5 for 5%.")


def report(output: Output, old: Side, new: Side, format: str, fail_slower: float | None, across_devices: bool) -> Exit:
    """Prints the changes, and gives the exit status. A check that could not be made has not passed."""
    pairs = rivals(old.devices, new.devices) if across_devices else {}
    fields, damaged = {**old.fields, **new.fields}, old.damaged or new.damaged
    changes = diff(old.entries, new.entries, new.fields, pairs)
    notes = [printable(f"Old results for {ours} are from {theirs}.") for theirs, ours in pairs.items()]
    cases = list(_cases(changes, old, new))
    failures = [] if fail_slower is None else changes.slower_than(fail_slower)
    if format == "json":
        failed = {"failed": [change.to_json() for change in failures]}
        output.document(changes.to_json() | failed | rates.to_json(cases, with_old=True))
    elif format == "markdown":
        output.lines(_markdown(changes, fields, new, cases, notes))
    else:
        output.lines(
            [*table(changes.changes, fields, new), *rates.lines(cases, output.width), *notes, summary(changes)]
        )
    if old.devices and new.devices and old.devices.isdisjoint(new.devices) and not across_devices:
        warn("note: the two sides have no device in common. To compare two machines, add --across-devices.")
    if failures:
        worse = "worse" if any(change.entry.energy_uj for change in failures) else "slower"
        warn(f"failed: {count(len(failures), 'geometry')} {worse} by more than {fail_slower:g}%:")
        list_on_stderr(failures, fields)
    elif fail_slower is not None and damaged:
        warn("failed: a perf-db is damaged, so a slowdown could go unseen. `warptune db verify` names the files.")
    elif fail_slower is not None and changes.mean_ratio is None:
        warn(
            "failed: nothing could be compared, so a slowdown could go unseen. "
            "Both sides need a geometry that was timed on the same device, with the same cache mode and objective, "
            "and is not stale."
        )
    else:
        return Exit.DONE
    return Exit.FAILED


def table(changes: Sequence[Change], fields: Fields, new: Side | None = None) -> Iterator[str]:
    """Yields a table of changes for each operation and device; with `new`, of its rates too."""
    for title, group in groupby(changes, key=_title):
        header, *lines = columns(*_grid(list(group), fields, new))
        yield from (styled(title, "bold"), styled(header, "dim"), *lines, "")


def summary(changes: Diff) -> str:
    found = Counter(map(_verdict, sorted(changes.changes, key=lambda change: _KINDS.index(change.kind))))
    counts = ", ".join(f"{amount:,} {verdict}" for verdict, amount in found.items())
    energies = [change.ratio for change in changes.changes if change.ratio and change.entry.energy_uj]
    means = {"energies": statistics.geometric_mean(energies) if energies else None, "times": changes.mean_ratio}
    sentences = (f" Geometric mean of {name}: {mean - 1:+.1%}." for name, mean in means.items() if mean)
    return f"{counts or 'No geometries'}.{''.join(sentences)}"


def list_on_stderr(changes: Sequence[Change], fields: Fields) -> None:
    for change in changes[:_FAILURES_LISTED]:
        geometry, kind, old, new, percent, config = _cells(change, fields)
        times = f", {old} -> {new} ({percent})" if change.ratio else ""
        warn(printable(f"  {_title(change)}, {geometry}: {kind}{times}; {config}"))
    if len(changes) > _FAILURES_LISTED:
        warn(f"  ... and {len(changes) - _FAILURES_LISTED:,} more, which --json lists")


def _cases(changes: Diff, old: Side, new: Side) -> Iterator[rates.Case]:
    for change in changes.changes:
        if found := new.rates_of(change.new):
            yield rates.Case(change.entry, found, old.rates_of(change.old) if change.ratio else None)


def _grid(changes: Sequence[Change], fields: Fields, new: Side | None) -> tuple[list[str], list[list[str]]]:
    found = [new.rates_of(change.new) if new else None for change in changes]
    units = rates.units_of(found)
    rows = [_cells(change, fields) for change in changes]
    for row, one in zip(rows, found, strict=True):
        row[-1:-1] = (number(getattr(one, name, None)) for name in units)
    measure = " or ".join(sorted({change.entry.objective for change in changes}))
    headers = ["geometry", "change", ">old", ">new", f">{measure}", *(f">{rates.UNITS[name]}" for name in units)]
    return [*headers, "config"], rows


def _markdown(changes: Diff, fields: Fields, new: Side, cases: Sequence[rates.Case], notes: list[str]) -> Iterator[str]:
    yield from (summary(changes), *map(_code, notes))
    for title, group in groupby(changes.changes, key=_title):
        yield from _markdown_table(title, *_grid(list(group), fields, new))
    for title, headers, rows in rates.tables(cases):
        yield from _markdown_table(title, headers, rows)


def _markdown_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield from ("", f"**{_code(title)}**", "", _row(header.removeprefix(">") for header in headers))
    yield _row("---:" if header.startswith(">") else "---" for header in headers)
    for cells in rows:
        yield _row(
            _code(printable(cell)) if header in _USERS_TEXT else cell
            for header, cell in zip(headers, cells, strict=True)
        )


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _code(text: str) -> str:
    """A code span, in which users' text makes no link, mention or HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def _title(change: Change) -> str:
    return f"{change.entry.operation} on {change.entry.device}"


def _cells(change: Change, fields: Fields) -> list[str]:
    entry, sides = change.entry, (change.old, change.new)
    configs = list(dict.fromkeys(choice(side.solver, side.config) for side in sides if side))
    return [
        short_geometry(entry.geometry, fields.get((entry.operation, entry.device), {})),
        _verdict(change),
        *(_score(side) if side and side.score > 0 else MISSING for side in sides),
        MISSING if change.ratio is None else f"{change.ratio - 1:+.1%}",
        " -> ".join(configs) + (" (rebuilt)" if len(configs) == 1 and change.is_new_winner else ""),
    ]


def _score(entry: Entry) -> str:
    return microjoules(entry.energy_uj) if entry.energy_uj else microseconds(entry.time_us)


def _verdict(change: Change) -> str:
    words = change.kind.replace("_", " ")
    return _ENERGY_WORDS.get(change.kind, words) if change.entry.energy_uj else words
