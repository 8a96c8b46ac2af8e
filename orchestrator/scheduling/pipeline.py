"""Carries a problem's candidates from the strategy, through the compilers, to stored trials."""

import itertools
from collections import deque
from collections.abc import Sized
from dataclasses import replace
from typing import NamedTuple

from warptune.orchestrator.problem import Measurement, Problem, Result, Task
from warptune.orchestrator.scheduling.commands import Command, Compile, CopyTrial, ProgramTrial
from warptune.orchestrator.scheduling.ledger import Ledger
from warptune.orchestrator.search.protocol import Candidate
from warptune.storage.history import PastTrial
from warptune.tasks.builds import Build
from warptune.tasks.errors import SpecError
from warptune.tasks.messages import Outcome
from warptune.tasks.records import Status, Trial

_LEAST_COST_S = 1e-3
_COST_UNDER_A_BUDGET = 0.1


class _Binary(NamedTuple):
    digest: str  # empty if it did not compile
    log: str


class Pipeline:
    def __init__(self, outbox: list[Command], ledger: Ledger, timeout_s: float) -> None:
        self._outbox, self._ledger, self._timeout_s = outbox, ledger, timeout_s
        self._binaries: dict[Compile, _Binary] = {}
        self.waiting: dict[Compile, list[Task]] = {}
        self._ids = itertools.count()
        self.compilers = 1
        self._compile_s: dict[Build, float] = {}

    @property
    def compile_room(self) -> int:
        """How many of a problem's candidates may be at the compilers."""
        return 2 * self.compilers + 2

    def cost_s(self, ranks: Sized, problem: Problem, candidate: Candidate | None) -> float:
        """What a trial adds to the run's time. A budget is spent in trials, so under one this counts for less."""
        solver, config = candidate or (problem.solvers[0], -1)
        build = problem.device_op.builds[solver]
        request = Compile(build, problem.defines[solver], config)
        is_free = request in self._binaries or request in self.waiting
        compile_s = 0.0 if is_free else self._compile_s.get(build, 0.0) / self.compilers
        seconds = max(_LEAST_COST_S, (problem.trial_s or 0.0) / max(1, len(ranks))) + compile_s
        return seconds if problem.budget is None else float(seconds**_COST_UNDER_A_BUDGET)

    def ask(self, problem: Problem, limit: int) -> bool:
        """Whether the strategy proposed anything."""
        if problem.budget is not None:
            limit = min(limit, problem.budget - problem.reserved - problem.spent - len(problem.pending))
        candidates = problem.device_op.strategy.ask(problem, limit) if limit > 0 else None
        problem.propose(candidates or ())
        problem.exhausted, problem.awaits_strategy = candidates is None, not candidates or len(candidates) < limit
        return bool(candidates)

    def top_up(self, problem: Problem, lookahead: int) -> None:
        """Keeps up to `lookahead` candidates on their way."""
        while True:
            while problem.proposed:
                self._admit(self.new_task(problem, problem.proposed.popleft()))
            room = min(lookahead - len(problem.pending), self.compile_room - problem.compiling)
            if problem.exhausted or room <= 0 or not self.ask(problem, room):
                return

    def new_task(self, problem: Problem, candidate: Candidate) -> Task:
        return Task(next(self._ids), problem, candidate)

    def repeat(self, task: Task) -> Task:
        return replace(task, id=next(self._ids))

    def enter_final(self, problem: Problem, candidate: Candidate) -> Task:
        """A finalist that the db knew may have no binary yet; `problem.compiling` says when all have one."""
        task = self.new_task(problem, candidate)
        self._admit(task)
        return task

    def on_compiled(self, request: Compile, digest: str, log: str, seconds: float) -> list[Problem]:
        """The problems that this moves on."""
        binary = self._binaries[request] = _Binary(digest, log)
        self._compile_s[request.build] = (seconds + 3 * self._compile_s.get(request.build, seconds)) / 4
        tasks = self.waiting.pop(request, [])
        for task in tasks:
            task.problem.compiling -= 1
            if self.is_wanted(task):
                self._built(task, binary)
        return [task.problem for task in tasks]

    def is_wanted(self, task: Task) -> bool:
        return task.problem.pending.get(task.candidate) is task

    def record(self, task: Task, measurement: Measurement) -> None:
        """A search trial's result, which its duplicates share."""
        problem = task.problem
        self._ledger.measured += 1
        self._store(task, measurement)
        if problem.primaries.pop(task.executable, None):
            problem.known[task.executable] = measurement
        for duplicate in task.duplicates:
            self._copy(duplicate, measurement)

    def overturn(self, task: Task, measurement: Measurement) -> None:
        """A finalist has failed after all, and with it every config of the same executable."""
        problem = task.problem
        executable = task.executable = problem.results[task.candidate].executable
        self._store(task, measurement)
        for candidate, result in list(problem.results.items()):
            if result.executable == executable and candidate != task.candidate:
                self._store(Task(0, problem, candidate, executable=executable), measurement, copied=True)

    def drop_optional(self, problem: Problem) -> None:
        """Ends the search early. What ranks already have still comes back."""
        queued = [*problem.ready, *(task for task in problem.pending.values() if task and not task.executable)]
        for task in queued:
            if not any(problem.is_required(one.candidate) for one in (task, *task.duplicates)):
                problem.cut_short = True
                problem.primaries.pop(task.executable, None)
                for one in (task, *task.duplicates):
                    del problem.pending[one.candidate]
        problem.ready = deque(filter(self.is_wanted, problem.ready))
        problem.cut_short |= not problem.exhausted
        problem.paused = problem.parked = problem.yields_to_finals = False
        problem.is_closing, problem.reserved = True, 0
        problem.exhausted = True

    def _admit(self, task: Task) -> None:
        problem, (solver, config) = task.problem, task.candidate
        problem.pending[task.candidate] = task
        build = problem.device_op.builds[solver]
        try:
            task.launches, task.width = build.launches(problem.g, config), build.width(problem.g, config)
            task.workspace = build.workspace_bytes(problem.g, config)
        except SpecError as error:
            return self._refuse(task, Status.LAUNCH_ERROR, str(error))
        if not build.is_compiled:
            return self._built(task, None)
        request = Compile(build, problem.defines[solver], config)
        if binary := self._binaries.get(request):
            return self._built(task, binary)
        if request not in self.waiting:
            self.waiting[request] = []
            self._outbox.append(request)
        self.waiting[request].append(task)
        problem.compiling += 1

    def _built(self, task: Task, binary: _Binary | None) -> None:
        problem = task.problem
        if binary and not binary.digest:
            return self._refuse(task, Status.COMPILE_ERROR, binary.log)
        build = problem.device_op.builds[task.candidate.solver]
        task.binary = binary.digest if binary else ""
        task.executable = build.executable(task.candidate.config, task.binary, task.launches, task.workspace)
        if task.candidate in problem.results:  # a finalist
            del problem.pending[task.candidate]
        elif known := problem.known.get(task.executable):
            self._copy(task, known)
        elif primary := problem.primaries.get(task.executable):
            primary.duplicates.append(task)
        else:
            if binary:
                problem.primaries[task.executable] = task
            # The defaults go first, so that there is a leader to race against.
            (problem.ready.appendleft if problem.is_required(task.candidate) else problem.ready.append)(task)

    def _refuse(self, task: Task, status: Status, detail: str) -> None:
        problem, measurement = task.problem, Measurement(Outcome(task.id, status, detail=detail))
        build = problem.device_op.builds[task.candidate.solver]
        if task.candidate in problem.results:
            self.overturn(task, measurement)
        elif (build.name, build.space.key(task.candidate.config)) in problem.refused_before:
            self._copy(task, measurement)
        else:
            self.record(task, measurement)

    def _copy(self, task: Task, known: Measurement | PastTrial) -> None:
        self._ledger.reused += 1
        if isinstance(known, Measurement):
            return self._store(task, known, copied=True)
        device_op = task.problem.device_op
        assert device_op.history is not None
        build = device_op.builds[task.candidate.solver]
        names = {"solver": build.name, "build": build.id, "config": build.space.key(task.candidate.config)}
        self._outbox.append(
            CopyTrial(device_op.history, known.row, names | {"toolchain": build.toolchain, "copied": True})
        )
        task.problem.accept(task.candidate, Result(known.status, known.time_us, task.executable, known.energy_uj))

    def _store(self, task: Task, measurement: Measurement, copied: bool = False) -> None:
        problem, device_op, outcome = task.problem, task.problem.device_op, measurement.outcome
        build = device_op.builds[task.candidate.solver]
        trial = Trial(
            operation=device_op.operation.name,
            device=device_op.record.device,
            geometry=problem.key,
            solver=build.name,
            build=build.id,
            config=build.space.key(task.candidate.config),
            cache=device_op.record.cache,
            objective=device_op.record.objective,
            status=outcome.status,
            time_us=outcome.time_us,
            energy_uj=outcome.energy_uj,
            samples_us=outcome.samples_us,
            detail=outcome.detail,
            rank=measurement.rank,
            host=measurement.host,
            toolchain=build.toolchain,
            executable=task.executable,
            copied=copied,
            timeout_s=self._timeout_s if outcome.status == Status.TIMEOUT else None,
            clock_mhz=outcome.clock_mhz,
            temperature_c=outcome.temperature_c,
            throttle=outcome.throttle,
        )
        self._outbox.append(ProgramTrial(trial, outcome.sections) if outcome.sections else trial)
        problem.accept(task.candidate, Result(outcome.status, outcome.time_us, task.executable, outcome.energy_uj))
        if outcome.time_us is None:
            self._ledger.add_failure(task, outcome.status, outcome.detail)
