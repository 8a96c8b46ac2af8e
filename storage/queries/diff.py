"""How two sets of selected configs differ."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from warptune.storage.lookup.published import entry_order
from warptune.tasks.core.fields import Field
from warptune.tasks.core.formatting import MISSING, choice, microjoules, microseconds, short_geometry
from warptune.tasks.core.records import Entry
from warptune.tasks.core.text import escape_controls
from warptune.tasks.core.values import Scalar

Fields = Mapping[tuple[str, str], Mapping[str, Field]]  # by operation and device

# Times from different days differ by this much, however steady the samples of each were.
_LEAST_NOISE = 0.01
_MOST_LISTED = 20


class ChangeKind(StrEnum):
    """How a geometry's selected config compares with the old one."""

    SLOWER = "slower"
    FASTER = "faster"
    WITHIN_NOISE = "within_noise"
    ADDED = "added"
    REMOVED = "removed"
    INCOMPARABLE = "incomparable"  # their cache modes or objectives differ, or one has no time


_KINDS = list(ChangeKind)
_UNCHANGED = (ChangeKind.WITHIN_NOISE, ChangeKind.INCOMPARABLE)
_ENERGY_WORDS = {ChangeKind.SLOWER: "more energy", ChangeKind.FASTER: "less energy"}


@dataclass(frozen=True, slots=True)
class Change:
    """The old and the new entry of one geometry on one device.

    Its `kind` is `slower`, `faster`, `within_noise`, `added`, `removed` or `incomparable`.
    """

    kind: ChangeKind
    entry: Entry  # the new one, unless it was removed
    old: Entry | None
    new: Entry | None
    ratio: float | None = None  # the new score over the old: under the energy objective, slower means more energy

    @property
    def time_ratio(self) -> float | None:
        """The new time over the old, if they can be compared."""
        return self.new.time_us / self.old.time_us if self.ratio and self.old and self.new else None

    @property
    def is_new_objective(self) -> bool:
        """Whether one side was tuned for time and the other for energy."""
        return self.old is not None and self.old.objective != self.entry.objective

    @property
    def is_new_winner(self) -> bool:
        """Whether the solver, its build or the config has changed."""
        old, new = self.old or self.entry, self.entry
        return (old.solver, old.build, old.config) != (new.solver, new.build, new.config)

    @property
    def title(self) -> str:
        return f"{self.entry.operation} on {self.entry.device}"

    @property
    def verdict(self) -> str:
        words = self.kind.replace("_", " ")
        return _ENERGY_WORDS.get(self.kind, words) if self.entry.energy_uj else words

    def cells(self, fields: Fields) -> list[str]:
        """As text: the geometry, the verdict, the old and the new score, their difference, and the configs."""
        entry, sides = self.entry, (self.old, self.new)
        configs = list(dict.fromkeys(choice(side.solver, side.config) for side in sides if side))
        return [
            short_geometry(entry.geometry, fields.get((entry.operation, entry.device), {})),
            self.verdict,
            *(_score(side) if side and side.score > 0 else MISSING for side in sides),
            MISSING if self.ratio is None else f"{self.ratio - 1:+.1%}",
            " -> ".join(configs) + (" (rebuilt)" if len(configs) == 1 and self.is_new_winner else ""),
        ]

    def to_json(self) -> dict[str, Any]:
        """The change, as `warptune diff --json` gives it."""
        return {
            "operation": self.entry.operation,
            "device": self.entry.device,
            "geometry": self.entry.geometry,
            "change": self.kind,
            "time_ratio": self.time_ratio,
            "energy_ratio": self.ratio if self.entry.energy_uj else None,
            "old": self.old and self.old.to_json(),
            "new": self.new and self.new.to_json(),
        }


