"""Rates of selected configs by their operations' work models, and the geometric means for each dtype."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from warptune.cli.terminal.layout import Row, styled, table
from warptune.orchestrator.model.results import Rates, Winner
from warptune.tasks.core.formatting import MISSING, number
from warptune.tasks.core.records import CacheMode, Entry
from warptune.tasks.core.values import Scalar, grouped

UNITS = {"gflops": "GFLOP/s", "gbytes_per_s": "GB/s", "gpoints_per_s": "GPts/s"}


@dataclass(frozen=True, slots=True)
class Case:
    """A selected entry and its rates."""

    entry: Entry
    rates: Rates
    old: Rates | None = None  # of what it is compared with


@dataclass(frozen=True, slots=True)
class Mean:
    """The geometric mean of rates over a group of entries."""

    device: str
    cache: str
    operation: str | None  # None for all together
    dtype: Scalar | None  # None for an operation without that field
    geometries: int
    rates: Rates
    old: Rates | None


def of_winners(winners: Iterable[Winner]) -> list[Case]:
    return [Case(winner.entry, winner.rates) for winner in winners if units_of([winner.rates])]


def units_of(rates: Sequence[Rates | None]) -> list[str]:
    """The keys of UNITS that any has."""
    return [name for name in UNITS if any(one and getattr(one, name) for one in rates)]


def means(cases: Iterable[Case]) -> list[Mean]:
    """The mean rates of each operation and dtype, and then of each dtype that several operations have."""
    groups: dict[tuple[str, str, str | None, Scalar | None], list[Case]] = {}
    for case in cases:
        entry = case.entry
        for operation in (entry.operation, None):
            groups.setdefault((entry.device, entry.cache, operation, entry.geometry.get("dtype")), []).append(case)
    found = []
    for (device, cache, operation, dtype), group in groups.items():
        if operation or (dtype is not None and len({case.entry.operation for case in group}) > 1):
            # Old and new must cover the same geometries, or adding a small one would look like a slowdown.
            kept = [case for case in group if case.old] or group
            rates, old = _mean([case.rates for case in kept]), _mean([case.old for case in kept if case.old])
            found += [Mean(device, cache, operation, dtype, len(kept), rates, old)] if rates else []
    return sorted(found, key=lambda one: (one.device, one.cache, not one.operation, one.operation, str(one.dtype)))


def to_json(cases: Sequence[Case], *, with_old: bool) -> dict[str, Any]:
    def numbers(one: Case | Mean) -> dict[str, Any]:
        return _values(one.rates) | ({"old": one.old and _values(one.old)} if with_old else {})

    return {
        "rates": [_picked(case.entry, "operation", "device", "geometry") | numbers(case) for case in cases],
        "mean_rates": [
            _picked(mean, "operation", "device", "cache", "dtype", "geometries") | numbers(mean)
            for mean in means(cases)
        ],
    }


def tables(cases: Sequence[Case]) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """A title, headers and rows for each device. Nothing for a single case, which is its own mean."""
    found = means(cases) if len(cases) > 1 else []
    for (device, cache), group in grouped(found, lambda mean: (mean.device, mean.cache)).items():
        units = units_of([mean.rates for mean in group])
        compared = any(mean.old for mean in group)
        headers = ["operation", "dtype", ">geometries", *(f">{UNITS[name]}" for name in units)]
        title = f"Geometric means on {device}{'' if cache == CacheMode.WARM else f', {cache} caches'}"
        yield title, [*headers, *[">change"] * compared], [_cells(mean, units, compared) for mean in group]


def lines(cases: Sequence[Case], width: int) -> Iterator[str]:
    for title, headers, rows in tables(cases):
        yield from (styled(title, "bold"), *table(headers, [Row(cells) for cells in rows], width), "")


def _mean(rates: Sequence[Rates]) -> Rates | None:
    """The geometric mean of each kind of rate that all have."""
    columns = {name: [getattr(one, name) for one in rates] for name in UNITS}
    found = {name: statistics.geometric_mean(column) for name, column in columns.items() if column and all(column)}
    return Rates(**found) if found else None


def _values(rates: Rates) -> dict[str, float | None]:
    return {name: value for name, value in asdict(rates).items() if name in UNITS}


def _picked(record: Entry | Mean, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _cells(mean: Mean, units: Sequence[str], compared: bool) -> list[str]:
    pairs = [(mean.old and getattr(mean.old, name), getattr(mean.rates, name)) for name in units]
    rates = [f"{number(old)} -> {number(new)}" if old and new else number(new) for old, new in pairs]
    change = next((f"{new / old - 1:+.1%}" for old, new in pairs if old and new), MISSING)
    dtype = MISSING if mean.dtype is None else str(mean.dtype)
    return [mean.operation or "(all)", dtype, f"{mean.geometries:,}", *rates, *[change] * compared]
