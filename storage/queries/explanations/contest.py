"""All that a perf-db holds of one geometry on one device, for `show --why`."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import batches, matching
from warptune.storage.db.schema import TRIALS, WRONG, to_records, to_values
from warptune.storage.queries.filters import Filter
from warptune.storage.queries.selection import IMPORTED_BUILDS, Contest, Selection, Verdict, is_stale
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.formatting import choice, count, microjoules, microseconds
from warptune.tasks.core.records import Contestant, Entry, Final, Objective, OperationRecord, Status, Trial, score
from warptune.tasks.core.values import as_text, from_key, value_order

Name = tuple[str, str]  # a solver, and a config's key
_Place = tuple[str, str, str]  # an operation, a device and a geometry's key
_PLACE = ("operation", "device", "geometry")
_MOST_SUGGESTED = 8


@dataclass(frozen=True, kw_only=True)
class ContestRecords:
    """A contest's finals and trials."""

    contest: Contest
    record: OperationRecord
    entry: Entry | None
    verdicts: Sequence[Verdict]  # of the standing finals, best first
    finals: Sequence[Final]  # all, oldest first
    trials: Sequence[Trial]  # of current builds, oldest first
    stale: Sequence[Trial]
    imported: Sequence[Trial]  # another tool's, if there are trials of our own
    started: Mapping[str, int]  # when each run did

    @cached_property
    def final(self) -> Final | None:
        """The one that selects."""
        return self.verdicts[0].final.record() if self.entry else None

    @cached_property
    def winner(self) -> Name | None:
        return self.verdicts[0].choice[:3:2] if self.verdicts and self.verdicts[0].choice and self.entry else None

    @cached_property
    def contestants(self) -> dict[Name, Contestant]:
        return {name_of(one): one for one in self.final.contestants} if self.final else {}

    @cached_property
    def latest(self) -> dict[Name, Trial]:
        """The trial that counts for each config: the newest, unless any was wrong."""
        wrong = [one for one in self.trials if one.status == Status.WRONG_RESULT]
        return {name_of(one): one for one in (*self.trials, *wrong)}

    @cached_property
    def scores(self) -> dict[Name, float]:
        """The newest score of each config that ever had one, even if it failed later. The best come first."""
        timed = {name_of(one): score(one.time_us, one.energy_uj) for one in self.trials if one.time_us}
        return dict(sorted(timed.items(), key=lambda pair: pair[1]))

    @cached_property
    def eligible(self) -> set[Name]:
        """The contestants that have not since been wrong, changed or left the spec."""
        return {one[:3:2] for one in self.verdicts[0].eligible} if self.final else set()

    @property
    def is_pruned(self) -> bool:
        """Whether a final that the selecting one replaced is gone."""
        return bool(self.final and set(self.final.supersedes) - {one.id for one in self.finals})

    def age(self, row: Trial | Final) -> tuple[int, str, int]:
        return self.started.get(row.run, 0), row.run, row.seq

    def amount(self, value: float) -> str:
        """A score as text."""
        return microjoules(value) if self.contest.objective == Objective.ENERGY else microseconds(value)


def name_of(row: Trial | Contestant) -> Name:
    return row.solver, row.config


def spelt(name: Name) -> str:
    return choice(name[0], from_key(name[1]))


def read_contest(db: PerfDb, wanted: Filter) -> ContestRecords:
    """The records of the one geometry that the filters leave."""
    selection = Selection(db)
    operation, device, key = _only_place(db, selection, wanted)
    record, entries = (
        selection.operations[operation, device],
        selection.entries(lambda *one: one == (operation, device, key)),
    )
    cache = entries[0].cache if entries else record.cache
    contest = Contest(operation, device, key, cache, selection.objective(operation, device))
    started = {run.run: run.at_us for run in reversed(db.runs())}
    trials: list[Trial] = []
    for stream in (TRIALS, WRONG):
        for _, table in batches(db.scan(stream, operation=operation, device=device)):
            fixed = contest._asdict() if stream is TRIALS else dict(zip(_PLACE, contest.place, strict=True))
            trials += to_records(stream, matching(table, **fixed).combine_chunks())
    db.report_lost((TRIALS,))
    trials.sort(key=lambda one: (started.get(one.run, 0), one.run, one.seq))
    are_stale = [is_stale(selection.operations, operation, device, one.solver, one.build) for one in trials]
    current = [one for one, stale in zip(trials, are_stale, strict=True) if not stale]
    own = [one for one in current if one.build not in IMPORTED_BUILDS]
    finals = sorted(selection.finals.get(contest, ()), key=lambda one: (started.get(one.run, 0), one.run, one.seq))
    return ContestRecords(
        contest=contest,
        record=record,
        entry=entries[0] if entries else None,
        verdicts=selection.verdicts(contest),
        finals=[one.record() for one in finals],
        trials=own or current,
        stale=[one for one, stale in zip(trials, are_stale, strict=True) if stale],
        imported=[one for one in current if own and one.build in IMPORTED_BUILDS],
        started=started,
    )


def _only_place(db: PerfDb, selection: Selection, wanted: Filter) -> _Place:
    known = {contest.place for contest in selection.finals}
    for stream in (TRIALS, WRONG):
        for _, table in batches(db.scan(stream, _PLACE, _PLACE, wanted.operation)):
            known.update(zip(*(to_values(table[name]) for name in _PLACE), strict=True))
    places = [place for place in known if place[:2] in selection.operations and wanted.keeps(*place)]
    # No filter could tell a geometry from before a field was added from today's.
    places = [one for one in places if from_key(one[2]).keys() == selection.fields[one[:2]].keys()] or places
    if not places:
        fitting = " that fits the filters" if wanted.is_set else ""
        raise OptionError(f"--why: {db.path} has no tuned geometry{fitting}. `warptune show` lists them.")
    if len(places) > 1:
        places.sort(key=lambda one: (one[:2], list(map(value_order, from_key(one[2]).values()))))
        lines = [shlex.join(_flags(place, places)) for place in places[:_MOST_SUGGESTED]]
        lines += [f"... and {len(places) - len(lines):,} more, which `warptune show` lists"] * (
            len(places) > len(lines)
        )
        raise OptionError(
            f"--why explains one geometry on one device, and {count(len(places), 'geometry')} fit. Choose one with:\n  "
            + "\n  ".join(lines)
        )
    return places[0]


def _flags(place: _Place, places: Sequence[_Place]) -> list[str]:
    """The filters that tell `place` from the others."""
    same_operation = [one for one in places if one[0] == place[0]]
    geometries = [from_key(one[2]) for one in same_operation if one[1] == place[1]]
    telling = {k: v for k, v in from_key(place[2]).items() if any(other.get(k) != v for other in geometries)}
    return [
        *(["--operation", place[0]] if len(same_operation) < len(places) else []),
        *(["--device", place[1]] if len(geometries) < len(same_operation) else []),
        *(["--where", as_text(telling)] if telling else []),
    ]
