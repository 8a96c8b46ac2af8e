"""The work of --compile-only: fills the binary cache, and finds the configs that a run could not even start."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.model.results import BinaryLine, FailureGroup, Unsolved
from warptune.orchestrator.monitoring.monitor import ProgressMonitor
from warptune.orchestrator.planning import dry_run
from warptune.orchestrator.scheduling.commands import Compile
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.builder.builds import Build
from warptune.tasks.builder.compile import Kernels, Resources, compiler_for, kernels_in, launch_refusal, resources_of
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.records import Status, cause_of, without_numbers
from warptune.tasks.core.values import as_text

if TYPE_CHECKING:
    from warptune.orchestrator.cluster.driver import Driver


class _Finding(NamedTuple):
    status: Status
    detail: str = ""
    resources: Resources = Resources()


class Precompiler:
    """Compiles and judges every binary of a run. Once `stop` is set it ends early, and reports on those it had."""

    def __init__(self, scheduler: Scheduler, monitor: ProgressMonitor, stop: threading.Event) -> None:
        self._ledger, self._monitor, self._stop = scheduler.ledger, monitor, stop
        self._users: defaultdict[Compile, list[Problem]] = defaultdict(list)
        for state in scheduler.states.values():
            for request in () if stop.is_set() else dry_run.compile_requests(state):
                self._users[request].append(state.problem)
        self._is_listed = not stop.is_set()
        for device in dict.fromkeys(request.build.device for request in self._users):
            if compiler_for(device.kind).has_unknown_limits(device):
                self._ledger.note(f"launches were not checked for {device.arch}, whose limits warptune does not know.")
        self._findings: dict[Compile, dict[_Finding, list[Problem]]] = {}
        self.missing: list[tuple[Compile, CompileJob]] = []
        self._binaries = 0

    @property
    def is_finished(self) -> bool:
        return self._is_listed and len(self._findings) == len(self._users)

    def read_cache(self, cache: BinaryCache, retry_refusals: bool) -> None:
        is_cached: dict[str, bool] = {}  # by key: two solvers may need one binary
        # Defaults go first, so that a run which --time ends has tried every solver.
        for request in sorted(self._users, key=lambda request: request.config != request.build.default):
            if self._stop.is_set():
                break
            job = request.build.compile_job(request.defines, request.config)
            if hit := cache.get(key := job.key(), retry_refusals):
                self._judge(request, hit.binary is not None, hit.log, kernels_in(job, hit.binary))
            else:
                self.missing.append((request, job))
            is_cached[key] = request in self._findings
        self._binaries, self._ledger.cached = len(is_cached), sum(is_cached.values())

    def compile_missing(self, driver: "Driver") -> None:
        for request, job in self.missing:
            driver.binaries.request(job, partial(self._on_compiled, request))
        while driver.binaries.is_busy and not self._stop.is_set():
            driver.serve()
            self._monitor.report("compiling", binaries=self._binaries)

    def lines(self) -> Iterator[BinaryLine]:
        for request, finding, problems in self._found():
            yield BinaryLine(
                operation=problems[0].device_op.record.name,
                device=request.build.device.id,
                solver=request.build.name,
                config=dict(request.build.space.config(request.config)),
                geometry=dict(problems[0].geometry),
                geometries=len(problems),
                status=finding.status,
                detail=finding.detail,
                **finding.resources._asdict(),
            )

    def failures(self) -> Iterator[FailureGroup]:
        groups = defaultdict(list)
        for request, (status, detail, _), problems in self._found():
            if status != Status.OK:
                cause = cause_of(status, detail)
                groups[request.build, status, without_numbers(cause)].append((request.config, cause, problems))
        for (build, status, _), members in groups.items():
            config, cause, (problem, *_) = members[0]
            yield FailureGroup(
                operation=problem.device_op.record.name,
                solver=build.name,
                status=status,
                cause=cause,
                count=sum(len(problems) for _, _, problems in members),
                example=f"{problem.text}: {build.name} {as_text(build.space.config(config))}".strip(),
                device=build.device.id,
                configs=tuple(dict(build.space.config(one)) for one in dict.fromkeys(one for one, _, _ in members)),
            )

    def unsolved(self) -> Iterator[Unsolved]:
        """Each geometry and solver of which every config has been judged, and has failed."""
        listed = Counter((problem, request.build) for request, problems in self._users.items() for problem in problems)
        failed: defaultdict[tuple[Problem, Build], Counter[Status]] = defaultdict(Counter)
        for request, finding, problems in self._found():
            for problem in problems if finding.status != Status.OK else ():
                failed[problem, request.build][finding.status] += 1
        for (problem, build), statuses in failed.items():
            if statuses.total() == listed[problem, build]:
                counts = ", ".join(f"{number:,} {status}" for status, number in sorted(statuses.items()))
                yield Unsolved(
                    operation=problem.device_op.record.name,
                    device=build.device.id,
                    geometry=dict(problem.geometry),
                    reason=f"solver {build.name} has no usable config ({counts})",
                    solver=build.name,
                )

    def _found(self) -> Iterator[tuple[Compile, _Finding, list[Problem]]]:
        """The findings in the order of listing, so that a report does not depend on what was cached."""
        return ((request, *found) for request in self._users for found in self._findings.get(request, {}).items())

    def _on_compiled(self, request: Compile, digest: str, log: str, _seconds: float, kernels: Kernels) -> None:
        self._judge(request, bool(digest), log, kernels)

    def _judge(self, request: Compile, compiles: bool, log: str, kernels: Kernels) -> None:
        findings = self._findings[request] = defaultdict(list)
        for problem in self._users[request]:
            finding = _launch(request, problem, kernels) if compiles else _Finding(Status.COMPILE_ERROR, log)
            findings[finding].append(problem)


def _launch(request: Compile, problem: Problem, kernels: Kernels) -> _Finding:
    build, _, config = request
    try:
        launches = build.launches(problem.g, config)
        build.width(problem.g, config)
        build.workspace_bytes(problem.g, config)
    except SpecError as error:
        return _Finding(Status.LAUNCH_ERROR, str(error))
    refusal = launch_refusal(build.device, kernels, launches)
    return _Finding(Status.LAUNCH_ERROR if refusal else Status.OK, refusal, resources_of(kernels, launches))
