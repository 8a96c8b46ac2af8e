"""What a run stores: one record type per table of the perf-db.

A `geometry` or `config` of type `str` is a key (see `values.as_key`), and a `device` is `Device.id`.
`run` and `seq` are a row's id. The writer assigns them; records read from a perf-db have them.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from warptune.tasks.core.fields import Field
from warptune.tasks.core.values import Scalar, Value, as_text

# The `detail` of such a trial. Perf-dbs hold it, so it must not change.
HOST_BOUND = "host-bound: this time includes Python's work or waits on the host, so the GPU's own may be much shorter"
_ERROR = re.compile(r"\berror\b|undefined")
_NUMBER = re.compile(r"0x[0-9a-f]+|[0-9]+")
_LONGEST_CAUSE = 300

# Two reasons in a `throttle`, which must not change either. The second is for a rank with no core of its own.
SHARED_CORE = "another program on its core"
SHARED_WITH_COMPILERS = "this run's compilers or another program on its cores"


class Status(StrEnum):
    """How a trial ended. Records hold it as `str`, since readers accept ones that they do not know."""

    OK = "ok"
    COMPILE_ERROR = "compile_error"
    LAUNCH_ERROR = "launch_error"
    OUT_OF_MEMORY = "out_of_memory"
    WRONG_RESULT = "wrong_result"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    TOO_SLOW = "too_slow"


class CacheMode(StrEnum):
    """The state of the hardware caches when a sample starts."""

    WARM = "warm"
    COLD = "cold"


class Objective(StrEnum):
    """What a run minimises. Times, and the speed-ups that follow from them, are recorded under either."""

    TIME = "time"
    ENERGY = "energy"


def score(time_us: float, energy_uj: float | None) -> float:
    """The figure by which configs are ranked: their energy if that was the objective, and otherwise their time."""
    return time_us if energy_uj is None else energy_uj


class Mark(StrEnum):
    """A reason to doubt an entry's time or its result."""

    IMPOSSIBLE_RATE = "impossible_rate"
    SHARED_CORE = "shared_core"
    THROTTLED = "throttled"
    INEXACT = "inexact"
    BAD_REFERENCE = "bad_reference"
    AGREEMENT = "agreement"


class RunState(StrEnum):
    """How far a run got."""

    STARTED = "started"
    FINISHED = "finished"
    PARTIAL = "partial"  # `--time` ran out
    INTERRUPTED = "interrupted"
    FAILED = "failed"


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """One config of one solver, measured on one geometry and device."""

    operation: str
    device: str
    geometry: str
    solver: str
    build: str
    config: str
    cache: str = CacheMode.WARM
    status: str
    time_us: float | None = None  # None unless ok
    samples_us: tuple[float, ...] = ()
    detail: str = ""  # the compiler's log, the first mismatch, the signal
    rank: int | None = None  # None if it never reached one
    host: str = ""
    toolchain: str = ""
    executable: str = ""  # hash of binary, launch, inputs and reference: equal ones measure the same
    copied: bool = False  # taken from a trial with the same executable, not measured
    timeout_s: float | None = None  # on a timeout, the limit that it passed
    clock_mhz: int | None = None
    temperature_c: int | None = None
    throttle: str = ""  # reasons that lasted through the repeats, joined by commas
    checked: bool = True  # false for another tool's result, and where the reference proves nothing
    objective: str = Objective.TIME
    energy_uj: float | None = None  # of one call; None unless ok and tuned for energy
    registers: int | None = None  # per thread. This and the next two: of a GPU binary, the most over its launches
    spill_bytes: int | None = None  # a thread's local memory
    shared_bytes: int | None = None  # per block, static and dynamic
    error: float | None = None  # as a contestant's; measured only under --max-error
    recipe: str = ""  # JSON: how to build it, and whether that holds for `any_geometry`. Empty for most solvers
    run: str = ""
    seq: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Contestant:
    """One config in a final, with its paired samples."""

    solver: str
    build: str
    config: str
    executable: str = ""
    time_us: float
    samples_us: tuple[float, ...] = ()
    # The winner's speed-up over this contestant, and its 95% confidence interval.
    speedup: float = 1.0
    speedup_low: float = 1.0
    speedup_high: float = 1.0
    tied: bool = False  # with the winner, by the objective; false for the winner itself
    energy_uj: float | None = None
    samples_uj: tuple[float, ...] = ()
    error: float | None = None  # the largest relative one; None under an operation's own `check`
    error_eps: float | None = None  # the same in epsilons of the outputs' dtypes


@dataclass(frozen=True, slots=True, kw_only=True)
class Final:
    """The leaders, the default and the previous winner, re-timed in alternation on one rank."""

    operation: str
    device: str
    geometry: str
    cache: str = CacheMode.WARM
    contestants: tuple[Contestant, ...]
    winner: int  # index into `contestants`
    default: int | None = None  # index into `contestants`; None if the default config does not work
    noise: float = 0.0  # relative spread of the winner's samples, by the objective
    flops: float = 0.0  # this and the next two: of one call, by the operation's `work`
    bytes: float = 0.0
    points: float = 0.0
    supersedes: tuple[str, ...] = ()  # `id`s of the finals that stood when this one was held
    search: str = ""  # `hash:trials` of the search that it closed, if that ran to its end
    rank: int | None = None
    host: str = ""
    checked: bool = True  # false for another tool's winner
    objective: str = Objective.TIME
    reference_fault: str = ""  # why agreeing with the reference proved nothing, if it did not
    max_error: float | None = None  # that its run allowed
    throttle: str = ""  # the reasons of all its contestants, as a trial has them
    weight: float = 1.0  # of its geometry among the run's shapes
    valid_configs: int = 0  # about how many its geometry has, over all solvers; 0 if its run did not count them all
    run: str = ""
    seq: int = 0

    @property
    def id(self) -> str:
        return f"{self.run}:{self.seq}"


