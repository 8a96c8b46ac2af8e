"""Which config is selected for each geometry. Needs no spec, and depends only on the set of rows in the db."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from warptune.storage.perfdb import PerfDb
from warptune.storage.published import entry_order
from warptune.storage.tables import WRONG, to_values
from warptune.tasks.errors import ShapesError
from warptune.tasks.fields import make_geometry
from warptune.tasks.records import Contestant, Entry, Final, OperationRecord
from warptune.tasks.values import Scalar, as_key, from_key

Operations = dict[tuple[str, str], OperationRecord]  # by name and device
Contest = tuple[str, str, str, str]  # operation, device, geometry, cache
_Candidate = tuple[str, str, str]  # solver, build, config


@dataclass(frozen=True, slots=True)
class _Verdict:
    """What a standing final says, given what is known now."""

    final: Final
    eligible: list[Contestant]
    choice: Contestant | None

    @property
    def upheld(self) -> bool:
        return self.choice is _winner(self.final)


def current_operations(db: PerfDb) -> Operations:
    """The newest record of each operation and device, with the last known build of each of its solvers."""
    return _current(db, ())


def standing_finals(db: PerfDb, operations: Iterable[OperationRecord] | None = None) -> dict[Contest, list[Final]]:
    """Best first. `operations` count as newer than any in the db.

    A final whose winner has since given a wrong result still stands, so that the next one can supersede it.
    """
    verdicts, _ = _judge(db, operations or ())
    return {contest: [verdict.final for verdict in ranked] for contest, ranked in verdicts.items()}


def select(db: PerfDb) -> list[Entry]:
    return select_with_operations(db)[0]


def select_with_operations(db: PerfDb) -> tuple[list[Entry], Operations]:
    """The entries, and the records that they were selected under, which a later call might find changed."""
    verdicts, operations = _judge(db, ())
    entries: dict[tuple[str, str, str], Entry] = {}
    for (name, device, key, cache), ranked in verdicts.items():
        operation, choice = operations[name, device], ranked[0].choice
        geometry = _geometry(operation, key)
        if choice and geometry is not None and (cache == operation.cache or (name, device, key) not in entries):
            entries[name, device, key] = _entry(ranked, choice, geometry)
    return sorted(entries.values(), key=entry_order), operations


def _current(db: PerfDb, newest: Iterable[OperationRecord]) -> Operations:
    records: Operations = {}
    builds: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for record in (*(record for run in db.runs() for record in run.operations), *newest):
        records[record.name, record.device] = record
        builds[record.name, record.device].update(record.builds)
    return {
        key: replace(record, builds={solver: builds[key][solver] for solver in record.solvers if solver in builds[key]})
        for key, record in sorted(records.items())
    }


def _judge(db: PerfDb, newest: Iterable[OperationRecord]) -> tuple[dict[Contest, list[_Verdict]], Operations]:
    # Finals are read first: whatever a running writer saved before them is then seen too.
    contests = defaultdict(list)
    for final in db.finals():
        contests[final.operation, final.device, final.geometry, final.cache].append(final)
    wrong = _wrong_results(db)
    operations = _current(db, newest)
    verdicts = {}
    for contest, finals in sorted(contests.items()):
        operation = operations.get(contest[:2])
        if operation and (standing := _standing(finals, operation.builds)):
            barred = wrong.get(contest[:3], set())
            verdicts[contest] = _best_first([_verdict(final, operation.builds, barred) for final in standing])
    return verdicts, operations


def _wrong_results(db: PerfDb) -> dict[tuple[str, ...], set[_Candidate]]:
    columns = ("operation", "device", "geometry", "solver", "build", "config")
    wrong = defaultdict(set)
    for _, table in db.scan(WRONG, columns):
        for row in zip(*(to_values(table[name]) for name in columns), strict=True):
            wrong[row[:3]].add(row[3:])
    return wrong


def _standing(finals: list[Final], builds: Mapping[str, str]) -> list[Final]:
    valid = [final for final in finals if (winner := _winner(final)) and builds.get(winner.solver) == winner.build]
    supersedes = {final.id: final.supersedes for final in finals}
    superseded: set[str] = set()
    waiting = [older for final in valid for older in final.supersedes]
    while waiting:
        if (older := waiting.pop()) not in superseded:
            superseded.add(older)
            waiting += supersedes.get(older, ())
    return [final for final in valid if final.id not in superseded]


def _verdict(final: Final, builds: Mapping[str, str], wrong: set[_Candidate]) -> _Verdict:
    eligible = [
        contestant
        for contestant in final.contestants
        if builds.get(contestant.solver) == contestant.build
        and _candidate(contestant) not in wrong
        and _is_positive(contestant.time_us)
    ]
    winner = _winner(final)
    return _Verdict(final, eligible, winner if winner in eligible else min(eligible, key=_speed, default=None))


def _best_first(verdicts: list[_Verdict]) -> list[_Verdict]:
    """A final in which all the choices met outranks times that were taken apart."""
    choices = _choices(verdicts)

    def order(verdict: _Verdict) -> tuple[object, ...]:
        speed = _speed(verdict.choice) if verdict.choice else (math.inf,)
        return not _confirms(verdict, choices), speed, verdict.final.run, verdict.final.seq

    return sorted(verdicts, key=order)


def _choices(verdicts: list[_Verdict]) -> set[_Candidate]:
    return {_candidate(verdict.choice) for verdict in verdicts if verdict.choice}


def _confirms(verdict: _Verdict, choices: set[_Candidate]) -> bool:
    return verdict.upheld and choices <= set(map(_candidate, verdict.eligible))


def _entry(ranked: list[_Verdict], choice: Contestant, geometry: dict[str, Scalar]) -> Entry:
    best, final = ranked[0], ranked[0].final
    default = _contestant(final, final.default)
    if default not in best.eligible:
        default = None
    # Intervals and ties were worked out against the final's own winner, so they say nothing of a fallback.
    interval = (default.speedup_low, default.speedup_high) if default and best.upheld else None
    return Entry(
        operation=final.operation,
        device=final.device,
        geometry=geometry,
        solver=choice.solver,
        build=choice.build,
        config=from_key(choice.config),
        time_us=choice.time_us,
        default_time_us=default.time_us if default else None,
        noise=final.noise if _is_positive(final.noise) else 0.0,
        confirmed=_confirms(best, _choices(ranked)),
        cache=final.cache,
        speedup_interval=interval if interval and all(map(math.isfinite, interval)) else None,
        ties=sum(contestant.tied for contestant in best.eligible) if best.upheld else 0,
    )


def _geometry(operation: OperationRecord, key: str) -> dict[str, Scalar] | None:
    """None if the operation's fields have changed so that no look-up could ask for this geometry."""
    try:
        geometry = make_geometry(operation.fields, from_key(key), operation.name)
    except ShapesError:
        return None
    return geometry if as_key(geometry) == key else None


def _contestant(final: Final, index: int | None) -> Contestant | None:
    return final.contestants[index] if index is not None and 0 <= index < len(final.contestants) else None


def _winner(final: Final) -> Contestant | None:
    return _contestant(final, final.winner)


def _candidate(contestant: Contestant) -> _Candidate:
    return contestant.solver, contestant.build, contestant.config


def _speed(contestant: Contestant) -> tuple[float, str, str]:
    return contestant.time_us, contestant.solver, contestant.config


def _is_positive(value: float | None) -> bool:
    return value is not None and 0 < value < math.inf