@dataclass(frozen=True, slots=True)
class Diff:
    """The changes between two sets of entries."""

    changes: tuple[Change, ...]

    @property
    def counts(self) -> dict[str, int]:
        return dict.fromkeys(map(str, ChangeKind), 0) | Counter(change.kind for change in self.changes)

    @property
    def mean_ratio(self) -> float | None:
        """The geometric mean of new time over old, where both are known."""
        ratios = [ratio for change in self.changes if (ratio := change.time_ratio)]
        return statistics.geometric_mean(ratios) if ratios else None

    @property
    def notable(self) -> list[Change]:
        """The changes in which the winner or its time has changed."""
        return [change for change in self.changes if change.is_new_winner or change.kind not in _UNCHANGED]

    @property
    def sentence(self) -> str:
        """The counts and the mean, as text."""
        found = Counter(change.verdict for change in sorted(self.changes, key=lambda one: _KINDS.index(one.kind)))
        counts = ", ".join(f"{amount:,} {verdict}" for verdict, amount in found.items())
        energies = [change.ratio for change in self.changes if change.ratio and change.entry.energy_uj]
        means = {"energies": statistics.geometric_mean(energies) if energies else None, "times": self.mean_ratio}
        sentences = (f" Geometric mean of {name}: {mean - 1:+.1%}." for name, mean in means.items() if mean)
        return f"{counts or 'No geometries'}.{''.join(sentences)}"

    def slower_than(self, percent: float) -> list[Change]:
        """The changes that are slower both by more than their noise and by more than `percent`."""
        limit = (1 + percent / 100) * (1 + 1e-12)  # exactly `percent` slower must not fail by rounding
        return [change for change in self.changes if change.kind == ChangeKind.SLOWER and (change.ratio or 0) > limit]

    def totals_to_json(self) -> dict[str, Any]:
        return {"counts": self.counts, "geometric_mean_time_ratio": self.mean_ratio}

    def to_json(self) -> dict[str, Any]:
        return self.totals_to_json() | {"changes": [change.to_json() for change in self.changes]}


def diff(
    old: Iterable[Entry], new: Iterable[Entry], fields: Fields | None = None, rivals: Mapping[str, str] | None = None
) -> Diff:
    """A change for every geometry and device in either, sorted as entries are.

    `fields` are the new side's. An old geometry takes the default of one that it lacks, as it would in a look-up.
    `rivals` gives, for an old device, the new one to compare it with in place of itself.
    """
    defaults = {
        subject: {name: field.default for name, field in named.items() if field.default is not None}
        for subject, named in (fields or {}).items()
    }
    before = {}
    for entry in old:
        device = rivals.get(entry.device, entry.device) if rivals else entry.device
        before[_place(entry, device, defaults.get((entry.operation, device), {}))] = entry
    changes = [_compare(before.pop(_place(entry, entry.device, {}), None), entry) for entry in new]
    changes += [Change(ChangeKind.REMOVED, entry, entry, None) for entry in before.values()]
    return Diff(tuple(sorted(changes, key=lambda change: entry_order(change.entry))))


def listed(changes: Sequence[Change], fields: Fields) -> Iterator[str]:
    """A line for each of the first changes, for a message."""
    for change in changes[:_MOST_LISTED]:
        geometry, kind, old, new, percent, config = change.cells(fields)
        times = f", {old} -> {new} ({percent})" if change.ratio else ""
        yield escape_controls(f"  {change.title}, {geometry}: {kind}{times}; {config}")
    if len(changes) > _MOST_LISTED:
        yield f"  ... and {len(changes) - _MOST_LISTED:,} more, which --json lists"


def _score(entry: Entry) -> str:
    return microjoules(entry.energy_uj) if entry.energy_uj else microseconds(entry.time_us)


def _place(entry: Entry, device: str, defaults: Mapping[str, Scalar]) -> tuple[object, ...]:
    return entry.operation, device, frozenset({**defaults, **entry.geometry}.items())


def _conditions(entry: Entry) -> tuple[object, ...]:
    """What two entries must share to be compared. One without its energy has a time for its score."""
    return entry.cache, entry.objective, entry.energy_uj is None


def _compare(old: Entry | None, new: Entry) -> Change:
    if old is None:
        return Change(ChangeKind.ADDED, new, None, new)
    ratio = new.score / old.score
    if _conditions(old) != _conditions(new) or not 0 < ratio < math.inf:
        return Change(ChangeKind.INCOMPARABLE, new, old, new)
    margin = 1 + max(_LEAST_NOISE, old.noise + new.noise)
    kind = ChangeKind.SLOWER if ratio > margin else ChangeKind.FASTER if 1 / ratio > margin else ChangeKind.WITHIN_NOISE
    return Change(kind, new, old, new, ratio)
