"""Which config is selected for each geometry. Needs no spec, and depends only on the set of rows in the db."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from warptune.storage.db.finals import Contest as Contest
from warptune.storage.db.finals import ContestantSummary, FinalSummary
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.schema import FINALS, RUNS, TRIALS, WRONG, to_values
from warptune.storage.db.spans import Span, Spans
from warptune.storage.lookup.published import entry_order, exact_geometry
from warptune.storage.queries.marks import BY_AGREEMENT, Marker, result_marks
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Entry, Objective, OperationRecord, RunState
from warptune.tasks.core.values import as_key, from_key

Operations = dict[tuple[str, str], OperationRecord]  # by name and device
Wanted = Callable[[str, str, str], bool]  # is given an operation, a device and a geometry's key
_Candidate = tuple[str, str, str]  # solver, build, config
SUPERSEDED = "superseded"  # the option in which a prune's record lists finals, as spans
_SUBJECT = ("operation", "device")
IMPORTED_BUILDS = {"kernel-tuner", "miopen-perfdb", "miopen-finddb", "perf_dispatch"}  # each names its format


class Verdict(NamedTuple):
    """What a standing final says, given what is known now."""

    final: FinalSummary
    winner: ContestantSummary
    default: ContestantSummary | None  # None unless it is eligible
    eligible: list[ContestantSummary]
    choice: ContestantSummary | None

    @property
    def upheld(self) -> bool:
        return self.choice is self.winner


class Selection:
    """Selects a config for each contest of a perf-db. A contest is judged when it is first asked for."""

    def __init__(self, db: PerfDb, newest: Collection[OperationRecord] = (), superseded: Spans | None = None) -> None:
        """`newest` count as newer than any in the db, and `superseded` stands in for what its prunes recorded."""
        while True:
            # Finals are read first: whatever a running writer saved before them is then seen too.
            self.finals = db.final_summaries()
            self._wrong = db.wrong_results()
            results = _RunResults(db, self.finals)
            self.operations = _current(results, newest)
            if not db.refresh():  # or a prune may have deleted rows halfway
                break
        self._listed = {  # a recording lists only the configs that its own geometries keep
            subject: {solver: set(configs) for solver, configs in record.listed.items() if not record.kernel}
            for subject, record in self.operations.items()
        }
        self._superseded = results.superseded if superseded is None else superseded
        self.marker = Marker(db)
        db.report_lost((RUNS, WRONG, FINALS))
        self._config = lru_cache(maxsize=None)(from_key)
        self._notes = db.notes
        self._judged: dict[Contest, list[Verdict]] = {}

    def verdicts(self, contest: Contest) -> list[Verdict]:
        """The verdicts of a contest's standing finals, best first."""
        if contest not in self._judged:
            self._judged[contest] = self._judge(contest)
        return self._judged[contest]

    def verdict_of(self, entry: Entry) -> Verdict:
        """The verdict of the final that selected `entry`."""
        return self.verdicts(Contest.of(entry))[0]

    def _judge(self, contest: Contest) -> list[Verdict]:
        operation = self.operations.get(contest.subject)
        if operation is None:
            return []
        builds, wrong = operation.builds, self._wrong.get(contest.place, ())
        standing = _standing(self.finals.get(contest, []), builds)
        if len(standing) > 1:  # the finals that linked them may have been pruned
            standing = [final for final in standing if not self._superseded.has(final.run, final.seq)] or standing
        verdicts = [_verdict(final, builds, wrong, self._listed[contest.subject]) for final in standing]
        return _best_first(verdicts) if len(verdicts) > 1 else verdicts

    def superseded_finals(self) -> Spans:
        """The ids of the finals that standing ones supersede, and of those that earlier prunes found to be so."""
        older, standing = set[str](), []
        for contest, finals in self.finals.items():
            own = [verdict.final for verdict in self.verdicts(contest)]
            older |= _ancestors(own, finals)
            standing += [Span(final.run, final.seq, final.seq) for final in own]
        ids = [(run, int(seq)) for run, _, seq in (one.rpartition(":") for one in older) if seq.isdecimal()]
        found = (self._superseded | Spans(Span(run, seq, seq) for run, seq in ids)) - Spans(standing)
        return _closed(found, self.finals)

    def objective(self, operation: str, device: str) -> str:
        """The objective of an operation's entries on a device: the newest run's, unless that selects nothing."""
        subject = operation, device
        wanted = self.operations[subject].objective if subject in self.operations else Objective.TIME.value
        held: Collection[str] = self._rival_objectives.get(subject, {}).keys() or self.objectives.get(subject, set())
        return wanted if wanted in held or not held else min(held)

    def entries(self, wanted: Wanted | None = None) -> list[Entry]:
        """The selected entries. Those of another objective are left out, and named in the db's `notes`."""
        entries: dict[tuple[str, str, str], Entry] = {}
        for contest in sorted(self.finals):
            is_wanted = (wanted is None or wanted(*contest.place)) and contest.objective == self.objective(
                *contest.subject
            )
            if is_wanted and (entry := self.entry(contest)):
                is_preferred = entry.cache == self.operations[contest.subject].cache
                if is_preferred or contest.place not in entries:
                    entries[contest.place] = entry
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
        geometry = exact_geometry(self.operations[contest.subject].fields, from_key(contest.geometry))
        if geometry is None:  # the fields have changed, so that no look-up could ask for it
            return None
        best, default = ranked[0], ranked[0].default
        # Intervals and ties were worked out against the final's own winner, so they say nothing of a fallback.
        interval = (default.speedup_low, default.speedup_high) if default and best.upheld else None
        return Entry(
            operation=contest.operation,
            device=contest.device,
            geometry=geometry,
            solver=choice.solver,
            build=choice.build,
            config=dict(self._config(choice.config)),
            time_us=choice.time_us,
            default_time_us=default.time_us if default else None,
            noise=best.final.noise if 0 < best.final.noise < math.inf else 0.0,
            confirmed=is_confirmed(ranked),
            cache=contest.cache,
            speedup_interval=interval if interval and math.isfinite(sum(interval)) else None,
            checked=best.final.checked and not best.final.reference_fault,
            error=choice.error,
            ties=sum([contestant.tied for contestant in best.eligible]) if best.upheld else 0,
            objective=contest.objective,
            energy_uj=choice.energy_uj,
            default_energy_uj=default.energy_uj if default else None,
            marks=self.marker.marks(contest, best.final, choice.time_us)
            | result_marks(best.final, choice, [default] if default else best.eligible)
            | (BY_AGREEMENT if self.operations[contest.subject].by_agreement else {}),
        )

    def wrong_configs(self) -> dict[str, list[str]]:
        """The keys of the listed configs that gave a wrong result on any geometry or device, by operation."""
        wrong: dict[str, set[str]] = {}
        for (name, device, _), candidates in self._wrong.items():
            if (record := self.operations.get((name, device))) and record.listed:
                own = (config for solver, build, config in candidates if record.builds.get(solver) == build)
                wrong.setdefault(name, set()).update(own)
        return {name: sorted(configs) for name, configs in wrong.items()}

    def is_wrong(self, entry: Entry) -> bool:
        return _candidate_of(entry) in self._wrong.get(Contest.of(entry).place, ())

    def is_wrong_now(self, entry: Entry) -> bool:
        """Whether an entry's config, which may be of an older build, gave a wrong result under the current one."""
        record = self.operations.get((entry.operation, entry.device))
        build = record.builds.get(entry.solver) if record else None
        return (entry.solver, build, as_key(entry.config)) in self._wrong.get(Contest.of(entry).place, ())

    def has_beaten(self, entry: Entry, other: Entry) -> bool:
        """Whether `entry` won, or was the better, in any final that timed both."""
        ours, theirs = _candidate_of(entry), _candidate_of(other)
        for final in self.finals.get(Contest.of(entry), ()):
            ranks = {one[:3]: (place != final.winner, one.score) for place, one in enumerate(final.contestants())}
            if ours in ranks and theirs in ranks and ranks[ours] < ranks[theirs]:
                return True
        return False

    @property
    def fields(self) -> dict[tuple[str, str], Mapping[str, Field]]:
        """The geometry fields, by operation and device."""
        return {subject: record.fields for subject, record in self.operations.items()}

    @cached_property
    def objectives(self) -> Mapping[tuple[str, str], set[str]]:
        """The objectives that have had a final, by operation and device."""
        held = defaultdict(set)
        for operation, device, _, _, objective in self.finals:
            held[operation, device].add(objective)
        return held

    @cached_property
    def _rival_objectives(self) -> Mapping[tuple[str, str], Mapping[str, set[str]]]:
        """The geometries for which each objective selects something, where several have had finals."""
        found: dict[tuple[str, str], dict[str, set[str]]] = {}
        for contest in self.finals:
            if len(self.objectives[contest.subject]) > 1 and self.entry(contest):
                found.setdefault(contest.subject, {}).setdefault(contest.objective, set()).add(contest.geometry)
        return found


