"""What the driver sends to a rank, and what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

from warptune.tasks.core.devices import Device
from warptune.tasks.core.records import Section
from warptune.tasks.core.values import Scalar, Value
from warptune.tasks.spec.solvers import Launch

# Replacing a rank costs about this much, so stopping a slow config sooner would save nothing.
RESTART_COST_S = 2.0
TOO_SLOW_FACTOR = 1000
CHARGED = "charged for new inputs"  # how the detail of such an outcome starts
FIRST_CALL_S = 60.0  # besides the timeout, for a Python solver on a GPU: CuPy and PyTorch compile or search in it


@dataclass(frozen=True, slots=True, kw_only=True)
class RunnerSettings:
    """The options of a run that reach its ranks, each under its name in `Options`."""

    timeout_s: float
    cold: bool = False
    cooldown_s: float = 0.0
    solvers: tuple[str, ...] = ()  # the names of those that were chosen; none for all
    max_error: float | None = None  # with it, every trial's error is measured, and not only a finalist's

    @classmethod
    def of(cls, options: object) -> Self:
        return cls(**{one.name: getattr(options, one.name) for one in fields(cls)})


@dataclass(frozen=True, slots=True, kw_only=True)
class RankInfo:
    """What a rank found when it started."""

    device: Device
    host: str
    slot: str
    capacity_bytes: int


class DeviceSlot(NamedTuple):
    """A device that one rank of an outside program gets."""

    host: str
    gpu: str = ""
    cpus: tuple[int, ...] = ()


class Job(NamedTuple):
    """One config for a rank to check and time."""

    id: int
    solver: str
    config: Mapping[str, Value]
    binary: str  # its hash; empty for a Python solver
    launches: tuple[Launch, ...]
    baseline: bool  # a default: its time is wanted however slow it is
    workspace: int | None = None  # bytes, if the solver takes one


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """Jobs of one geometry: trials of its search, or the contestants of its final."""

    problem: int
    operation: str
    geometry: Mapping[str, Scalar]
    jobs: tuple[Job, ...]
    leader_us: float | None = None
    final: bool = False
    incumbents: tuple[int, ...] = ()  # of a final: the jobs that stay in a tie, the strongest claim first
    with_energy: bool = False
    report_every_s: float = 0.1  # a crash loses what has not been reported, and each report costs the driver a call
    release: tuple[int, ...] = ()  # problems whose arrays are no longer needed
    gang: tuple[DeviceSlot, ...] = ()  # for jobs that take several devices; the rank's own is the first


class Outcome(NamedTuple):
    """A rank's answer to a `Job`. The scheduler makes it a `Trial` or a `Contestant`."""

    job: int
    status: str
    time_us: float | None = None
    samples_us: tuple[float, ...] = ()
    detail: str = ""
    calls: int = 0  # timed ones
    kernel_s: float = 0.0
    clock_mhz: int | None = None
    temperature_c: int | None = None
    throttle: str = ""
    sections: tuple[Section, ...] = ()  # of an outside program, for each of its ranks
    energy_uj: float | None = None
    samples_uj: tuple[float, ...] = ()
    error: float | None = None
    error_eps: float | None = None
    reference_fault: str = ""
    rank: int | None = None  # filled in by the scheduler; None if it never reached one
    host: str = ""


@dataclass(frozen=True, slots=True)
class GeometryFailure:
    """Why no config can be measured on a geometry."""

    reason: str
    bad_spec: bool = False
    bad_machine: bool = False  # the rank can measure no other geometry either


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """One chunk of a batch's results. A final's outcomes all come in its last one."""

    outcomes: tuple[Outcome, ...] = ()
    last: bool = False
    failure: GeometryFailure | None = None
    lost_dataset: int | None = None  # its seed: it went with its node, and must be made again
    sections: Mapping[str, float] = field(default_factory=dict)  # seconds since the previous report
    warnings: tuple[str, ...] = ()  # about the rank
    notes: tuple[str, ...] = ()  # about the geometry's check
    leaked_bytes: int = 0  # in a batch's last, if the process should be replaced for them


@dataclass(frozen=True, slots=True, kw_only=True)
class PostMortem:
    """What a dead rank was doing, read by its successor on the same node."""

    job: int | None = None  # None between jobs
    problem: int | None = None  # None between batches
    first: bool = False  # no other config had run in that process
    status: str = ""
    detail: str = ""
    doubtful: bool = False  # the machine itself seems to have stalled
