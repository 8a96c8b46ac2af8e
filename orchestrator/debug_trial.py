"""One trial in this very process, with no Ray, cache, deadline or perf-db: for a debugger or a profiler."""

import math
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from warptune.orchestrator.model.options import Options
from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.planning import hardware
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.planning.preflight import needs_host_reference, preflight
from warptune.orchestrator.planning.witnesses import compile_witnesses
from warptune.orchestrator.planning.workload import Workload
from warptune.storage.shapes.configs import value_named
from warptune.tasks.builder.builds import Build
from warptune.tasks.builder.compile import compile_once, kernels_in, launch_refusal
from warptune.tasks.builder.python import PythonBuilder
from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.errors import OptionError, SetupError, SpecError, suggest
from warptune.tasks.core.host import scratch_folder
from warptune.tasks.core.platform import all_kinds, ray_environment
from warptune.tasks.core.records import Status
from warptune.tasks.core.values import as_text
from warptune.tasks.runner.device.backend import CorruptedError
from warptune.tasks.runner.messages import Batch, DeviceSlot, Job, Outcome, Report, RunnerSettings
from warptune.tasks.runner.runner import Runner
from warptune.tasks.runner.watchdog import Watchdog
from warptune.tasks.spec.dataset import Dataset, make_dataset
from warptune.tasks.spec.solvers import Solver


@dataclass(frozen=True, slots=True)
class DebugTrial:
    """One config of one problem, to compile and measure here."""

    problem: Problem
    build: Build
    config: int
    options: Options

    def compile(self) -> Compiled:
        operation = self.problem.device_op.operation
        python = PythonBuilder({operation.name: operation}, _dumps)
        return compile_once(self._job(), python) if self.build.is_compiled else Compiled(b"")

    def measure(self, binary: bytes, note: Callable[[str], None]) -> Outcome:
        """Checks and times the config as a rank would."""
        build, g, device_op = self.build, self.problem.g, self.problem.device_op
        launches, workspace = build.launches(g, self.config), build.workspace_bytes(g, self.config)
        kernels = kernels_in(self._job(), binary) if build.is_compiled else {}
        if why := launch_refusal(build.device, kernels, launches):
            return Outcome(0, Status.LAUNCH_ERROR, detail=why)
        job = Job(0, build.name, build.space.config(self.config), "binary", launches, True, workspace)
        batch = Batch(problem=0, operation=device_op.operation.name, geometry=vars(g), jobs=(job,), gang=self._gang())
        settings = replace(RunnerSettings.of(self.options), max_error=math.inf)
        witnesses = compile_witnesses(self.problem) if device_op.operation.is_checked_by_agreement else ()

        def fetch(seed: int) -> Dataset:
            dataset = make_dataset(device_op.operation, g, seed, needs_host_reference(device_op))
            return replace(dataset, witnesses=witnesses)

        with scratch_folder() as folder:
            operations = {device_op.operation.name: device_op.operation}
            backend = build.device.platform.open_backend(operations.values(), [build.name], folder, 1, 0)
            runner = Runner(backend, operations, settings, _NoDeadline(folder / "watchdog"))
            try:
                reports = list(runner.run(batch, {job.binary: binary}, fetch))
                if device_op.operation.check_arguments and any(one.time_us for one in _outcomes(reports)):
                    reports += runner.run(replace(batch, final=True), {}, fetch)  # only a final tries further inputs
            except CorruptedError as error:
                return Outcome(job.id, Status.CRASHED, detail=str(error))
        for text in dict.fromkeys(text for report in reports for text in report.notes):
            note(text)
        if failure := reports[-1].failure:
            raise (SpecError if failure.bad_spec else SetupError)(f"{self.problem.text}: {failure.reason}")
        outcomes = _outcomes(reports)
        return next((one for one in outcomes if one.status != Status.OK), outcomes[0])

    def _job(self) -> CompileJob:
        return replace(self.build.compile_job(self.build.defines(self.problem.g), self.config), for_debugging=True)

    def _gang(self) -> tuple[DeviceSlot, ...]:
        width, host = self.build.width(self.problem.g, self.config), socket.gethostname()
        if not self.build.device.platform.is_gpu:
            return (DeviceSlot(host),) * width
        if width > len(gpus := self.build.device.platform.slots()):
            raise SetupError(f"this config takes {width} GPUs, and this machine has {len(gpus)}. Choose another.")
        return tuple(DeviceSlot(host, gpu) for gpu in gpus[:width])


