"""A run's counts: trials measured and reused, failures by cause, and notes for the user."""

from collections import Counter
from dataclasses import replace

from warptune.orchestrator.model.results import FailureGroup
from warptune.orchestrator.scheduling.state import Task
from warptune.tasks.core.records import cause_of, without_numbers

_MOST_CAUSES = 200


class Ledger:
    """What the scheduler and its shell have counted so far."""

    def __init__(self) -> None:
        self.measured = self.reused = 0  # trials
        self.compiled = self.cached = 0  # binaries
        self.compile_wait_s = 0.0  # that the mean rank was idle while compilers were busy
        self.cache_s = 0.0  # spent reading the binary cache
        self.by_status: Counter[str] = Counter()
        self.notes: list[str] = []
        self._groups: dict[tuple[str, ...], FailureGroup] = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add_failure(self, task: Task, status: str, detail: str) -> None:
        self.by_status[status] += 1
        device_op, solver = task.state.device_op, task.build.name
        cause = cause_of(status, detail) if len(self._groups) < _MOST_CAUSES else "other causes"
        key = (device_op.operation.name, solver, status, without_numbers(cause))
        group = self._groups.get(key) or FailureGroup(
            operation=device_op.operation.name,
            solver=solver,
            status=status,
            cause=cause,
            count=0,
            example=f"{task.state.problem.text}: {device_op.describe(task.candidate)}",
        )
        self._groups[key] = replace(group, count=group.count + 1)

    def failure_groups(self) -> tuple[FailureGroup, ...]:
        return tuple(sorted(self._groups.values(), key=lambda group: -group.count))
