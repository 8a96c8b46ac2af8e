"""The scheduler's view of a rank: the batches that it has, and what it has done so far."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from warptune.orchestrator.scheduling.state import SearchState, Task
from warptune.tasks.core.records import RankSummary
from warptune.tasks.runner.messages import GeometryFailure, Outcome, RankInfo, Report
from warptune.tasks.spec.operation import Work


class Purpose(Enum):
    """Why a batch is run."""

    SEARCH = auto()
    FINAL = auto()
    PROBE = auto()  # part of a final, to find out what killed it
    CANARY = auto()


class SuspectedFailure(NamedTuple):
    """A config's failure that may yet turn out to be the rank's."""

    task: Task
    outcome: Outcome
    final: bool


class InFlightBatch:
    """A batch that a rank has not finished."""

    def __init__(self, tasks: Sequence[Task], purpose: Purpose, gang: Sequence["Rank"] = ()) -> None:
        self.state: SearchState = tasks[0].state
        self.tasks = {task.id: task for task in tasks}  # without a result yet
        self.purpose, self.final = purpose, purpose in (Purpose.FINAL, Purpose.PROBE)
        self.gang = gang  # for a trial that takes several devices: all of their ranks, its own first
        self.suspects: Sequence[SuspectedFailure] = ()  # that this canary decides
        self.seconds = 0.0  # of the rank's time, so far

    def remove(self, task: Task) -> None:
        """Takes a task out. One that leaves a final ends it."""
        self.tasks = {} if self.final else {id: other for id, other in self.tasks.items() if other is not task}


@dataclass(eq=False)
class Rank:
    """One measuring process and its successors, on one device."""

    number: int
    info: RankInfo
    joined_at: float
    node: str = ""
    shares_cores: bool = False  # with compilers
    up: bool = True
    lent: bool = False  # to a trial that takes several devices
    batches: deque[InFlightBatch] = field(default_factory=deque)
    releases: list[int] = field(default_factory=list)  # problems whose arrays it may free
    strikes: int = 0  # deaths in a row that no config or geometry explains
    suspects: list[SuspectedFailure] = field(default_factory=list)
    refusals: dict[SearchState, GeometryFailure] = field(default_factory=dict)  # until other ranks have tried those
    false_refusals: int = 0  # in a row
    heard_at: float = 0.0  # its latest report, or when it last had no work
    left_at: float | None = None
    detail: str = ""  # why it left; empty if it was released

    trials: int = 0
    finals: int = 0
    restarts: int = 0
    sections: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    kernel_s: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    points: float = 0.0

    @property
    def busy_s(self) -> float:
        return sum(self.sections.values())

    def take_suspects(self) -> list[SuspectedFailure]:
        suspects, self.suspects = self.suspects, []
        return suspects

    def sign(self, outcome: Outcome) -> Outcome:
        """The outcome, marked as measured here."""
        return outcome._replace(rank=self.number, host=self.info.host)

    def add(self, report: Report, work: Work) -> None:
        for name, seconds in report.sections.items():
            self.sections[name] += seconds
        calls = sum(outcome.calls for outcome in report.outcomes)
        self.kernel_s += sum(outcome.kernel_s for outcome in report.outcomes)
        self.flops += calls * work.flops
        self.bytes += calls * work.bytes
        self.points += calls * work.points

    def summary(self, now: float) -> RankSummary:
        return RankSummary(
            rank=self.number,
            host=self.info.host,
            device=self.info.device.id,
            slot=self.info.slot,
            trials=self.trials,
            finals=self.finals,
            restarts=self.restarts,
            wall_s=max(self.busy_s, (now if self.left_at is None else self.left_at) - self.joined_at),
            busy_s=self.busy_s,
            kernel_s=self.kernel_s,
            flops=self.flops,
            bytes=self.bytes,
            points=self.points,
            detail=self.detail,
        )
