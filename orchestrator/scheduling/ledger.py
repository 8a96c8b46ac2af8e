"""A run's counts: trials, failures by cause, and each rank's time and work."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from warptune.orchestrator.problem import Task
from warptune.orchestrator.results import FailureGroup
from warptune.tasks.causes import cause_of, without_numbers
from warptune.tasks.messages import RankInfo, Report
from warptune.tasks.records import RankSummary
from warptune.tasks.spec import Work

_MOST_CAUSES = 200


@dataclass
class RankAccount:
    number: int
    info: RankInfo
    joined_at: float
    left_at: float | None = None
    detail: str = ""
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


class Ledger:
    def __init__(self) -> None:
        self.measured = 0
        self.reused = 0
        self.by_status: Counter[str] = Counter()
        self.notes: list[str] = []
        self._groups: dict[tuple[str, ...], FailureGroup] = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add_failure(self, task: Task, status: str, detail: str) -> None:
        self.by_status[status] += 1
        device_op = task.problem.device_op
        solver = device_op.builds[task.candidate.solver].name
        cause = cause_of(status, detail) if len(self._groups) < _MOST_CAUSES else "other causes"
        key = (device_op.operation.name, solver, status, without_numbers(cause))
        group = self._groups.get(key) or FailureGroup(
            operation=device_op.operation.name,
            solver=solver,
            status=status,
            cause=cause,
            count=0,
            example=f"{task.problem.text}: {device_op.describe(task.candidate)}",
        )
        self._groups[key] = replace(group, count=group.count + 1)

    def failure_groups(self) -> tuple[FailureGroup, ...]:
        return tuple(sorted(self._groups.values(), key=lambda group: -group.count))
