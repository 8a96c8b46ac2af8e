"""The best time of a search against the seconds that it had spent."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.schema import SECTIONS, to_numbers
from warptune.storage.db.spans import Spans
from warptune.storage.queries.explanations.searches import SearchTrials

NEAR = 1.02  # a time within this factor of the best is as good as found
_LONGEST_S = 1e9


class RunClock(NamedTuple):
    """When a run wrote which row. Trials have no time of day, but are numbered together with its time lines' spans."""

    seqs: np.ndarray
    seconds: np.ndarray  # since the run started


@dataclass(frozen=True, slots=True)
class Convergence:
    """Each gain of a search, and what it had spent by then. Several runs count one after the other."""

    spent: np.ndarray  # seconds, or trials if a run has no time line
    over_best: np.ndarray  # the best score so far over the best of all: a geometric mean over geometries
    total: float
    in_seconds: bool
    resumed_at: list[float]  # where each run after the first begins

    @property
    def near_at(self) -> float:
        return float(self.spent[np.argmax(self.over_best <= NEAR)])


def read_clocks(db: PerfDb, runs: Collection[str]) -> dict[str, RunClock]:
    """The clocks of those `runs` that have a time line."""
    files, held = db.listing(SECTIONS)
    wanted = Spans(span for span in held if span.run in runs)
    parts = defaultdict(list)
    for span, table in db.scanner.scan(SECTIONS, files, wanted, ("start_s", "seconds")):
        if "start_s" in table.schema.names and len(table := table.drop_null()):
            parts[span.run].append(np.column_stack([to_numbers(table[name]) for name in ("seq", "start_s", "seconds")]))
    clocks = {}
    for run, own in parts.items():
        spans = np.concatenate(own)
        seq, start_s, seconds = spans[((spans[:, 1:] >= 0) & (spans[:, 1:] < _LONGEST_S)).all(axis=1)].T
        if len(seq):
            # The spans of a stretch are written together when it ends, after its trials.
            stretch = np.cumsum(np.diff(seq, prepend=seq[0]) > 1)
            last = np.searchsorted(stretch, stretch, side="right") - 1
            ends = np.maximum.accumulate(start_s + seconds)[last]
            clocks[run] = RunClock(np.append(0, seq), np.append(start_s.min(), ends))
    return clocks


def convergence(search: SearchTrials, clocks: Mapping[str, RunClock]) -> Convergence:
    """Follows a search in which something works. A geometry that has not begun counts as its first working config."""
    rows = search.rows
    runs, starts = np.unique(rows["run"], return_index=True)
    spent = np.arange(1.0, len(rows) + 1)
    if in_seconds := all(search.runs[run] in clocks for run in runs):
        for run, start, stop in zip(runs, starts, [*starts[1:], len(rows)], strict=True):
            seq = rows["seq"][start:stop]
            seconds = np.interp(np.append(seq[0] - 1, seq), *clocks[search.runs[run]])
            spent[start:stop] = seconds[1:] - seconds[0] + (spent[start - 1] if start else 0)
    working = np.flatnonzero(np.isfinite(rows["score"]))
    order = working[np.argsort(rows["geometry"][working], kind="stable")]
    is_first = np.diff(rows["geometry"][order], prepend=-1) != 0
    logs = np.log(rows["score"][order])
    # Each geometry is moved below those before it, so that one running minimum serves them all.
    so_far = np.minimum.accumulate(logs - np.cumsum(is_first) * (np.ptp(logs) + 1))
    gains = np.zeros(len(rows))
    gains[order] = np.where(is_first, 0, -np.diff(so_far, prepend=0)) / is_first.sum()
    steps = np.union1d(working[:1], np.flatnonzero(gains > 0))
    left = np.maximum(gains.sum() - np.cumsum(gains), 0)
    return Convergence(spent[steps], np.exp(left[steps]), float(spent[-1]), in_seconds, spent[starts[1:] - 1].tolist())