def is_stale(operations: Operations, operation: str, device: str, solver: str, build: str) -> bool:
    """Whether a trial's solver has changed or gone since. Another tool's results never count as stale."""
    record = operations.get((operation, device))
    return build not in IMPORTED_BUILDS and (record is None or record.builds.get(solver) != build)


def is_confirmed(ranked: list[Verdict]) -> bool:
    return _confirms(ranked[0], _choices(ranked) if len(ranked) > 1 else set())


def last_finals(db: PerfDb) -> dict[Contest, FinalSummary]:
    """The newest final of each contest, stale or not."""
    contests = db.final_summaries()
    started_us = {run.run: run.at_us for run in reversed(db.runs())}
    return {
        contest: max(finals, key=lambda one: (started_us.get(one.run, 0), one.run, one.seq))
        for contest, finals in contests.items()
    }


def select(db: PerfDb) -> list[Entry]:
    return Selection(db).entries()


def current_operations(db: PerfDb, newest: Iterable[OperationRecord] = ()) -> Operations:
    """The record that decides for each operation and device, with the last known build of each of its solvers."""
    return _current(_RunResults(db), newest)


def deciding_runs(db: PerfDb, operations: Operations) -> set[str]:
    """The newest runs that say which builds are current. A copy with more of the older runs needs them to agree."""
    results, newest = _RunResults(db), dict[tuple[object, ...], str]()
    for run, record in reversed(results.records):
        if not record.imported and (current := operations.get((record.name, record.device))):
            builds = [None, *(record.builds.items() & current.builds.items())]
            for key in ((record.name, record.device, build) for build in builds):
                if run in results.finished:
                    newest.setdefault((*key, "finished"), run)
                if (*key, "stored") not in newest and results.has_stored(run, record):
                    newest[(*key, "stored")] = run
    return set(newest.values())


