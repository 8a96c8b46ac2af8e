"""Settles what MIOpen's files disagree on, and writes its text perf-db and find-db."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Unpack

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.schema import TRIALS, to_values
from warptune.storage.formats.filters import Filters, one_device, only
from warptune.storage.formats.imported import SkipCounter, imports_in
from warptune.storage.formats.miopen.keys import dashed_key, x_key
from warptune.storage.formats.miopen.reader import FROM_USER, OPERATION, PERFDB, TIME_UNIT
from warptune.storage.formats.miopen.records import text_items
from warptune.storage.queries.filters import has_values
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Run
from warptune.tasks.core.values import from_key

_COLUMNS = ("geometry", "solver", "config", "time_us", "detail")


class _Offer(NamedTuple):
    """What one file says of a solver. The least of a key's and solver's offers wins."""

    solver: str
    from_system: bool  # a user's perf-db wins, as it does in MIOpen
    time_us: float  # infinite if there is none
    values: str


def export_miopen(db: PerfDb, *, format_name: str, **filters: Unpack[Filters]) -> str:
    runs, operation, solver = imports_in(db, format_name), filters.get("operation"), filters.get("solver")
    if not runs:
        raise StorageError(
            f"{db.path} has no {format_name} records, and MIOpen could not use the results of other solvers. "
            "Add MIOpen's files with `warptune merge` first."
        )
    only(db, "operation", "--operation", [OPERATION] if operation in (None, OPERATION) else [], [OPERATION])
    chosen = one_device(db, (run.options["device"] for run in runs.values()), filters.get("device"))
    lines = [
        _line(db, key, winners)
        for key, offers in _offers(db, format_name, runs, chosen, filters.get("geometry", {}))
        if (winners := [first for first, *_ in _by_solver(offers) if solver in (None, first.solver)])
    ]
    if not lines:
        raise StorageError(
            f"no {format_name} record in {db.path} fits --where and --solver. See `warptune show --trials`."
        )
    return "".join(lines)


def miopen_conflicts(db: PerfDb, *, format_name: str) -> Iterator[str]:
    runs = imports_in(db, format_name)
    files = Counter(run.options["device"] for run in runs.values())
    for device in sorted(device for device, count in files.items() if count > 1):
        for key, offers in _offers(db, format_name, runs, device, {}):
            for rivals in _by_solver(offers):
                kept, *others = dict.fromkeys(offer.values for offer in rivals)
                if others:
                    yield f"{device}, {key}, {rivals[0].solver}: kept {kept!r} over {', '.join(map(repr, others))}"


def _offers(
    db: PerfDb, format_name: str, runs: Mapping[str, Run], device: str, wanted: Mapping[str, Sequence[str]]
) -> list[tuple[str, list[_Offer]]]:
    """What the files say of each MIOpen key, sorted. Read by column, since a shipped file has a million items."""
    config_of = cache(from_key)
    by_geometry = defaultdict(list)
    for span, table in db.scan(TRIALS, _COLUMNS, operation=OPERATION, device=device):
        if span.run not in runs or runs[span.run].options["device"] != device:
            continue
        from_system = not runs[span.run].options.get(FROM_USER)
        for geometry, solver, key, time_us, time in zip(*(to_values(table[name]) for name in _COLUMNS), strict=True):
            values = _values(config_of(key), time)
            by_geometry[geometry].append(_Offer(solver, from_system, time_us or math.inf, values))
    spell = x_key if format_name == PERFDB else dashed_key
    return sorted((spell(from_key(key)), offers) for key, offers in by_geometry.items() if has_values(key, wanted))


def _values(config: Mapping[str, object], time: str) -> str:
    if "params" in config:
        return str(config["params"])
    return f"{time.removesuffix(TIME_UNIT)},{config['workspace']},{config['algorithm']}"


def _by_solver(offers: list[_Offer]) -> Iterator[list[_Offer]]:
    return (list(rivals) for _, rivals in groupby(sorted(offers), key=attrgetter("solver")))


def _line(db: PerfDb, key: str, winners: list[_Offer]) -> str:
    """Writes one record, and checks it by reading it back as MIOpen would."""
    items = [(key, offer.solver, offer.values) for offer in sorted(winners, key=attrgetter("time_us", "solver"))]
    line = f"{key}={';'.join(f'{solver}:{values}' for _, solver, values in items)}\n"
    if [item[1:] for item in text_items(line, SkipCounter(""))] != items:
        raise StorageError(
            f"{db.path}: MIOpen would misread {line!r}. "
            "Mend that record in the file that it came from, and merge into a new perf-db."
        )
    return line
