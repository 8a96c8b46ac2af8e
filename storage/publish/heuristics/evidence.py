"""The times that rules are fitted to: standing finals and the newest trials, less what `--max-configs` drops."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import batches, map_rows
from warptune.storage.db.schema import TRIALS, to_numbers, to_values
from warptune.storage.db.spans import Span, Spans
from warptune.storage.lookup.rules import Choice
from warptune.storage.queries.selection import Contest, Selection
from warptune.tasks.core.records import Entry, Mark, Objective, OperationRecord, Status
from warptune.tasks.core.values import as_key, from_key

_CODED = ("operation", "device", "cache", "objective", "geometry", "solver", "build", "config", "status")
Name = tuple[str, str]  # solver, config

_SWAP_PASSES = 4
# Where a cell comes from. Each outranks the next, and the fastest trial outranks the others.
_WRONG, _FINAL, _BARRING_TRIAL, _TRIAL = _SOURCES = range(4)
_MARKS_OF_A_CONFIG = (Mark.INEXACT, Mark.IMPOSSIBLE_RATE)  # the others hold for its whole final


class TimeMatrix(NamedTuple):
    """A sparse matrix of one operation's times on one device: a row per geometry, and a column per config."""

    record: OperationRecord
    entries: Sequence[Entry]
    names: Sequence[Name]  # sorted
    rows: np.ndarray  # each cell's position in `entries`, rising
    columns: np.ndarray  # and in `names`
    times_us: np.ndarray  # infinite if it failed
    scores: np.ndarray  # by the entries' objective: the same, or energies
    barred: frozenset[Name]  # wrong, inexact or crashed on some geometry, so not to be trusted on an untuned one

    def only(self, is_kept: np.ndarray) -> "TimeMatrix":
        return self._replace(
            **{name: getattr(self, name)[is_kept] for name in ("rows", "columns", "times_us", "scores")}
        )

    def choice(self, column: int) -> Choice:
        solver, config = self.names[column]
        return Choice(solver, self.record.builds[solver], from_key(config))

    def fractions(self) -> np.ndarray:
        """Each cell's speed or thrift, as a fraction of the selected config's."""
        return np.minimum(np.array([entry.score for entry in self.entries])[self.rows] / self.scores, 1)  # type: ignore[no-any-return]


def gather(db: PerfDb, selection: Selection, entries: Sequence[Entry], most_trials: int) -> TimeMatrix:
    """Builds the matrix of times for `entries`, which share an operation and a device."""
    record = selection.operations[entries[0].operation, entries[0].device]
    places = {(as_key(entry.geometry), entry.cache, entry.objective): row for row, entry in enumerate(entries)}
    numbers: dict[Name, int] = {}
    verdicts = {
        row: selection.verdicts(Contest(record.name, record.device, *place))[0] for place, row in places.items()
    }
    limits = np.array([verdicts[row].final.max_error for row in range(len(entries))], float)  # NaN for none
    finals = [
        (row, numbers.setdefault((one.solver, one.config), len(numbers)), one.time_us, one.score, _FINAL)
        for row, verdict in verdicts.items()
        for one in verdict.eligible
    ]
    rows = {place[0]: row for place, row in places.items()}
    wrong = [(rows.get(geometry, -1), name) for geometry, name in wrong_results(db, record)]
    barred = {name for _, name in wrong}
    trials = [_cells(table, record, places, limits, numbers, barred) for table in _newest(db, record, most_trials)]
    failures = [(row, numbers[name], np.inf, np.inf, _WRONG) for row, name in wrong if row >= 0 and name in numbers]
    cells = np.concatenate([np.array([*failures, *finals], float).reshape(-1, 5), *trials])
    names = sorted(numbers)
    columns = np.argsort([numbers[name] for name in names])
    row, column, (time_us, score, source) = cells[:, 0].astype(int), columns[cells[:, 1].astype(int)], cells[:, 2:].T
    cell = row * len(names) + column
    order = np.lexsort((score, len(_SOURCES) * cell + source))
    order = order[np.diff(cell[order], prepend=-1) != 0]
    return TimeMatrix(
        record, entries, names, row[order], column[order], time_us[order], score[order], frozenset(barred)
    )


def wrong_results(db: PerfDb, record: OperationRecord) -> Iterator[tuple[str, Name]]:
    """The geometry's key and the config of each wrong result that the record's builds gave."""
    for where, candidates in db.wrong_results().items():
        for solver, build, config in candidates if where[:2] == (record.name, record.device) else ():
            if record.builds.get(solver) == build:
                yield where[2], (solver, config)


def _newest(db: PerfDb, record: OperationRecord, most: int) -> Iterator[pa.Table]:
    """Yields the newest trials, by id and not by file. A run's last ones try each winner on other geometries."""
    files, held = db.listing(TRIALS)
    started = {
        run.run: run.at_us
        for run in db.runs()
        for one in run.operations
        if (one.name, one.device) == (record.name, record.device)
        and not one.imported
        and one.builds.items() & record.builds.items()
    }
    wanted = []
    for run, first, last in sorted(held, key=lambda span: (started.get(span.run, 0), span), reverse=True):
        if run in started and most > 0:
            wanted.append(Span(run, max(first, last - most + 1), last))
            most -= last - first + 1
    pieces = db.scanner.scan(
        TRIALS, files, Spans(wanted), [*_CODED, "time_us", "energy_uj", "checked", "error"], _CODED
    )
    return (table.combine_chunks() for _, table in batches(pieces))