class _RunResults:
    """Says which runs stored results. Finals answer for most, so that trials are seldom read."""

    def __init__(self, db: PerfDb, finals: Mapping[Contest, Sequence[FinalSummary]] | None = None) -> None:
        self._db, self._finals = db, finals
        runs = db.runs()
        self.records = [(run.run, record) for run in runs for record in run.operations]
        self.finished = {run.run for run in runs if run.state == RunState.FINISHED}
        self.superseded = Spans(Span(*span) for run in runs for span in run.options.get(SUPERSEDED, ()))
        self._listing = cache(db.listing)
        self._has_trials = cache(self._finds_trials)

    def has_stored(self, run: str, record: OperationRecord) -> bool:
        """Whether a run stored a trial or a final of this operation and device."""
        subject = record.name, record.device
        return (run, *subject) in self._with_finals or self._has_trials(run, subject)

    def measured_builds(self, record: OperationRecord) -> dict[str, str]:
        """Those of a record's builds with which some run stored results."""
        return {
            solver: build
            for solver, build in record.builds.items()
            if any(self.has_stored(run, record) for run in self._naming[record.name, record.device, solver, build])
        }

    @cached_property
    def _naming(self) -> Mapping[tuple[str, str, str, str], list[str]]:
        runs = defaultdict(list)
        for run, record in self.records:
            for solver, build in record.builds.items():
                runs[record.name, record.device, solver, build].append(run)
        return runs

    @cached_property
    def _with_finals(self) -> set[tuple[str, str, str]]:
        finals = self._db.final_summaries() if self._finals is None else self._finals
        return {(final.run, operation, device) for (operation, device, *_), own in finals.items() for final in own}

    def _finds_trials(self, run: str, subject: tuple[str, str]) -> bool:
        for stream in (WRONG, TRIALS):
            files, held = self._listing(stream)
            files = [file for file in files if subject in file.subjects]
            wanted = Spans(span for span in held if span.run == run)
            for _, table in self._db.scanner.scan(stream, files, wanted, _SUBJECT, _SUBJECT):
                if subject in zip(*(to_values(table[name]) for name in _SUBJECT), strict=True):
                    return True
        return False


