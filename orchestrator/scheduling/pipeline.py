"""Carries a problem's candidates from the strategy, through the compilers, to stored trials, and counts them."""

import itertools
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.model.results import FailureGroup
from warptune.orchestrator.scheduling.commands import Compile, CopyTrial, ProgramTrial, SchedulerCommand
from warptune.orchestrator.scheduling.state import Phase, SearchState, Task
from warptune.orchestrator.search.protocol import Candidate
from warptune.storage.queries.history import PastTrial
from warptune.tasks.builder.builds import Build
from warptune.tasks.builder.compile import Kernels, launch_refusal, resources_of
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.records import Status, Trial, cause_of, without_numbers
from warptune.tasks.runner.messages import Outcome

_MOST_CAUSES = 200


class Ledger:
    """What the scheduler and its shell have counted so far."""

    def __init__(self) -> None:
        self.measured = self.reused = 0  # trials
        self.compiled = self.cached = 0  # binaries
        self.compile_wait_s = 0.0  # that the mean rank was idle while compilers were busy
        self.cache_s = 0.0  # spent reading the binary cache
        self.nodes = self.nodes_in_use = 0  # of a joined cluster
        self.waiting_for = ""  # what the run lacks, while it queues
        self.by_status: Counter[str] = Counter()
        self.notes: list[str] = []
        self._noted: set[tuple[str, str]] = set()
        self._groups: dict[tuple[str, ...], FailureGroup] = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_once(self, problem: Problem, text: str) -> None:
        """Notes what may hold for many geometries of an operation, with the first of them."""
        if (key := (problem.device_op.operation.name, text)) not in self._noted:
            self._noted.add(key)
            self.note(f"{key[0]} {problem.text}".rstrip() + f": {text}")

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


class _Binary(NamedTuple):
    digest: str  # empty if it did not compile
    log: str
    kernels: Kernels


