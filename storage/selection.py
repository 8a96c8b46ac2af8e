"""Which config is selected for each geometry. Needs no spec, and depends only on the set of rows in the db."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from warptune.storage.finals import Contest as Contest
from warptune.storage.finals import Outline, Rival
from warptune.storage.perfdb import PerfDb
from warptune.storage.published import entry_order, exact_geometry
from warptune.storage.tables import FINALS, RUNS, WRONG
from warptune.tasks.records import Entry, Final, Objective, OperationRecord
from warptune.tasks.values import as_key, from_key

Operations = dict[tuple[str, str], OperationRecord]  # by name and device
Wanted = Callable[[str, str, str], bool]  # is given an operation, a device and a geometry's key
_Candidate = tuple[str, str, str]  # solver, build, config


class Verdict(NamedTuple):
    """What a standing final says, given what is known now."""

    final: Outline
    winner: Rival
    default: Rival | None  # None unless it is eligible
    eligible: list[Rival]
    choice: Rival | None

    @property
    def upheld(self) -> bool:
        return self.choice is self.winner


class Selection:
    """A contest is judged only when it is asked for."""

    def __init__(self, db: PerfDb, newest: Iterable[OperationRecord] = ()) -> None:
        """`newest` count as newer than any in the db."""
        # Finals are read first: whatever a running writer saved before them is then seen too.
        self.finals = db.outlines()
        self._wrong = db.wrong_results()
        self.operations = _current(db, newest)
        db.report_lost((RUNS, WRONG, FINALS))
        self._config = lru_cache(maxsize=None)(from_key)
        self._notes = db.notes
        self._judged: dict[Contest, list[Verdict]] = {}

    def verdicts(self, contest: Contest) -> list[Verdict]:
        """Of the finals that stand, best first."""
        if contest not in self._judged:
            self._judged[contest] = self._judge(contest)
        return self._judged[contest]

    def _judge(self, contest: Contest) -> list[Verdict]:
        operation = self.operations.get(contest[:2])
        if operation is None:
            return []
        builds, wrong = operation.builds, self._wrong.get(contest[:3], ())
        verdicts = [_verdict(final, builds, wrong) for final in _standing(self.finals.get(contest, []), builds)]
        return _best_first(verdicts) if len(verdicts) > 1 else verdicts

    def objective(self, operation: str, device: str) -> str:
        """The one that all its entries share: the newest run's, unless that would select nothing."""
        subject = operation, device
        wanted = self.operations[subject].objective if subject in self.operations else Objective.TIME.value
        held: Collection[str] = self._rival_objectives.get(subject, {}).keys() or self.objectives.get(subject, set())
        return wanted if wanted in held or not held else min(held)

    def entries(self, wanted: Wanted | None = None) -> list[Entry]:
        """Those of another objective are left out, and named in the db's `notes`."""
        entries: dict[tuple[str, str, str], Entry] = {}
        for contest in sorted(self.finals):
            is_wanted = (wanted is None or wanted(*contest[:3])) and contest[4] == self.objective(*contest[:2])
            if is_wanted and (entry := self.entry(contest)):
                is_preferred = entry.cache == self.operations[contest[:2]].cache
                if is_preferred or contest[:3] not in entries:
                    entries[contest[:3]] = entry
        self._notes += [note for note in self.set_aside(wanted) if note not in self._notes]
        return sorted(entries.values(), key=entry_order)

    def set_aside(self, wanted: Wanted | None = None) -> Iterator[str]:
        """Says where results for time are not selected, or a geometry has results only for another objective."""
        for (operation, device), found in sorted(self._rival_objectives.items()):
            chosen = self.objective(operation, device)
            for other in sorted(found.keys() - {chosen}):
                hidden = {key for key in found[other] if wanted is None or wanted(operation, device, key)}
                lost = hidden - found[chosen]
                if lost or (hidden and other == Objective.TIME):
                    yield (
                        f"{operation} on {device} is selected by {chosen}, as in its newest run. That leaves out "
                        f"its results for {other}: {len(hidden):,} in all, {len(lost):,} with no other in their place. "
                        f"`warptune tune --objective {other}` selects them again, without measuring them twice."
                    )

    def entry(self, contest: Contest) -> Entry | None:
        ranked = self.verdicts(contest)
        if not ranked or not (choice := ranked[0].choice):
            return None
        geometry = exact_geometry(self.operations[contest[:2]].fields, from_key(contest[2]))
        if geometry is None:  # the fields have changed, so that no look-up could ask for it
            return None
        best, default = ranked[0], ranked[0].default
        # Intervals and ties were worked out against the final's own winner, so they say nothing of a fallback.
        interval = (default.speedup_low, default.speedup_high) if default and best.upheld else None
        return Entry(
            operation=contest[0],
            device=contest[1],
            geometry=geometry,
            solver=choice.solver,
            build=choice.build,
            config=dict(self._config(choice.config)),
            time_us=choice.time_us,
            default_time_us=default.time_us if default else None,
            noise=best.final.noise if 0 < best.final.noise < math.inf else 0.0,
            confirmed=is_confirmed(ranked),
            cache=contest[3],
            speedup_interval=interval if interval and math.isfinite(sum(interval)) else None,
            checked=best.final.checked,
            ties=sum([rival.tied for rival in best.eligible]) if best.upheld else 0,
            objective=contest[4],
            energy_uj=choice.energy_uj,
            default_energy_uj=default.energy_uj if default else None,
        )

    def is_wrong(self, entry: Entry) -> bool:
        return _candidate_of(entry) in self._wrong.get((entry.operation, entry.device, as_key(entry.geometry)), ())

    def has_beaten(self, entry: Entry, other: Entry) -> bool:
        """Whether `entry` won, or was the better, in any final that timed both."""
        ours, theirs = _candidate_of(entry), _candidate_of(other)
        contest = entry.operation, entry.device, as_key(entry.geometry), entry.cache, entry.objective
        for final in self.finals.get(contest, ()):
            ranks = {rival[:3]: (place != final.winner, rival.score) for place, rival in enumerate(final.rivals())}
            if ours in ranks and theirs in ranks and ranks[ours] < ranks[theirs]:
                return True
        return False

    @cached_property
    def objectives(self) -> Mapping[tuple[str, str], set[str]]:
        """Those that have had a final, by operation and device."""
        held = defaultdict(set)
        for operation, device, _, _, objective in self.finals:
            held[operation, device].add(objective)
        return held

    @cached_property
    def _rival_objectives(self) -> Mapping[tuple[str, str], Mapping[str, set[str]]]:
        """Where several have had finals: the geometries for which each would select something."""
        found: dict[tuple[str, str], dict[str, set[str]]] = {}
        for contest in self.finals:
            if len(self.objectives[contest[:2]]) > 1 and self.entry(contest):
                found.setdefault(contest[:2], {}).setdefault(contest[4], set()).add(contest[2])
        return found


