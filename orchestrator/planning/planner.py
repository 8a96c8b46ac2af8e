"""From operations, shapes and options to the problems of each device."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from warptune.orchestrator.model.options import Options
from warptune.orchestrator.model.problem import DeviceOperation, Problem, effort_tag
from warptune.orchestrator.model.shards import WHOLE, parse_shard, share
from warptune.orchestrator.planning import resume
from warptune.orchestrator.planning.resume import hints_for
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.scheduling.state import SearchPlan, SearchState
from warptune.orchestrator.search.protocol import Candidate, Hint
from warptune.orchestrator.search.sampling import Sampler
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.history import History
from warptune.storage.queries.selection import Selection
from warptune.storage.shapes import Shape
from warptune.tasks.builder.builds import Build, make_build
from warptune.tasks.builder.fingerprint import Fingerprint
from warptune.tasks.core.devices import Device, Kind
from warptune.tasks.core.errors import OptionError, SpecError, WarptuneError, suggest
from warptune.tasks.core.platform import all_kinds
from warptune.tasks.core.records import CacheMode, Objective, OperationRecord
from warptune.tasks.core.values import as_key, as_text, digest
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import CompiledSolver, Solver

_COUNTED_EXACTLY = 200_000  # calls of `valid` for a progress bar; past that, a sample
_FEWEST_SAMPLED, _MOST_SAMPLED = 200, 10_000
_MOST_COUNTED = 500  # geometries


class Planner:
    """Makes a workload's problems for each device, and gives them to a scheduler with what the db knows."""

    def __init__(
        self, workload: Mapping[Operation, Sequence[Shape]], options: Options, note: Callable[[str], None]
    ) -> None:
        self.workload, self._options, self._note = workload, options, note
        self.needs_gpu = options.objective == Objective.ENERGY
        self._ids = itertools.count()
        shard = parse_shard(options.shard)
        self._parts = None if shard == WHOLE else share(workload, shard)
        known = [solver.name for operation in workload for solver in operation.solvers]
        if options.widen and not any(operation.kernel_id for operation in workload):
            raise OptionError("--widen is for recordings. In a spec of your own, add values to the solver's params.")
        for name in options.solvers:
            if name not in known:
                raise OptionError(f"--solver: there is no solver {name!r}. {suggest(name, dict.fromkeys(known))}")

    def chosen(self, operation: Operation, kind: Kind) -> list[Solver]:
        names = self._options.solvers
        usual = [solver.name for solver in operation.solvers if self._options.widen or not solver.needs_widen]
        return [solver for solver in operation.solvers if solver.runs_on(kind) and solver.name in (names or usual)]

    def can_use(self, kind: Kind) -> bool:
        return any(self.chosen(operation, kind) for operation in self.workload)

    def note_skipped(self, kinds: Sequence[Kind]) -> None:
        for operation in self.workload:
            wanted = {solver for kind in all_kinds() for solver in self.chosen(operation, kind)}
            has_vendors = not self._options.solvers and any(one.platforms()[0].is_ray_gpu for one in wanted)
            for solver in operation.solvers:
                if solver in wanted and not any(map(solver.runs_on, kinds)):
                    platform = solver.platforms()[0]
                    if has_vendors and platform.is_gpu and not platform.is_ray_gpu:
                        continue  # it is for GPUs that those solvers do not reach, and few users miss it
                    needs = platform.noun if platform.is_gpu else f"{platform.noun} (--device {platform.kind} or all)"
                    self._note(f"{operation.name}: skipped the solver {solver.name}, which needs {needs}.")

    def device_ops(self, device: Device) -> list[DeviceOperation]:
        """The operations that have a chosen solver for a device. Needs no db."""
        return [self._device_op(op, device) for op in self.workload if self.chosen(op, device.kind)]

    def admit(
        self,
        device_op: DeviceOperation,
        scheduler: Scheduler,
        db: PerfDb | None = None,
        hints: Sequence[Hint] = (),
        is_late: Callable[[], bool] = lambda: False,
    ) -> Iterator[SearchState]:
        """Resumes the problems and gives them to the scheduler, one at each step.

        `hints` are added to the db's. Once `is_late`, the rest end as out of time, and their trials are not read.
        """
        options, record = self._options, device_op.record
        only_runs = resume.unfinished_retunes(db.runs(), record.name) if db and options.retune else None
        if only_runs:
            self._note(f"{record.name}: the last --retune did not finish, so this one goes on from there.")
        earlier = resume.EarlierFinals(db, record)
        problems = [problem for problem in device_op.problems if not options.bench or earlier.has_any(problem)]
        if options.bench and not problems:
            self._note(f"{record.name}: the perf-db has no {record.cache}-cache result for {record.device} to re-time.")
        for other in () if options.bench else earlier.other_objectives():
            self._note(
                f"{record.name}: `show` and `publish` will give this run's objective, {record.objective}. "
                f"The perf-db keeps its results for {other}, and tuning with --objective {other} selects them again."
            )
        finals = [earlier.recall(problem, () if options.bench else only_runs) for problem in problems]
        unclosed = {problem.key for problem, own in zip(problems, finals, strict=True) if own.closed_after is None}
        history = History(db, record.name, record.device, record.cache, record.objective) if db and unclosed else None

        def all_hints() -> list[Hint]:
            return [*hints, *(hints_for(device_op, db, history, unclosed) if db else ())]

        rows = zip(problems, finals, _count_valid(device_op, problems), strict=True)
        scheduler.add_plan(plan := SearchPlan(device_op, options, rows, history, all_hints, scheduler.cost_s))
        for state in plan.states:
            if is_late():
                scheduler.pass_over(state)
                continue
            if history and not state.has_ended:
                state.resume(resume.recall_trials(state, history.past(state.problem.key), options.timeout_s, only_runs))
            scheduler.admit(state)
            yield state

    def _device_op(self, operation: Operation, device: Device) -> DeviceOperation:
        solvers = self.chosen(operation, device.kind)
        builds = [make_build(operation, solver, device) for solver in solvers]
        for build in builds:
            _require_valid_config(build)
        if operation.check and self._options.max_error is not None:
            raise OptionError(
                f"--max-error cannot apply to {operation.name}, whose own `check` replaces the comparison. "
                "Tighten that check, or leave the operation out with --operation."
            )
        builds += _other_builds(operation, device, solvers)
        first = next(solver for solver in operation.solvers if solver.runs_on(device.kind))  # whatever --solver says
        record = OperationRecord(
            name=operation.name,
            device=device.id,
            cache=CacheMode.COLD if self._options.cold else CacheMode.WARM,
            objective=self._objective(operation, device, solvers),
            fields=operation.fields,
            solvers=tuple(solver.name for solver in operation.solvers),
            builds={build.name: build.id for build in builds},
            parameters={solver.name: list(solver.params) for solver in solvers},
            conditional=tuple(solver.name for solver in operation.solvers if solver.applies),
            has_recipes=any(isinstance(one, CompiledSolver) and one.has_recipes for one in operation.solvers),
            listed={solver.name: list(map(as_key, solver.configs)) for solver in operation.solvers if solver.configs},
            kernel=operation.kernel_id,
            by_agreement=operation.is_checked_by_agreement,
            default_solver=first.name,
            default_config=dict(first.default),
        )
        parts = (
            (shape, WHOLE if self._parts is None else self._parts.get((operation.name, as_key(shape.geometry))))
            for shape in self.workload[operation]
        )
        return DeviceOperation(
            operation=operation,
            device=device,
            builds=builds,
            chosen=len(solvers),
            record=record,
            search_mark=_search_mark(builds[: len(solvers)], self._options),
            is_retiming=self._options.bench,
            max_error=self._options.max_error,
            budget=self._options.budget,
            shapes=[(next(self._ids), shape, part) for shape, part in parts if part],
        )

    def _objective(self, operation: Operation, device: Device, solvers: Sequence[Solver]) -> str:
        """The run's objective. `bench` re-measures what is selected, by the objective that selected it."""
        if self._options.bench:
            return Selection(PerfDb.open(self._options.db)).objective(operation.name, device.id)
        for solver in solvers:
            if isinstance(solver, Command) and self._options.objective == Objective.ENERGY:
                raise OptionError(
                    f"--objective energy cannot measure the outside program {solver.name!r}. "
                    "Choose other solvers with --solver."
                )
        return self._options.objective