def choose(workload: Workload, given: Mapping[str, str], options: Options, note: Callable[[str], None]) -> DebugTrial:
    """The first geometry, and the first solver that has the `given` parameters. The others keep their defaults."""
    planner = Planner(workload, options, lambda _: None)
    candidates = [
        solver for operation in workload for kind in all_kinds() for solver in planner.chosen(operation, kind)
    ]
    fitting = _having(given, candidates)
    operations = [one for one in workload if any(solver in fitting for solver in one.solvers)]
    if len(operations) > 1:
        raise OptionError(f"say which operation with --operation: {', '.join(one.name for one in operations)}.")
    operation, shapes = operations[0], workload[operations[0]]
    if len(shapes) > 1:
        note(f"this is the first of {len(shapes):,} geometries. --shape chooses one.")
    options = replace(options, solvers=tuple(solver.name for solver in fitting if solver in operation.solvers))
    planner = Planner({operation: shapes[:1]}, options, lambda _: None)
    (device_op,) = planner.device_ops(hardware.local_devices(planner, options, note)[0])
    (problem,) = device_op.problems
    build = device_op.builds[problem.solvers[0] if problem.solvers else 0]
    if len(problem.solvers) > 1:
        note(f"this is the solver {build.name}. --solver chooses another.")
    config = _config(build, given)
    for c in (None, build.space.values(config)):
        if reason := build.solver.refusal(device_op.device, problem.g, c):
            raise build.solver.error(f"it refuses {problem.text}{f' with {c!r}' if c else ''}: {reason}.")
    device_op.problems[0] = replace(problem, solvers=[device_op.builds.index(build)])  # to check no other solver
    preflight(device_op)
    return DebugTrial(problem, build, config, options)


def _dumps(built: object) -> bytes:
    """Pickles as a compile actor does."""
    os.environ.update(ray_environment())
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(built))


def _outcomes(reports: Sequence[Report]) -> list[Outcome]:
    return [outcome for report in reports for outcome in report.outcomes]


def _having(given: Mapping[str, str], solvers: Sequence[Solver]) -> list[Solver]:
    if fitting := [solver for solver in solvers if given.keys() <= solver.params.keys()]:
        return fitting
    known = dict.fromkeys(name for solver in solvers for name in solver.params)
    if unknown := [name for name in given if name not in known]:
        raise OptionError(f"--config: there is no parameter {unknown[0]!r}. {suggest(unknown[0], known)}")
    raise OptionError(f"--config: no one solver has all of {', '.join(given)}. `warptune list SPEC` shows them.")


def _config(build: Build, given: Mapping[str, str]) -> int:
    """The config with the `given` values that is most like the default."""
    solver = build.solver
    named = {name: value_named(name, text, solver.params[name]) for name, text in given.items()}
    wanted = {**solver.default, **named}
    if not solver.configs:
        return build.space.index(wanted) or 0
    fitting = [
        one for one in solver.configs if all(name in one and repr(one[name]) == repr(named[name]) for name in named)
    ]
    if not fitting:
        raise OptionError(
            f"--config: no config of {solver.name} has {as_text(named)}. `warptune list SPEC` shows them."
        )
    nearest = min(
        fitting, key=lambda one: (bool(named) and one.keys() != named.keys(), len(one.items() ^ wanted.items()))
    )
    return build.space.index(nearest) or 0


class _NoDeadline(Watchdog):
    """A watchdog that never fires, since a breakpoint or a profiler's replay may take any time."""

    def arm(self, limit_s: float, is_timeout: bool, allowance_s: float = 0.0) -> None:
        pass

    def abandon(self, reason: str) -> NoReturn:
        raise CorruptedError(reason)
