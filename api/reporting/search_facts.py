"""What the page says of each search, worked out for as many as it has room to show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.publish.heuristics import evidence
from warptune.storage.publish.heuristics.learning import MOST_TRIALS
from warptune.storage.publish.heuristics.one_config import Loss, least_losses
from warptune.storage.queries.explanations.convergence import Convergence, RunClock, convergence, read_clocks
from warptune.storage.queries.explanations.importance import Importance, importance
from warptune.storage.queries.explanations.searches import SearchTrials, read_searches
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.records import Entry

MOST_SUBJECTS = 8
_MOST_SEARCHES, _MOST_GEOMETRIES = 10, 8  # on the whole page
_TRIALS_OF_A_GEOMETRY = 100


@dataclass(frozen=True, slots=True)
class Explanation:
    """A search over all its geometries, or on one."""

    trials: SearchTrials
    importance: Importance
    convergence: Convergence
    by_geometry: Sequence["Explanation"] = ()  # of some, the heaviest first


@dataclass(frozen=True, slots=True, kw_only=True)
class Searches:
    """The searches of one operation on one device."""

    entries: Sequence[Entry]
    explained: Sequence[Explanation]
    count: int  # with those that there was no room for
    is_weighted: bool
    losses: Sequence[Loss]  # of one config for all the geometries


def explain_searches(db: PerfDb, selection: Selection, subjects: Sequence[Sequence[Entry]]) -> list[Searches]:
    """Explains the first `subjects`, each of which is the entries of one operation on one device."""
    subjects = subjects[:MOST_SUBJECTS]
    entries = [entry for own in subjects for entry in own]
    found = read_searches(db, selection, entries)
    searches = [found.get((own[0].operation, own[0].device), []) for own in subjects]
    # Every subject's largest search goes before any second one.
    ranked = [(place, one) for own in searches for place, one in enumerate(sorted(own, key=lambda s: -len(s.rows)))]
    shown = [one for _, one in sorted(ranked, key=lambda pair: pair[0])][:_MOST_SEARCHES]
    clocks = read_clocks(db, {one.runs[run] for one in shown for run in np.unique(one.rows["run"])})
    weights = _weights(selection, entries)
    explained = {id(one): _explain(one, clocks, weights, _MOST_GEOMETRIES // len(shown)) for one in shown}
    return [
        Searches(
            entries=own,
            explained=[explained[id(one)] for one in its if id(one) in explained],
            count=len(its),
            is_weighted=bool(np.ptp(_weights(selection, own))),
            losses=_losses(db, selection, own) if its and len(own) > 1 else (),
        )
        for own, its in zip(subjects, searches, strict=True)
    ]


def _explain(search: SearchTrials, clocks: dict[str, RunClock], weights: np.ndarray, most: int) -> Explanation:
    working = np.unique(search.rows["geometry"][np.isfinite(search.rows["score"])])
    if np.ptp(weights[working]):
        chosen = working[np.argsort(-weights[working], kind="stable")[:most]]
    else:
        chosen = working[np.unique(np.linspace(0, len(working) - 1, most).round().astype(int))]
    parts = [search.of_geometry(geometry) for geometry in chosen] if len(search.geometries) > 1 else []
    by_geometry = [Explanation(one, importance(one, _TRIALS_OF_A_GEOMETRY), convergence(one, clocks)) for one in parts]
    return Explanation(search, importance(search), convergence(search, clocks), by_geometry)


def _weights(selection: Selection, entries: Sequence[Entry]) -> np.ndarray:
    weights = np.array([selection.verdict_of(entry).final.weight for entry in entries], float)
    return np.where(np.isfinite(weights) & (weights > 0), weights, 1.0)


def _losses(db: PerfDb, selection: Selection, entries: Sequence[Entry]) -> list[Loss]:
    if not all(entry.checked for entry in entries):  # another tool's results have no builds to compare
        return []
    return least_losses(evidence.gather(db, selection, entries, MOST_TRIALS), _weights(selection, entries))
