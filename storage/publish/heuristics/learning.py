"""From a perf-db to the rules that `publish` writes, at a cost that does not grow with the number of trials."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.rules import METHODS, Choice, Rule, category, is_categorical
from warptune.storage.publish.heuristics.evidence import TimeMatrix, gather, limited, wrong_results
from warptune.storage.publish.heuristics.fitting import WORST_SLOWDOWN, Fit, HeldOut, TrainingSet, hold_out
from warptune.storage.queries.marks import is_impossible
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.records import Entry
from warptune.tasks.core.values import as_key, grouped

# Shared among a file's operations and devices.
MOST_TRIALS = 100_000
_MOST_HELD_OUT = 128
# Of each category.
MOST_GEOMETRIES = 192
_MOST_LEFT_OUT_SINGLY, _FOLDS = 32, 4


class RuleScore(NamedTuple):
    """How well one operation's rules on one device predict."""

    operation: str
    device: str
    method: str
    held_out: int  # geometries
    losses: dict[str, float]  # by method: the mean of 1 - best time / time
    measured: float  # the share of `method`'s predictions whose time is known, not estimated


class MaxConfigsCost(NamedTuple):
    """What `--max-configs` cost one operation on one device."""

    operation: str
    device: str
    configs: int
    loss: float  # on the geometries that keep an entry
    dropped: int  # geometries on which none of the configs is known to work


class Learnt(NamedTuple):
    """The entries to publish, the rules fitted to them, and how well those do."""

    entries: list[Entry]
    rules: list[Rule]
    reports: list[RuleScore]
    limits: list[MaxConfigsCost]
    barred: dict[str, set[str]]  # by recorded operation: the configs that were wrong, inexact or crashed anywhere


