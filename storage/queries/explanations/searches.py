"""The trials of each search, which is one solver of an operation on a device, as arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from warptune.storage.db.perfdb import UNTIMED, PerfDb
from warptune.storage.db.scanner import batches, map_rows
from warptune.storage.db.schema import TRIALS, WRONG, to_numbers, to_values
from warptune.storage.queries.selection import Contest, Selection, is_stale
from warptune.tasks.core.records import Entry, Objective, Status

_CODED = (*Contest._fields, "solver", "build", "config", "status")
_COLUMNS = (*_CODED, "time_us", "energy_uj", "copied", "error")
_ROW = np.dtype(
    [
        ("search", "i4"),
        ("geometry", "i4"),  # a position among the entries
        ("config", "i4"),  # a position among the keys
        ("run", "i4"),  # a position among the runs, oldest first
        ("seq", "i8"),
        ("score", "f8"),  # the time or energy. NaN if it failed, and infinite if it was cut short as too slow
        ("copied", "?"),
        ("wrong", "?"),
    ]
)
_WHAT = ("search", "geometry", "config")
_LEAST, _MOST = 1e-30, 1e30  # no score outside these was measured
_OK, _TOO_SLOW, _FAILED, _IGNORED = range(4)
_OUTCOMES = {Status.OK: _OK, Status.TOO_SLOW: _TOO_SLOW, UNTIMED: _IGNORED}


@dataclass(frozen=True, slots=True)
class SearchTrials:
    """One row for each config and geometry of a current build: its newest result, in the order first tried."""

    solver: str
    rows: np.ndarray  # of `_ROW`
    entries: Sequence[Entry]
    configs: Sequence[str]
    runs: Sequence[str]

    @property
    def geometries(self) -> list[int]:
        return np.unique(self.rows["geometry"]).tolist()  # type: ignore[no-any-return]

    def of_geometry(self, geometry: int) -> "SearchTrials":
        return replace(self, rows=self.rows[self.rows["geometry"] == geometry])

    def best(self) -> np.ndarray:
        """For each row, the best score on its geometry. Infinite where nothing works."""
        best = np.full(len(self.entries), np.inf)
        np.fmin.at(best, self.rows["geometry"], self.rows["score"])
        return best[self.rows["geometry"]]  # type: ignore[no-any-return]


class _SearchName(NamedTuple):
    subject: tuple[str, str]
    solver: str


def read_searches(
    db: PerfDb, selection: Selection, entries: Sequence[Entry]
) -> Mapping[tuple[str, str], list[SearchTrials]]:
    """The searches that tried several configs on the geometries of `entries`, by operation and device."""
    names: dict[_SearchName, int] = {}
    configs: dict[str, int] = {}
    runs = {run: place for place, run in enumerate(dict.fromkeys(record.run for record in db.runs()))}
    rows = _newest(np.concatenate([np.empty(0, _ROW), *_read(db, selection, entries, names, configs, runs)]))
    found: dict[tuple[str, str], list[SearchTrials]] = {}
    keys = list(configs)
    for (subject, solver), number in sorted(names.items()):
        own = rows[rows["search"] == number]
        if np.isfinite(own["score"]).any() and np.ptp(own["config"]):
            found.setdefault(subject, []).append(SearchTrials(solver, own, entries, keys, list(runs)))
    return found


def _read(
    db: PerfDb,
    selection: Selection,
    entries: Sequence[Entry],
    names: dict[_SearchName, int],
    configs: dict[str, int],
    runs: dict[str, int],
) -> Iterator[np.ndarray]:
    """Yields the rows that count. Numbers the `names`, `configs` and `runs` that it meets."""
    places = {Contest.of(entry): place for place, entry in enumerate(entries)}
    limits = np.array([selection.verdict_of(entry).final.max_error for entry in entries], float)  # NaN for none
    by_energy = np.array([entry.objective == Objective.ENERGY for entry in entries])

    def search(operation: str, device: str, solver: str, build: str) -> int:
        if is_stale(selection.operations, operation, device, solver, build):
            return -1
        return names.setdefault(_SearchName((operation, device), solver), len(names))

    for stream in (TRIALS, WRONG) if entries else ():
        for pieces, batch in batches(db.scan(stream, _COLUMNS, _CODED)):
            table, rows = batch.combine_chunks(), np.empty(len(batch), _ROW)
            rows["geometry"] = place = map_rows(table, Contest._fields, lambda *key: places.get(Contest(*key), -1))
            if (place < 0).all():
                continue
            rows["search"] = map_rows(table, ("operation", "device", "solver", "build"), search)
            rows["config"] = map_rows(table, ("config",), lambda key: configs.setdefault(key, len(configs)))
            run_numbers = [runs.setdefault(piece.span.run, len(runs)) for piece in pieces]
            rows["run"] = np.repeat(run_numbers, [len(piece.table) for piece in pieces])
            rows["seq"], rows["wrong"] = to_numbers(table["seq"]), stream is WRONG
            rows["copied"] = to_values(table["copied"])
            outcome = map_rows(table, ("status",), lambda status: _OUTCOMES.get(status, _FAILED))
            score = np.where(by_energy[place], to_numbers(table["energy_uj"]), to_numbers(table["time_us"]))
            works = (outcome == _OK) & (score > _LEAST) & (score < _MOST)
            if np.isfinite(limits).any() and "error" in table.schema.names:
                works &= ~(np.array(to_values(table["error"]), float) > limits[place])
            rows["score"] = np.where(works, score, np.where(outcome == _TOO_SLOW, np.inf, np.nan))
            yield rows[(place >= 0) & (rows["search"] >= 0) & (outcome != _IGNORED)]


def _newest(rows: np.ndarray) -> np.ndarray:
    """Keeps the first trial of each config and geometry, with the newest one's score. A wrong result is for good."""
    if not len(rows):
        return rows
    sizes = [int(rows[name].max()) + 1 for name in _WHAT]
    what = np.ravel_multi_index([rows[name] for name in _WHAT], sizes)
    by_age = np.lexsort((rows["seq"], rows["run"])).astype(np.int32)
    order = by_age[np.argsort(what[by_age], kind="stable")]
    starts = np.flatnonzero(np.diff(what[order], prepend=-1))
    first, last = order[starts], order[np.append(starts[1:], len(order)) - 1]
    rows["score"][first], rows["copied"][first] = rows["score"][last], rows["copied"][last]
    rows["score"][first[np.logical_or.reduceat(rows["wrong"][order], starts)]] = np.nan
    is_first = np.zeros(len(rows), bool)
    is_first[first] = True
    return rows[by_age[is_first[by_age]]]