def _count_valid(device_op: DeviceOperation, problems: Sequence[Problem]) -> list[int]:
    """How many configs are valid for each problem's part: exactly if that is cheap, otherwise from a sample.

    Of very many problems only some are counted, and the others get their mean.
    """
    counts = dict.fromkeys(problems, 0)
    for solver, build in enumerate(device_op.builds[: device_op.chosen]):
        users = [problem for problem in problems if solver in problem.solvers]
        varies, valid = build.constraint.reads_geometry, build.space.count
        sample: list[Candidate] = []
        if users and (varies or build.solver.valid is not None):
            size, calls = build.space.count, _COUNTED_EXACTLY // (len(problems) if varies else 10)
            calls = max(_FEWEST_SAMPLED, calls if size <= calls else min(calls, _MOST_SAMPLED))
            sample = [Candidate(solver, config) for config in itertools.islice(build.space.shuffled("count"), calls)]
        own: dict[Problem, int] = {}
        if sample:
            for problem in _some_of(users) if varies else users[:1]:
                # Too few may be valid to show in a sample, and such a space is never cheap to list.
                own[problem] = max(sum(map(problem.is_valid, sample)), size > len(sample)) * size // len(sample)
            valid = -(-sum(own.values()) // len(own))
        for problem in users:
            counts[problem] += own.get(problem, valid)
    return [problem.part.of(count) for problem, count in counts.items()]


def _some_of(problems: Sequence[Problem]) -> Sequence[Problem]:
    """All of the problems if they are few, or else a fixed sample."""
    return problems if len(problems) <= _MOST_COUNTED else random.Random(0).sample(problems, _MOST_COUNTED)


def _search_mark(builds: Sequence[Build], options: Options) -> str:
    """A hash of what decides which configs a search tries, a dot, and a hash of the builds."""
    if options.time_s is not None or options.bench:
        return ""
    spaces: list[object] = [(build.name, build.space.params, build.default) for build in builds]
    spaces += [(build.name, list(build.space.indices())) for build in builds if build.solver.configs]
    rules = ((build.solver.applies, build.solver.valid, *build.constraint.pruning) for build in builds)
    filters = Fingerprint(*itertools.chain(*rules), *filter(None, (build.solver.baselines for build in builds)))
    settings = [options.to_json()[name] for name in ("strategy", "budget", "timeout_s")]
    settings += [] if options.max_error is None else [options.max_error]
    effort = effort_tag(options.effort) if options.follows_effort else ""
    return f"{digest(repr(spaces), filters.digest, repr(settings))}{effort}.{digest(*(build.id for build in builds))}"


def _require_valid_config(build: Build) -> None:
    """Raises SpecError if a solver has no valid config, as far as that can be told without a geometry."""
    if build.constraint.for_any_geometry(build.default) is not False:
        return
    if build.solver.default_given:
        raise build.solver.error(
            f"the default {as_text(build.solver.default)} is outside the space, "
            "because `valid` rejects it. Choose a default that is valid."
        )
    sampler = Sampler(build.space, lambda config: build.constraint.for_any_geometry(config) is not False, "any")
    if not sampler.draw(1):
        raise SpecError(f"solver {build.name!r} has no valid config: {sampler.why_empty()}.")


def _other_builds(operation: Operation, device: Device, chosen: Sequence[Solver]) -> Iterator[Build]:
    """Solvers that --solver left out, so that one which holds a win can defend it."""
    for solver in operation.solvers:
        if solver not in chosen and solver.runs_on(device.kind):
            try:
                yield make_build(operation, solver, device)
            except WarptuneError:
                continue  # perhaps it was left out for this very reason