def _current(results: _RunResults, newest: Iterable[OperationRecord]) -> Operations:
    records: Operations = {}
    builds: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for run, record in (*results.records, *(("", record) for record in newest)):
        key = record.name, record.device
        known = records.get(key)
        if run and known not in (None, record) and not record.imported and not results.has_stored(run, record):
            # It may only return to builds that have results, as when `tune` finds nothing to do after a revert.
            if not (measured := run in results.finished and results.measured_builds(record)):
                continue
            record = replace(record, builds={**record.builds, **builds[key], **measured})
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


def _standing(finals: Sequence[FinalSummary], builds: Mapping[str, str]) -> list[FinalSummary]:
    current = set(builds.items())
    valid = [final for final in finals if final.checked and final.winning_build() in current]
    # Another tool's winners have no build of ours to go stale, and count only where we have none.
    valid = valid or [final for final in finals if not final.checked and final.winning_build()]
    if len(valid) < 2:
        return valid
    superseded = _ancestors(valid, finals)
    return [final for final in valid if final.id not in superseded]


def _closed(ids: Spans, finals: Mapping[Contest, Sequence[FinalSummary]]) -> Spans:
    """Joins spans that have no final between them, since a run's trials and finals are numbered together."""
    seqs = defaultdict(list)
    for final in chain.from_iterable(finals.values()):
        seqs[final.run].append(final.seq)
    between: list[Span] = []
    for run, own in seqs.items():
        pairs = pairwise(sorted(own))
        between += [Span(run, low, high) for low, high in pairs if ids.has(run, low) and ids.has(run, high)]
    return ids | Spans(between)


def _ancestors(valid: Sequence[FinalSummary], finals: Sequence[FinalSummary]) -> set[str]:
    """The ids that `valid` supersede, directly or through other `finals`."""
    supersedes = {final.id: final.supersedes for final in finals}
    superseded: set[str] = set()
    waiting = [older for final in valid for older in final.supersedes]
    while waiting:
        if (older := waiting.pop()) not in superseded:
            superseded.add(older)
            waiting += supersedes.get(older, ())
    return superseded


def _verdict(
    final: FinalSummary, builds: Mapping[str, str], wrong: Container[_Candidate], listed: Mapping[str, set[str]]
) -> Verdict:
    contestants = final.contestants()
    eligible = [
        contestant
        for contestant in contestants
        if (builds.get(contestant.solver) == contestant.build or not final.checked)
        and 0 < contestant.time_us < math.inf
        and (contestant.energy_uj is None or 0 < contestant.energy_uj < math.inf)
        and contestant[:3] not in wrong
        and (contestant.solver not in listed or contestant.config in listed[contestant.solver] or not final.checked)
    ]
    winner = contestants[final.winner]
    default = (
        contestants[final.default] if final.default is not None and 0 <= final.default < len(contestants) else None
    )
    choice = winner if winner in eligible else min(eligible, key=_merit, default=None)
    return Verdict(final, winner, default if default in eligible else None, eligible, choice)


def _best_first(verdicts: list[Verdict]) -> list[Verdict]:
    """Sorts verdicts by score, but a final in which all the choices met outranks times taken apart."""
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


def _merit(contestant: ContestantSummary) -> tuple[float, str, str]:
    return contestant.score, contestant.solver, contestant.config
