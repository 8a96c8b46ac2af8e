"""What a run returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from warptune.tasks.core.display import Summarised, Summary, entries_summary
from warptune.tasks.core.formatting import count, number
from warptune.tasks.core.records import Entry, RunState
from warptune.tasks.core.values import Scalar, Value, as_text

OUT_OF_TIME = "--time ran out"  # starts the reason of such an `Unsolved`


@dataclass(frozen=True, slots=True, kw_only=True)
class Rates:
    """Work over time. None where the operation's `work` does not give that kind."""

    gflops: float | None = None
    gbytes_per_s: float | None = None
    gpoints_per_s: float | None = None
    intensity: float | None = None  # flops per byte

    @classmethod
    def of(cls, flops: float, bytes: float, points: float, seconds: float) -> "Rates":
        def rate(amount: float) -> float | None:
            return amount / seconds / 1e9 if amount and seconds > 0 else None

        intensity = flops / bytes if flops and bytes else None
        return cls(gflops=rate(flops), gbytes_per_s=rate(bytes), gpoints_per_s=rate(points), intensity=intensity)


@dataclass(frozen=True, slots=True, kw_only=True)
class RankLine:
    """One rank's totals."""

    rank: int
    host: str
    device: str
    slot: str
    trials: int
    finals: int
    restarts: int
    busy: float  # share of its wall time
    sections: Mapping[str, float]  # seconds by name
    rates: Rates  # of the kernel calls that it timed, over their own time
    detail: str = ""  # why it left the run early, if it did


@dataclass(frozen=True, slots=True, kw_only=True)
class GlobalLine:
    """A run's totals."""

    wall_s: float = 0.0
    setup_s: float = 0.0  # before the first rank was ready
    trials_per_s: float = 0.0
    imbalance: float = 0.0  # the busiest rank's busy time over the mean, less 1
    rates: Rates = Rates()  # the ranks' summed work over the wall time
    rates_without_setup: Rates = Rates()


@dataclass(frozen=True, slots=True, kw_only=True)
class Winner:
    """A selected entry, with what only the spec can add."""

    entry: Entry
    geometry: str  # as text, without the fields that have their default
    rates: Rates
    baselines_us: Mapping[str, float]  # the final's times of `library`, and of Python solvers without parameters
    tuned_us: float | None  # the final's time of its fastest other solver


@dataclass(frozen=True, slots=True, kw_only=True)
class ProgramRank:
    """One rank of an outside program, in one trial."""

    rank: int  # the program's own
    host: str
    seconds: float
    shape: tuple[int, ...]
    sections: Mapping[str, float]  # seconds by name
    rates: Rates


@dataclass(frozen=True, slots=True, kw_only=True)
class ProgramSection:
    """One timed section of an outside program, over all of its ranks."""

    name: str
    seconds: float  # of its slowest rank
    slowest_rank: int
    share: float  # of all ranks' time
    imbalance: float
    rates: Rates  # all ranks' work over `seconds`


