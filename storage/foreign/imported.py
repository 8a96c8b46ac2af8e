"""What every reader of another tool's file makes: a run whose id follows from its rows."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from operator import attrgetter
from typing import Any

from warptune.storage.perfdb import PerfDb
from warptune.tasks.records import Contestant, Final, OperationRecord, Record, Run, RunState, Trial
from warptune.tasks.values import digest

UNTIMED = "untimed"  # the status of a result with no time, or one that cannot be true
_FORMAT = "imported"  # the key of `Run.options` that names the format
_PLACES_LISTED = 5
_LONGEST_MS = 1e12


@dataclass(frozen=True, slots=True)
class Imported:
    run_id: str
    records: list[Record]  # in order of `seq`, the run first
    notes: list[str]  # what was skipped, and why


class Skips:
    """Counts a file's faults by reason, so that each is reported once."""

    def __init__(self, name: str, unit: str = "line") -> None:
        self.name, self._unit = name, unit
        self._places: dict[str, list[object]] = {}

    def add(self, place: object, reason: str) -> None:
        self._places.setdefault(reason, []).append(place)

    def notes(self) -> list[str]:
        return [self._note(reason, places) for reason, places in self._places.items()]

    def _note(self, reason: str, places: list[object]) -> str:
        distinct = list(dict.fromkeys(places))
        listed = ", ".join(map(str, distinct[:_PLACES_LISTED])) + (", ..." if len(distinct) > _PLACES_LISTED else ".")
        return f"{self.name}: skipped {len(places)} ({reason}): {self._unit}{'s' * (len(distinct) > 1)} {listed}"


def microseconds(milliseconds: object) -> float | None:
    """None unless it is a time that a kernel could take."""
    if isinstance(milliseconds, bool) or not isinstance(milliseconds, int | float):
        return None
    return float(Decimal(repr(milliseconds)).scaleb(3)) if 0 < milliseconds < _LONGEST_MS else None


def by_speed(trial: Trial) -> tuple[float, str, str, str]:
    """Fastest first and untimed last, with ties broken by content, never by the order of import."""
    return trial.time_us or math.inf, trial.solver, trial.config, trial.detail


def as_run(
    format_name: str,
    options: Mapping[str, Any],
    operations: tuple[OperationRecord, ...],
    trials: Sequence[Trial],
    notes: list[str],
) -> Imported:
    """Ids come from what was read, so a file saved another way, or with its lines reordered, is the same run."""
    trials = sorted(trials, key=lambda trial: (trial.geometry, by_speed(trial)))
    described = json.dumps({_FORMAT: format_name, **options}, sort_keys=True)
    by_geometry = [list(group) for _, group in groupby(trials, key=attrgetter("geometry"))]
    run_id = f"import-{digest(described, *map(_digest, by_geometry), size=12)}"
    run = Run(state=RunState.FINISHED, options=json.loads(described), operations=operations)
    records: list[Record] = [run, *trials, *(_final(fastest) for fastest, *_ in by_geometry if fastest.time_us)]
    for seq, record in enumerate(records, 1):
        # Nobody else holds these records yet, and copying a million of them would take longer than reading them.
        object.__setattr__(record, "run", run_id)
        object.__setattr__(record, "seq", seq)
    return Imported(run_id, records, notes)


def imports_in(db: PerfDb, format_name: str) -> dict[str, Run]:
    return {run.run: run for run in db.runs() if run.options.get(_FORMAT) == format_name}


def _digest(trials: list[Trial]) -> str:
    """Of one geometry's trials. The run's options name their operation and device."""
    return digest(json.dumps([trials[0].geometry, *((t.solver, t.config, t.detail) for t in trials)]), size=16)


def _final(fastest: Trial) -> Final:
    """Only a final selects, so the fastest result of each geometry gets one, marked as not ours."""
    winner = Contestant(solver=fastest.solver, build=fastest.build, config=fastest.config, time_us=fastest.time_us or 0)
    return Final(
        operation=fastest.operation,
        device=fastest.device,
        geometry=fastest.geometry,
        contestants=(winner,),
        winner=0,
        checked=False,
    )
