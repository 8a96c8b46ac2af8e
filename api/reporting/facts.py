"""Everything that the page says, read from a perf-db."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from warptune.orchestrator.monitoring.liveness import LivenessTracker
from warptune.orchestrator.monitoring.run_list import RunReport, list_runs
from warptune.reporting.search_facts import Searches, explain_searches
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.failure_counts import Outcomes, outcomes
from warptune.storage.queries.filters import Filter, Query
from warptune.storage.queries.selection import Operations, Selection
from warptune.storage.queries.standings import Peaks, Standing, peaks, standings
from warptune.storage.queries.timelines import RunTimeline, timelines
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.fields import Field
from warptune.tasks.core.formatting import short_geometry
from warptune.tasks.core.values import Scalar, as_text, grouped

MOST_TIMELINES = 4
_LIBRARY = "library"


@dataclass(frozen=True)
class Subject:
    """The selected configs of one operation on one device."""

    operation: str
    device: str
    fields: Mapping[str, Field]
    standings: Sequence[Standing]

    @cached_property
    def varying(self) -> list[str]:
        """The fields that tell its geometries apart."""
        return [name for name in self.fields if len({one.entry.geometry[name] for one in self.standings}) > 1]

    @property
    def shared(self) -> str:
        geometry = self.standings[0].entry.geometry
        return as_text({name: geometry[name] for name in self.fields if name not in self.varying})

    def label(self, standing: Standing) -> str:
        return self.label_of(standing.entry.geometry)

    def label_of(self, geometry: Mapping[str, Scalar]) -> str:
        return short_geometry({name: geometry[name] for name in self.varying or geometry}, self.fields)


@dataclass(frozen=True, kw_only=True)
class ReportData:
    """Everything that the page shows."""

    query: Query
    library: str
    operations: Operations
    standings: Sequence[Standing]
    subjects: Sequence[Subject]  # those with the most geometries first
    searches: Sequence[Searches]  # of the first subjects
    peaks: Mapping[str, Peaks]  # by device, of the whole db, whatever the filters
    outcomes: Outcomes
    runs: Sequence[RunReport]  # newest first
    timelines: Sequence[RunTimeline]  # of the newest runs that have one
    damage: Sequence[str]

    def describe(self, operation: str, device: str, geometry: Mapping[str, Scalar]) -> str:
        record = self.operations.get((operation, device))
        return f"{operation} {short_geometry(geometry, record.fields if record else {})}".rstrip()


def gather(db: PerfDb, query: Query, library: str | None) -> ReportData:
    live_runs = [] if db.snapshot else LivenessTracker(db.path).look()
    selection = Selection(db)
    wanted = Filter(db, query)
    library = _library(db, selection.operations, library)
    everything = standings(selection)
    kept = [one for one in everything if wanted.keeps(one.entry.operation, one.entry.device, one.key)]
    runs = [run for run in reversed(list_runs(db, live_runs)) if _concerns(run, wanted)]
    subjects = _subjects(kept, selection.operations)
    return ReportData(
        query=query,
        library=library,
        operations=selection.operations,
        standings=kept,
        subjects=subjects,
        searches=explain_searches(db, selection, [[one.entry for one in own.standings] for own in subjects]),
        peaks={device: peaks(its) for device, its in by_device(everything).items()},
        outcomes=outcomes(db, selection, wanted.keeps),
        runs=runs,
        timelines=list(islice(timelines(db, (run.run for run in runs if run.run)), MOST_TIMELINES)),
        damage=db.damage,
    )


def by_device(all_standings: Iterable[Standing]) -> dict[str, list[Standing]]:
    return grouped(all_standings, lambda standing: standing.entry.device)


def _library(db: PerfDb, operations: Operations, wanted: str | None) -> str:
    known = sorted({solver for record in operations.values() for solver in record.solvers})
    if wanted is not None and wanted not in known:
        raise OptionError(f"--library: {db.path} has no solver {wanted!r}. {suggest(wanted, known)}")
    return _LIBRARY if wanted is None else wanted


def _subjects(kept: Iterable[Standing], operations: Operations) -> list[Subject]:
    groups = grouped(kept, lambda standing: (standing.entry.operation, standing.entry.device))
    subjects = (Subject(*place, operations[place].fields, its) for place, its in groups.items())
    return sorted(subjects, key=lambda subject: -len(subject.standings))


def _concerns(run: RunReport, wanted: Filter) -> bool:
    subjects = ((operation, device) for operation in run.operations for device in run.devices)
    return not wanted.is_set or any(wanted.has_subject(*subject) for subject in subjects)