def is_stale(operations: Operations, operation: str, device: str, solver: str, build: str, checked: bool) -> bool:
    """Whether a trial's solver has changed or gone since. Another tool's results never count as stale."""
    record = operations.get((operation, device))
    return checked and (record is None or record.builds.get(solver) != build)


def is_confirmed(ranked: list[Verdict]) -> bool:
    return _confirms(ranked[0], _choices(ranked) if len(ranked) > 1 else set())


def current_operations(db: PerfDb) -> Operations:
    """The newest record of each operation and device, with the last known build of each of its solvers."""
    return _current(db, ())


def last_finals(db: PerfDb) -> Mapping[Contest, Final]:
    """The newest of each contest, stale or not."""
    return _LastFinals(db)


def select(db: PerfDb) -> list[Entry]:
    return Selection(db).entries()


class _LastFinals(Mapping[Contest, Final]):
    """Decodes a final only when it is asked for."""

    def __init__(self, db: PerfDb) -> None:
        self._finals = db.outlines()
        self._started_us = {run.run: run.at_us for run in reversed(db.runs())}

    def __getitem__(self, contest: Contest) -> Final:
        if contest not in self._finals:
            raise KeyError(contest)
        return max(self._finals[contest], key=lambda one: (self._started_us.get(one.run, 0), one.run, one.seq)).record()

    def __iter__(self) -> Iterator[Contest]:
        return iter(sorted(self._finals))

    def __len__(self) -> int:
        return len(self._finals)