def learn(
    db: PerfDb,
    selection: Selection,
    entries: Sequence[Entry],
    max_configs: int | None,
    method: str | None,
    held_back: Sequence[Entry] = (),
) -> Learnt:
    """Fits rules for each operation and device. Another tool's unchecked entries pass through, and teach nothing.

    No rule learns from an entry with an impossible rate, even one that is published, or predicts its config.
    Nor does one predict a config that has been removed from a solver's `configs`, or been wrong since a snapshot.
    """
    suspects = [*held_back, *filter(is_impossible, entries)]
    learnt = Learnt([entry for entry in entries if not entry.checked], [], [], [], {})
    subjects = grouped((entry for entry in entries if entry.checked), lambda entry: (entry.operation, entry.device))
    later = None if db.snapshot is None else PerfDb(db.path)
    for subject, own in subjects.items():
        times = gather(db, selection, own, MOST_TRIALS // len(subjects))
        if later:
            times = times._replace(barred=times.barred | {name for _, name in wrong_results(later, times.record)})
        if times.record.kernel:
            learnt.barred.setdefault(subject[0], set()).update(config for _, config in times.barred)
        withdrawn = {(one.solver, as_key(one.config)) for one in suspects if (one.operation, one.device) == subject}
        listed = {solver: set(configs) for solver, configs in times.record.listed.items()}
        withdrawn |= {(solver, config) for solver, config in times.names if config not in listed.get(solver, [config])}
        if max_configs is not None:
            times, kept = limited(times, max_configs, withdrawn)
            learnt.limits.append(_limit(subject, own, kept))
            own = kept
        learnt.entries.extend(own)
        is_sound = np.array([not is_impossible(entry) for entry in times.entries], bool)
        times = times.only(is_sound[times.rows])._replace(barred=times.barred | withdrawn)
        if samples := list(_samples(times)):
            with threadpool_limits(1):  # the matrices are small, and the number of threads must not change a sum
                rules, report = fit_best(samples, method, max(_MOST_HELD_OUT // len(subjects), 16))
            learnt.rules.extend(rules)
            learnt.reports.append(report)
    return learnt


def fit_best(
    samples: Sequence[TrainingSet], method: str | None = None, most_held_out: int = _MOST_HELD_OUT
) -> tuple[list[Rule], RuleScore]:
    """A rule for each sample, by `method` or else by the one that loses least on held-out geometries."""
    outcomes: dict[str, list[HeldOut]] = {name: [] for name in METHODS}
    for sample, rows in _folds(samples, most_held_out):
        for outcome in hold_out(sample, rows):
            outcomes[outcome.method].append(outcome)
    losses = {name: round(sum(one.lost for one in own) / len(own), 4) for name, own in outcomes.items()}
    method = method or min(losses, key=losses.__getitem__)
    own, blank = outcomes[method], samples[0].blank
    measured = round(sum(one.is_measured for one in own) / len(own), 4)
    report = RuleScore(blank.operation, blank.device, method, len(own), losses, measured)
    return [Fit(sample).rule(method) for sample in samples], report


def _folds(samples: Sequence[TrainingSet], most: int) -> Iterator[tuple[TrainingSet, np.ndarray]]:
    """Yields folds of cross-validation, the largest categories first, until `most` geometries are held out."""
    for sample in sorted(samples, key=lambda sample: -len(sample.geometries)):
        size = len(sample.geometries)
        folds = size if size <= _MOST_LEFT_OUT_SINGLY else _FOLDS
        for fold in range(folds):
            if most > 0:
                rows = np.arange(fold, size, folds)[:most]
                most -= len(rows)
                yield sample, rows


def _choice_among(times: TimeMatrix, columns: np.ndarray, position: int) -> Choice:
    return times.choice(columns[position])


def _samples(times: TimeMatrix) -> Iterator[TrainingSet]:
    """Yields a training set for each category with two geometries or more: one says nothing about size."""
    times = times.only(np.array([name not in times.barred for name in times.names])[times.columns])
    record, geometries = times.record, [entry.geometry for entry in times.entries]
    categorical = [name for name, field in record.fields.items() if is_categorical(field)]
    categories = grouped(range(len(geometries)), lambda row: tuple([geometries[row][name] for name in categorical]))
    slowdowns = -np.log2(np.maximum(times.fractions(), 2**-WORST_SLOWDOWN))
    starts = np.searchsorted(times.rows, np.arange(len(geometries) + 1))
    solvers = np.array([record.solvers.index(solver) for solver, _ in times.names])
    for rows in categories.values():
        rows = [row for row in rows if starts[row] < starts[row + 1]]
        # By hash, so that the sample and the folds are spread evenly, and change little when geometries are added.
        rows = sorted(rows, key=lambda row: zlib.crc32(repr(geometries[row]).encode()))[:MOST_GEOMETRIES]
        if len(rows) < 2:
            continue
        cells = np.concatenate([np.arange(starts[row], starts[row + 1]) for row in rows])
        if not np.isfinite(times.times_us[cells]).any():
            continue
        columns, places = np.unique(times.columns[cells], return_inverse=True)
        matrix = np.full((len(rows), len(columns)), np.nan)
        matrix[np.repeat(np.arange(len(rows)), np.diff(starts)[rows]), places] = slowdowns[cells]
        own = [geometries[row] for row in rows]
        axes = [name for name in record.fields if len({geometry[name] for geometry in own}) > 1]
        blank = Rule(record.name, record.device, category(record.fields, own[0]), "", [])
        ran = {
            name: [own[row] for row in np.flatnonzero(~np.isnan(matrix[:, solvers[columns] == number]).all(axis=1))]
            for number, name in enumerate(record.solvers)
            if name in record.conditional
        }
        blank = blank._replace(ranges={name: ends for name, some in ran.items() if (ends := _ranges(some, own, axes))})
        yield TrainingSet(blank, own, axes, partial(_choice_among, times, columns), solvers[columns], matrix)


def _ranges(some: Sequence[Any], every: Sequence[Any], axes: Sequence[str]) -> dict[str, list[Any]]:
    """The least and most of `some` geometries on each axis, or None for an end that none of `every` one passes."""
    ranges = {}
    for name in axes if some else ():
        ours, theirs = [one[name] for one in some], [one[name] for one in every]
        ends = [None if end(ours) == end(theirs) else end(ours) for end in (min, max)]
        if ends != [None, None]:
            ranges[name] = ends
    return ranges


def _limit(subject: tuple[str, str], before: Sequence[Entry], after: Sequence[Entry]) -> MaxConfigsCost:
    best = {as_key(entry.geometry): entry.score for entry in before}
    lost = sum(max(0, 1 - best[as_key(entry.geometry)] / entry.score) for entry in after)
    configs = len({(entry.solver, as_key(entry.config)) for entry in after})
    return MaxConfigsCost(*subject, configs, round(lost / max(len(after), 1), 4), len(before) - len(after))