@dataclass(frozen=True, slots=True, kw_only=True)
class Breakdown:
    """The trial of a selected config of an outside program."""

    entry: Entry
    ranks: tuple[ProgramRank, ...]
    sections: tuple[ProgramSection, ...]
    seconds: float  # of the slowest rank
    imbalance: float  # that over the mean, less 1
    rates: Rates  # all ranks' work over `seconds`

    def to_json(self) -> dict[str, Any]:
        entry = self.entry.to_json()
        return {name: entry[name] for name in ("operation", "device", "geometry", "solver", "config")} | {
            "ranks": [line_to_json(rank) for rank in self.ranks],
            "sections": [line_to_json(section) for section in self.sections],
            "global": {"seconds": self.seconds, "imbalance": self.imbalance, **asdict(self.rates)},
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class FailureGroup:
    """This run's failed trials that have one cause."""

    operation: str
    solver: str
    status: str
    cause: str  # one line
    count: int
    example: str  # one geometry and config, as text
    device: str = ""  # only under --compile-only, which leaves no trials to look it up in
    configs: tuple[dict[str, Value], ...] = ()  # those that failed, only under --compile-only


@dataclass(frozen=True, slots=True, kw_only=True)
class Unsolved:
    """A geometry that the run ended without a working config for."""

    operation: str
    device: str
    geometry: dict[str, Scalar]
    reason: str
    bad_spec: bool = False  # the spec raised or gave something unusable for this geometry
    solver: str | None = None  # under --compile-only, if it is this solver that has none


@dataclass(frozen=True, slots=True, kw_only=True)
class BinaryLine:
    """For --compile-only: one config's binary, on the geometries where it fares alike."""

    operation: str
    device: str
    solver: str
    config: dict[str, Value]
    geometry: dict[str, Scalar]  # the first of them
    geometries: int
    status: str  # `ok` if nothing is known to stop it from starting
    detail: str
    registers: int | None  # these three as in a `Trial`
    spill_bytes: int | None
    shared_bytes: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanLine:
    """For --dry-run: what one solver would do."""

    operation: str
    device: str
    solver: str
    space: int  # configs before `valid`
    geometries: int  # that it applies to
    trials: int  # that would be measured
    skipped: Mapping[str, int] = field(default_factory=dict)  # geometries that it leaves out, by reason
    invalid: Mapping[str, float] = field(default_factory=dict)  # share of its configs on the others, by reason


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class TuneResult(Summarised):
    """What `tune` and `bench` return. It prints as its first winners, and draws as a table in a notebook."""

    state: str = RunState.FINISHED  # "finished", "partial" (`time` ran out), "interrupted" or "failed"
    db: str = ""
    snapshot: str | None = None  # names the perf-db as this run left it, as in `DB@SNAPSHOT`
    measured: int = 0  # search trials, failed ones included; not finals
    reused: int = 0  # found in the db, or taken from an identical binary and launch
    copied: int = 0  # of the reused, those taken from an identical binary
    compiled: int = 0  # binaries
    cached: int = 0  # binaries found in the cache
    winners: tuple[Winner, ...] = ()  # for this run's geometries
    programs: tuple[Breakdown, ...] = ()  # for the winners that are outside programs
    unsolved: tuple[Unsolved, ...] = ()  # the geometries for which no config works
    failures: tuple[FailureGroup, ...] = ()  # failed trials, by cause
    ranks: tuple[RankLine, ...] = ()  # each rank's totals
    totals: GlobalLine = GlobalLine()  # the run's wall time and rates
    profile: Mapping[str, float] = field(default_factory=dict)  # seconds of the wall time, by phase
    plan: tuple[PlanLine, ...] = ()  # under `dry_run`: what each solver would do
    binaries: tuple[BinaryLine, ...] = ()  # under `compile_only`: each config's binary
    notes: tuple[str, ...] = ()  # what the user should know, such as a skipped solver
    error: str = ""  # why the machines failed the run, if they did
    retryable: bool = False  # the same command, later, may do what this run did not

    @property
    def selected(self) -> list[Entry]:
        """The winning `Entry` of each of this run's geometries."""
        return [winner.entry for winner in self.winners]

    def to_json(self) -> dict[str, Any]:
        """The result as plain dicts and lists, with the keys of `warptune tune --json`."""
        return {
            "measured": self.measured,
            "reused": self.reused,
            "compiled": self.compiled,
            "cached": self.cached,
            "selected": [entry.to_json() for entry in self.selected],
            "ranks": [line_to_json(rank) for rank in self.ranks],
            "global": line_to_json(self.totals),
            "programs": [program.to_json() for program in self.programs],
            "state": self.state,
            "snapshot": self.snapshot,
            "unsolved": [asdict(geometry) for geometry in self.unsolved],
            "failures": [asdict(group) for group in self.failures],
            "profile": dict(self.profile),
            "plan": [asdict(line) for line in self.plan],
            "binaries": [asdict(line) for line in self.binaries],
            "notes": list(self.notes),
            "error": self.error or None,
            "retryable": self.retryable,
        }

    def _summary(self) -> Summary:
        if self.plan:
            title = f"TuneResult: a dry run, which would measure {count(sum(one.trials for one in self.plan), 'trial')}"
            rows = ([one.operation, one.solver, one.space, one.geometries, one.trials] for one in self.plan)
            return Summary(title, ["operation", "solver", ">configs", ">geometries", ">trials"], rows, len(self.plan))
        took = f" after {number(self.totals.wall_s)} s" if self.totals.wall_s else ""
        work = f"{self.measured:,} measured, {self.reused:,} reused, {self.compiled:,} compiled"
        notes = [self.error] if self.error else []
        if self.unsolved:
            first = self.unsolved[0]
            example = f"{first.operation} {as_text(first.geometry)}: {first.reason}"
            notes.append(f"{count(len(self.unsolved), 'geometry')} in .unsolved, such as {example}")
        if self.failures:
            commonest = max(self.failures, key=lambda group: group.count)
            failed = count(sum(group.count for group in self.failures), "failed trial")
            notes.append(f"{failed} in .failures, such as {commonest.status}: {commonest.cause}")
        if self.notes:
            notes.append(f"{count(len(self.notes), 'note')} in .notes, such as: {self.notes[0]}")
        winners = ((winner.entry, winner.geometry) for winner in self.winners)
        return entries_summary(f"TuneResult: {self.state}{took}, {work}", winners, len(self.winners), notes)


def line_to_json(line: RankLine | GlobalLine | ProgramRank | ProgramSection) -> dict[str, Any]:
    document = asdict(line)
    rates = document.pop("rates")
    return document | dict(rates)