def _current(db: PerfDb, newest: Iterable[OperationRecord]) -> Operations:
    records: Operations = {}
    builds: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for record in (*(record for run in db.runs() for record in run.operations), *newest):
        key = record.name, record.device
        known = records.get(key)
        if known and record.imported:
            builds[key] = {**record.builds, **builds[key]}
            solvers = tuple(dict.fromkeys([*known.solvers, *record.solvers]))
            record = replace(known, solvers=solvers, parameters={**record.parameters, **known.parameters})
        records[key] = record
        builds[key].update(record.builds)
    return {
        key: replace(record, builds={solver: builds[key][solver] for solver in record.solvers if solver in builds[key]})
        for key, record in sorted(records.items())
    }


def _standing(finals: Sequence[Outline], builds: Mapping[str, str]) -> list[Outline]:
    current = set(builds.items())
    valid = [final for final in finals if final.checked and final.winning_build() in current]
    # Another tool's winners have no build of ours to go stale, and count only where we have none.
    valid = valid or [final for final in finals if not final.checked and final.winning_build()]
    if len(valid) < 2:
        return valid
    supersedes = {final.id: final.supersedes for final in finals}
    superseded: set[str] = set()
    waiting = [older for final in valid for older in final.supersedes]
    while waiting:
        if (older := waiting.pop()) not in superseded:
            superseded.add(older)
            waiting += supersedes.get(older, ())
    return [final for final in valid if final.id not in superseded]


def _verdict(final: Outline, builds: Mapping[str, str], wrong: Container[_Candidate]) -> Verdict:
    rivals = final.rivals()
    eligible = [
        rival
        for rival in rivals
        if (builds.get(rival.solver) == rival.build or not final.checked)
        and 0 < rival.time_us < math.inf
        and (rival.energy_uj is None or 0 < rival.energy_uj < math.inf)
        and rival[:3] not in wrong
    ]
    winner = rivals[final.winner]
    default = rivals[final.default] if final.default is not None and 0 <= final.default < len(rivals) else None
    choice = winner if winner in eligible else min(eligible, key=_merit, default=None)
    return Verdict(final, winner, default if default in eligible else None, eligible, choice)


def _best_first(verdicts: list[Verdict]) -> list[Verdict]:
    """A final in which all the choices met outranks times that were taken apart."""
    choices = _choices(verdicts)

    def order(verdict: Verdict) -> tuple[object, ...]:
        merit = _merit(verdict.choice) if verdict.choice else (math.inf,)
        return not _confirms(verdict, choices), not verdict.choice, merit, verdict.final.run, verdict.final.seq

    return sorted(verdicts, key=order)


def _choices(verdicts: list[Verdict]) -> set[_Candidate]:
    return {verdict.choice[:3] for verdict in verdicts if verdict.choice}


def _confirms(verdict: Verdict, choices: set[_Candidate]) -> bool:
    return (
        verdict.final.checked and verdict.upheld and not (choices and choices - {one[:3] for one in verdict.eligible})
    )


def _candidate_of(entry: Entry) -> _Candidate:
    return entry.solver, entry.build, as_key(entry.config)


def _merit(rival: Rival) -> tuple[float, str, str]:
    return rival.score, rival.solver, rival.config