def _cells(
    table: pa.Table,
    record: OperationRecord,
    places: Mapping[tuple[str, str, str], int],
    limits: np.ndarray,
    numbers: dict[Name, int],
    barred: set[Name],
) -> np.ndarray:
    """A row, a config's number, a time, a score and a source for each current trial. Adds to `numbers` and `barred`."""

    def code(operation: str, device: str, solver: str, build: str, config: str) -> int:
        is_current = (operation, device, build) == (record.name, record.device, record.builds.get(solver))
        return numbers.setdefault((solver, config), len(numbers)) if is_current else -1

    row = map_rows(table, ("geometry", "cache", "objective"), lambda *place: places.get(place, -1))
    number = map_rows(table, ("operation", "device", "solver", "build", "config"), code)
    outcome = map_rows(table, ("status",), lambda status: {Status.OK: 0, Status.CRASHED: 2}.get(status, 1))
    checked = table["checked"].chunk(0)
    bits = np.unpackbits(np.frombuffer(checked.buffers()[1], np.uint8), bitorder="little")
    counts = (number >= 0) & bits[checked.offset : checked.offset + len(table)].astype(bool)
    if np.isfinite(limits).any():  # a final was held under --max-error
        known = to_values(table["error"]) if "error" in table.schema.names else [None] * len(table)
        errors, limit = np.array(known, float), np.where(row >= 0, limits[row], np.nan)
        counts &= ~((outcome == 0) & np.isfinite(limit) & np.isnan(errors))
        outcome = np.where(errors > limit, 2, outcome)
    if len(crashed := number[counts & (outcome == 2)]):
        names = list(numbers)
        barred.update(names[one] for one in crashed)
    times = to_numbers(table["time_us"])  # an ok trial always has one
    times = np.where((outcome == 0) & (times > 0), times, np.inf)
    is_energy = map_rows(table, ("objective",), lambda objective: objective == Objective.ENERGY)
    scores = np.where(is_energy & (times < np.inf), to_numbers(table["energy_uj"]), times)
    source = np.where(outcome == 2, _BARRING_TRIAL, _TRIAL)
    return np.column_stack([row, number, times, scores, source])[counts & (row >= 0)]  # type: ignore[no-any-return]


def best_few(times: TimeMatrix, most: int) -> list[int]:
    """Picks `most` configs by greedy maximum coverage and then swaps. A config earns nothing where unmeasured."""
    rows, columns, fractions = times.rows, times.columns, times.fractions()

    def best_beside(others: list[int]) -> tuple[int, np.ndarray]:
        reached, held = np.zeros(len(times.entries)), np.isin(columns, others)
        np.maximum.at(reached, rows[held], fractions[held])
        gains = np.bincount(columns, np.maximum(fractions - reached[rows], 0), len(times.names))
        return int(np.argmax(gains)), gains

    chosen: list[int] = []
    while len(chosen) < min(most, len(times.names)):
        column, gains = best_beside(chosen)
        if gains[column] <= 0:
            break
        chosen.append(column)
    for _ in range(_SWAP_PASSES):
        before = list(chosen)
        for place in range(len(chosen)):
            column, gains = best_beside(chosen[:place] + chosen[place + 1 :])
            if gains[column] > gains[chosen[place]]:
                chosen[place] = column
        if chosen == before:
            break
    return sorted(chosen)


def limited(times: TimeMatrix, most: int, withdrawn: Container[Name]) -> tuple[TimeMatrix, list[Entry]]:
    """The times of the best `most` configs, and an entry for each geometry on which one is known to work.

    A `withdrawn` config never stands in for another geometry's winner.
    """
    columns = {name: column for column, name in enumerate(times.names)}
    own = np.array([columns[entry.solver, as_key(entry.config)] for entry in times.entries])
    may_stand_in = np.array([name not in withdrawn for name in times.names])
    times = times.only(may_stand_in[times.columns] | (times.columns == own[times.rows]))
    winners = sorted(set(own.tolist()))
    is_within = len(winners) <= most
    few = winners if is_within else best_few(times, most)
    kept = times.only(np.isin(times.columns, few))
    if is_within:
        return kept, list(times.entries)
    entries = {row: one for row, one in enumerate(times.entries) if own[row] in few}
    for cell in np.argsort(kept.scores, kind="stable").tolist():
        row, time_us = int(kept.rows[cell]), float(kept.times_us[cell])
        if row not in entries and time_us < np.inf:
            solver, build, config, _ = times.choice(kept.columns[cell])
            entries[row] = replace(
                times.entries[row],
                solver=solver,
                build=build,
                config=config,
                time_us=time_us,
                energy_uj=times.entries[row].energy_uj and float(kept.scores[cell]),
                confirmed=False,
                speedup_interval=None,
                ties=0,
                error=None,
                marks={mark: why for mark, why in times.entries[row].marks.items() if mark not in _MARKS_OF_A_CONFIG},
            )
    return kept, [entries[row] for row in sorted(entries)]
