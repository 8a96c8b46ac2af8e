"""Conflicts and staleness after a merge: results that are stale, and geometries on which finals disagree."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import batches, map_rows
from warptune.storage.db.schema import TRIALS, WRONG
from warptune.storage.queries.selection import Operations, Selection, Verdict, is_confirmed, is_stale
from warptune.tasks.core.values import Scalar, Value, from_key

BUILD = ("operation", "device", "solver", "build")  # the columns that say whether a row is stale


@dataclass(frozen=True, slots=True, kw_only=True)
class StandingWinner:
    """The winner of one standing final."""

    solver: str
    config: dict[str, Value]
    time_us: float | None
    energy_uj: float | None
    wrong: bool  # it has given a wrong result, or its time is impossible
    run: str
    host: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Conflict:
    """Winners that never met in one final, or one that gave a wrong result elsewhere."""

    operation: str
    device: str
    geometry: dict[str, Scalar]
    cache: str
    objective: str
    solver: str | None  # what is selected, if anything is
    config: dict[str, Value] | None
    winners: tuple[StandingWinner, ...]


def conflicts(selection: Selection) -> list[Conflict]:
    """The conflicts among our own finals. `list_conflicts` in formats/registry.py has those of other tools."""
    found = []
    for contest in sorted(key for key, finals in selection.finals.items() if any(one.checked for one in finals)):
        ranked = selection.verdicts(contest)
        if ranked and ranked[0].final.checked and not (is_confirmed(ranked) and all(one.upheld for one in ranked)):
            choice = ranked[0].choice
            solver, config = (choice.solver, from_key(choice.config)) if choice else (None, None)
            place: dict[str, Any] = contest._asdict() | {"geometry": from_key(contest.geometry)}
            found.append(Conflict(**place, solver=solver, config=config, winners=tuple(map(_standing_winner, ranked))))
    return found


def stale_finals(selection: Selection) -> int:
    return sum(
        is_stale(selection.operations, *contest.subject, *(final.winning_build() or ("", "")))
        for contest, finals in selection.finals.items()
        for final in finals
    )


def stale_trials(db: PerfDb, operations: Operations) -> int:
    tables = (table for stream in (TRIALS, WRONG) for _, table in batches(db.scan(stream, BUILD, BUILD)))
    return sum(int(stale_rows(table.combine_chunks(), operations).sum()) for table in tables)


def stale_rows(table: pa.Table, operations: Operations) -> np.ndarray:
    """Whether each row is stale. The table has one chunk, in which `BUILD` is dictionary-encoded."""
    return map_rows(table, BUILD, partial(is_stale, operations)) if len(table) else np.zeros(0, bool)


def _standing_winner(verdict: Verdict) -> StandingWinner:
    winner = verdict.winner
    return StandingWinner(
        solver=winner.solver,
        config=from_key(winner.config),
        time_us=winner.time_us if math.isfinite(winner.time_us) else None,
        energy_uj=winner.energy_uj if math.isfinite(winner.score) else None,
        wrong=not verdict.upheld,
        run=verdict.final.run,
        host=verdict.final.host,
    )
