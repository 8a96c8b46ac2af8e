"""What the perf-db knows of a problem when a run begins. `planning.resume` finds it out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from warptune.orchestrator.search.protocol import Candidate
from warptune.storage.queries.history import PastTrial
from warptune.tasks.core.records import Final


@dataclass(frozen=True, slots=True)
class RecalledFinals:
    """What the db's finals say of a problem."""

    standing: Sequence[Final] = ()  # best first
    incumbents: Sequence[Candidate] = ()  # their winners
    usable: Sequence[Final] = ()  # whose times still count: the standing ones, then the latest, stale or not
    closed_after: int | None = None  # trials, if the standing final closed this very search


@dataclass(frozen=True, slots=True, kw_only=True)
class RecalledTrials:
    """What the db's trials say of a problem."""

    results: Mapping[Candidate, PastTrial] = field(default_factory=dict)  # of today's builds
    by_executable: Mapping[str, PastTrial] = field(default_factory=dict)  # of any build
    barred: Collection[Candidate] = ()  # ever gave a wrong result with this build
    barred_executables: Collection[str] = ()  # of those, which other configs may share
    refused: Collection[tuple[str, str]] = ()  # solver and config: did not compile in an older build
    before_edit: Sequence[Candidate] = ()  # what this same guided search tried with the previous build
    retries: Sequence[Candidate] = ()  # lacked memory, which another process may have held
    too_large: Collection[Candidate] = ()  # lacked memory in too many runs to be tried again