class Pipeline:
    """Compiles each binary once, measures each executable once, and stores a trial for every candidate."""

    def __init__(self, outbox: list[SchedulerCommand], ledger: Ledger, timeout_s: float) -> None:
        self._outbox, self._ledger, self._timeout_s = outbox, ledger, timeout_s
        self._binaries: dict[Compile, _Binary] = {}
        self.waiting: dict[Compile, list[Task]] = {}
        self._ids = itertools.count()
        self.compilers = 1
        self._compile_s: dict[Build, float] = {}  # a moving average

    @property
    def compile_room(self) -> int:
        """How many of a problem's candidates may be at the compilers."""
        return 2 * self.compilers + 2

    def compile_cost_s(self, request: Compile) -> float:
        """What a binary adds to the run's time: nothing if it exists or is on its way."""
        is_free = request in self._binaries or request in self.waiting
        return 0.0 if is_free else self._compile_s.get(request.build, 0.0) / self.compilers

    def top_up(self, state: SearchState, lookahead: int) -> None:
        """Keeps up to `lookahead` candidates on their way."""
        while True:
            while candidate := state.next_proposed():
                self.start(state, candidate)
            room = min(lookahead - len(state.pending), self.compile_room - state.compiling)
            if state.phase != Phase.SEARCHING or room <= 0 or not state.ask(room):
                return

    def start(self, state: SearchState, candidate: Candidate) -> Task:
        """Makes the task of a proposal or a finalist, and has it compiled if need be."""
        task, g = Task(next(self._ids), state, candidate), state.problem.g
        build, (solver, config) = task.build, candidate
        state.track(task)
        try:
            task.launches, task.width = build.launches(g, config), build.width(g, config)
            task.workspace = build.workspace_bytes(g, config)
        except SpecError as error:
            self._refuse(task, Status.LAUNCH_ERROR, str(error))
            return task
        request = Compile(build, state.problem.defines[solver], config)
        if not build.is_compiled or request in self._binaries:
            self._built(task, self._binaries.get(request))
            return task
        if request not in self.waiting:
            self._outbox.append(request)
        self.waiting.setdefault(request, []).append(task)
        state.count_compiling(+1)
        return task

    def repeat(self, task: Task) -> Task:
        return replace(task, id=next(self._ids))

    def on_compiled(
        self, request: Compile, digest: str, log: str, seconds: float, kernels: Kernels
    ) -> list[SearchState]:
        """Moves on the tasks that waited for a binary, and returns their problems."""
        binary = self._binaries[request] = _Binary(digest, log, kernels)
        self._compile_s[request.build] = (seconds + 3 * self._compile_s.get(request.build, seconds)) / 4
        tasks = self.waiting.pop(request, [])
        for task in tasks:
            task.state.count_compiling(-1)
            if task.state.is_wanted(task):
                self._built(task, binary)
        return [task.state for task in tasks]

    def record(self, task: Task, outcome: Outcome) -> None:
        """Stores a search trial's result, for its duplicates too."""
        self._ledger.measured += 1
        task.state.learn_spills(task, outcome)
        self._store(task, outcome)
        task.state.share(task, outcome)
        for duplicate in task.duplicates:
            self._copy(duplicate, outcome)

    def overturn(self, task: Task, outcome: Outcome) -> None:
        """Stores a finalist's failure or charge, for every config of the same executable."""
        state = task.state
        state.has_overturned = True
        executable = task.executable = state.results[task.candidate].executable
        self._store(task, outcome)
        for candidate, result in list(state.results.items()):
            if result.executable == executable and candidate != task.candidate:
                self._store(
                    Task(0, state, candidate, executable=executable, resources=task.resources), outcome, copied=True
                )

    def _built(self, task: Task, binary: _Binary | None) -> None:
        if binary and not binary.digest:
            return self._refuse(task, Status.COMPILE_ERROR, binary.log)
        if binary:
            task.binary, task.resources = binary.digest, resources_of(binary.kernels, task.launches)
            if why := launch_refusal(task.build.device, binary.kernels, task.launches):
                return self._refuse(task, Status.LAUNCH_ERROR, why)
        task.executable = task.build.executable(task.candidate.config, task.binary, task.launches, task.workspace)
        if task.state.drop_if_hopeless(task):
            self._ledger.note(
                f"{task.state.device_op.record.name}: some configs of {task.build.name} were not measured, since they "
                "spill more registers than others that were slow. --effort thorough does not drop any."
            )
        elif known := task.state.enqueue(task):
            self._copy(task, known)

    def _refuse(self, task: Task, status: Status, detail: str) -> None:
        outcome = Outcome(task.id, status, detail=detail)
        if task.candidate in task.state.results:
            self.overturn(task, outcome)
        elif (task.build.name, task.config_key) in task.state.past.refused:
            self._copy(task, outcome)
        else:
            self.record(task, outcome)

    def _copy(self, task: Task, known: Outcome | PastTrial) -> None:
        self._ledger.reused += 1
        if isinstance(known, Outcome):
            return self._store(task, known, copied=True)
        build, history = task.build, task.state.plan.history
        assert history is not None
        names = {"solver": build.name, "build": build.id, "config": task.config_key, "toolchain": build.toolchain}
        names["recipe"] = build.recipe(task.state.problem.g, task.candidate.config)
        self._outbox.append(CopyTrial(history, known.row, names | task.resources._asdict() | {"copied": True}))
        task.state.accept(task.candidate, known)

    def _store(self, task: Task, outcome: Outcome, copied: bool = False) -> None:
        record, build = task.state.device_op.record, task.build
        trial = Trial(
            operation=record.name,
            device=record.device,
            geometry=task.state.problem.key,
            solver=build.name,
            build=build.id,
            config=task.config_key,
            cache=record.cache,
            objective=record.objective,
            status=outcome.status,
            time_us=outcome.time_us,
            energy_uj=outcome.energy_uj,
            samples_us=outcome.samples_us,
            detail=outcome.detail,
            rank=outcome.rank,
            host=outcome.host,
            toolchain=build.toolchain,
            executable=task.executable,
            recipe=build.recipe(task.state.problem.g, task.candidate.config),
            copied=copied,
            timeout_s=self._timeout_s if outcome.status == Status.TIMEOUT else None,
            clock_mhz=outcome.clock_mhz,
            temperature_c=outcome.temperature_c,
            throttle=outcome.throttle,
            checked=not outcome.reference_fault,
            error=outcome.error,
            **task.resources._asdict(),
        )
        self._outbox.append(ProgramTrial(trial, outcome.sections) if outcome.sections else trial)
        task.state.accept(task.candidate, trial)
        if task.state.is_inexact(trial):
            self._ledger.note(
                f"--max-error refuses some configs of {record.name}'s solver {build.name}. "
                "`show --trials` gives their errors."
            )
        if outcome.time_us is None:
            self._ledger.add_failure(task, outcome.status, outcome.detail)