@dataclass(frozen=True, slots=True, kw_only=True)
class OperationRecord:
    """What a run knew of one operation on one device, so that selection needs no spec."""

    name: str
    device: str
    cache: str = CacheMode.WARM
    objective: str = Objective.TIME
    fields: Mapping[str, Field]
    solvers: tuple[str, ...]  # all in the spec; one that is not listed has been removed
    builds: Mapping[str, str]  # by solver; a listed solver with no build here keeps its last known one
    default_solver: str
    default_config: Mapping[str, Value]
    parameters: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by solver, in the spec's order
    conditional: tuple[str, ...] = ()  # the solvers that have `applies`, which only the spec can evaluate
    has_recipes: bool = False  # whether any solver's trials have a `recipe`
    listed: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the keys of `configs`, by solver that has them
    kernel: str = ""  # of a recorded operation: the id by which a running program's kernel finds its results
    by_agreement: bool = False  # whether results are checked against other configs', for lack of a reference
    imported: bool = False  # from another tool's file: it adds solvers, and removes none


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """The record that a run writes when it starts and, unless it is killed, when it ends."""

    state: str
    at_us: int = 0  # since 1970. The writer sets it, later than every record that the db holds
    host: str = ""
    version: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)  # JSON
    operations: tuple[OperationRecord, ...] = ()  # in the record that starts the run
    totals: Mapping[str, Any] = field(default_factory=dict)  # JSON: the global line, in the record that ends it
    run: str = ""
    seq: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class RankSummary:
    """What one rank did in a run. The work is that of every kernel call that it timed."""

    rank: int
    host: str
    device: str
    slot: str = ""  # which GPU, or which cores
    trials: int = 0
    finals: int = 0
    restarts: int = 0
    wall_s: float = 0.0
    busy_s: float = 0.0
    kernel_s: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    points: float = 0.0
    detail: str = ""  # why it left the run early, if it did
    run: str = ""
    seq: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Section:
    """A named part of a rank's time: of its run, such as `check`, or of one trial of an outside program."""

    rank: int
    name: str
    seconds: float
    start_s: float | None = None  # since its run started, for one unbroken span; None for a total
    trial: str = ""  # that trial's row id; `rank` is then the program's own
    host: str = ""
    flops: float = 0.0
    bytes: float = 0.0
    points: float = 0.0
    shape: tuple[int, ...] = ()  # of the rank's part of the problem
    run: str = ""
    seq: int = 0


Record = Run | Trial | Final | RankSummary | Section


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """The selected config for one geometry and device."""

    operation: str
    device: str
    geometry: dict[str, Scalar]
    solver: str
    build: str  # an id that changes when the solver's results go stale
    config: dict[str, Value]
    time_us: float  # of one call
    default_time_us: float | None  # None if the default config does not work
    noise: float  # the relative spread of its samples
    confirmed: bool  # false if it stands in for its final's winner, or is another tool's
    cache: str = CacheMode.WARM  # "warm" or "cold"
    speedup_interval: tuple[float, float] | None = None  # over the default, at 95%
    ties: int = 0  # contestants that the final could not tell from this one
    checked: bool = True  # false for another tool's result, and where the reference proves nothing
    objective: str = Objective.TIME  # "time" or "energy"
    energy_uj: float | None = None  # of one call, if that is the objective
    default_energy_uj: float | None = None  # the default config's, if energy is the objective
    error: float | None = None  # the largest relative one, against the reference
    marks: dict[str, str] = field(default_factory=dict)  # reasons to doubt it, each with an explanation
    recipe: dict[str, Any] | None = None  # how to build it. Only in a published file, and only for some solvers

    @property
    def score(self) -> float:
        """The figure by which it won: its energy if that was the objective, and otherwise its time."""
        return score(self.time_us, self.energy_uj)

    @property
    def mark_texts(self) -> list[str]:
        return [f"{mark.replace('_', ' ')}: {why}" for mark, why in self.marks.items()]

    def __repr__(self) -> str:
        names = ("operation", "device", "geometry", "solver", "config", "time_us", "confirmed")
        return f"Entry({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _repr_html_(self) -> str:
        from warptune.tasks.core.display import entries_summary  # which imports this module

        return entries_summary("Entry", [(self, as_text(self.geometry))], 1).html()

    def to_json(self) -> dict[str, Any]:
        """The entry as a published file and `--json` have it."""
        document = {name: getattr(self, name) for name in self.__dataclass_fields__}
        if self.recipe is None:
            del document["recipe"]
        interval = self.speedup_interval and list(self.speedup_interval)
        return document | {"geometry": dict(self.geometry), "config": dict(self.config), "speedup_interval": interval}


def cause_of(status: str, detail: str) -> str:
    """The part of a trial's detail that says what went wrong."""
    lines = detail.strip().splitlines() or [""]
    if status == Status.WRONG_RESULT:
        return lines[0].partition(": ")[0][:_LONGEST_CAUSE]
    errors = (line for line in lines if status == Status.COMPILE_ERROR and _ERROR.search(line))
    return next(errors, lines[0]).strip()[:_LONGEST_CAUSE]


def without_numbers(cause: str) -> str:
    """A cause without its sizes, indices and addresses, by which failures are grouped."""
    return _NUMBER.sub("", cause)
