"""From operations, shapes and options to the problems of each device."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from warptune.orchestrator import resuming
from warptune.orchestrator.hints import hints_for
from warptune.orchestrator.options import Options
from warptune.orchestrator.problem import DeviceOperation, Problem, Stage
from warptune.orchestrator.search.blind import Exhaustive
from warptune.orchestrator.search.choice import make_strategy
from warptune.orchestrator.search.protocol import Candidate, Hint, Search
from warptune.orchestrator.search.sampling import Sampler, population
from warptune.orchestrator.sharding import parse_shard, share
from warptune.storage.history import History
from warptune.storage.perfdb import PerfDb
from warptune.storage.selection import Selection
from warptune.storage.shapes import Shape
from warptune.tasks.builds import Build
from warptune.tasks.devices import Device, Kind
from warptune.tasks.errors import OptionError, SpecError, WarptuneError, suggest
from warptune.tasks.fingerprint import Fingerprint
from warptune.tasks.programs.command import Command
from warptune.tasks.records import CacheMode, Objective, OperationRecord
from warptune.tasks.solvers import Solver
from warptune.tasks.spec import Operation
from warptune.tasks.values import as_key, as_text, digest

_COUNTED_EXACTLY = 200_000  # calls of `valid` for a progress bar; past that, a sample
_FEWEST_SAMPLED, _MOST_SAMPLED = 200, 10_000
_TYPICAL_SEARCH = 60  # trials before the model-guided search stops by itself, for the progress bar


class Planner:
    def __init__(
        self, workload: Mapping[Operation, Sequence[Shape]], options: Options, note: Callable[[str], None]
    ) -> None:
        self.workload, self._options, self._note = workload, options, note
        self.needs_gpu = options.objective == Objective.ENERGY
        self._ids = itertools.count()
        self._parts = share(workload, parse_shard(options.shard))
        known = [solver.name for operation in workload for solver in operation.solvers]
        for name in options.solvers:
            if name not in known:
                raise OptionError(f"--solver: there is no solver {name!r}. {suggest(name, dict.fromkeys(known))}")

    def chosen(self, operation: Operation, kind: Kind) -> list[Solver]:
        names = self._options.solvers
        return [solver for solver in operation.solvers if solver.runs_on(kind) and (not names or solver.name in names)]

    def can_use(self, kind: Kind) -> bool:
        return any(self.chosen(operation, kind) for operation in self.workload)

    def note_skipped(self, kinds: Sequence[Kind]) -> None:
        for operation in self.workload:
            wanted = {solver for kind in ("cpu", "cuda") for solver in self.chosen(operation, kind)}
            for solver in operation.solvers:
                if solver in wanted and not any(map(solver.runs_on, kinds)):
                    needs = "a GPU" if solver.runs_on("cuda") else "the CPU (--device cpu or all)"
                    self._note(f"{operation.name}: skipped the solver {solver.name}, which needs {needs}.")

    def device_ops(self, device: Device) -> list[DeviceOperation]:
        """With their problems, which have not yet seen the db."""
        return [self._device_op(op, device) for op in self.workload if self.chosen(op, device.kind)]

    def recalled(self, device_op: DeviceOperation, db: PerfDb | None, hints: Sequence[Hint] = ()) -> Iterator[Problem]:
        """The target's problems, each once it has what the db knows. `hints` are added to the db's."""
        options, record = self._options, device_op.record
        only_runs = resuming.unfinished_retunes(db.runs(), record.name) if db and options.retune else None
        if only_runs:
            self._note(f"{record.name}: the last --retune did not finish, so this one goes on from there.")
        finals = resuming.EarlierFinals(db, record)
        if options.bench:
            device_op.is_retiming = True
            device_op.problems[:] = filter(finals.has_any, device_op.problems)
            if not device_op.problems:
                self._note(
                    f"{record.name}: the perf-db has no {record.cache}-cache result for {record.device} to re-time."
                )
        for other in () if options.bench else finals.other_objectives():
            self._note(
                f"{record.name}: `show` and `publish` will give this run's objective, {record.objective}. "
                f"The perf-db keeps its results for {other}, and tuning with --objective {other} selects them again."
            )
        self._choose_strategy(device_op, lambda: [*hints, *(hints_for(device_op, db) if db else ())])
        for problem in device_op.problems:
            finals.recall(problem, () if options.bench else only_runs)
        if db and any(problem.stage == Stage.WAITING for problem in device_op.problems):
            device_op.history = History(db, record.name, record.device, record.cache, record.objective)
        for problem in device_op.problems:
            if device_op.history and problem.stage == Stage.WAITING:
                resuming.recall_trials(problem, device_op.history.past(problem.key), options.timeout_s, only_runs)
            yield problem

    def _device_op(self, operation: Operation, device: Device) -> DeviceOperation:
        solvers = self.chosen(operation, device.kind)
        builds = [Build(operation, solver, device) for solver in solvers]
        for build in builds:
            _require_valid_config(build)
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
            default_solver=first.name,
            default_config=dict(first.default),
        )
        device_op = DeviceOperation(operation, device, builds, len(solvers), record)
        for shape in self.workload[operation]:
            if part := self._parts.get((operation.name, as_key(shape.geometry))):
                device_op.problems.append(Problem(device_op, next(self._ids), shape, part, self._options.budget))
        return device_op

    def _objective(self, operation: Operation, device: Device, solvers: Sequence[Solver]) -> str:
        """`bench` re-measures what is selected, and so by the objective that selected it."""
        if self._options.bench:
            return Selection(PerfDb.open(self._options.db)).objective(operation.name, device.id)
        for solver in solvers:
            if isinstance(solver, Command) and self._options.objective == Objective.ENERGY:
                raise OptionError(
                    f"--objective energy cannot measure the outside program {solver.name!r}. "
                    "Choose other solvers with --solver."
                )
        return self._options.objective

    def _choose_strategy(self, device_op: DeviceOperation, hints: Callable[[], Sequence[Hint]]) -> None:
        options, builds, counter = self._options, device_op.builds[: device_op.chosen], _ValidCounter(device_op)
        for problem in device_op.problems:
            problem.planned = problem.part.of(sum(counter.count(problem, solver) for solver in problem.solvers))
        device_op.search = Search(
            spaces=[build.space for build in builds],
            defaults=[Candidate(position, build.default) for position, build in enumerate(builds)],
            problems=device_op.problems,
            budget=options.budget,
            seed=options.seed,
            timed=options.time_s is not None,
            hints=hints,
        )
        most_valid = max((problem.planned for problem in device_op.problems), default=0)
        device_op.strategy = make_strategy(options.strategy, device_op.search, most_valid)
        device_op.ignores_results = isinstance(device_op.strategy, Exhaustive)
        if options.time_s is None and not options.bench:
            device_op.stops_itself = not device_op.ignores_results and options.budget is None
            device_op.search_mark = _search_mark(builds, options)
        for problem in device_op.problems:
            most = problem.budget or (_TYPICAL_SEARCH if device_op.stops_itself else problem.planned)
            problem.planned = max(min(problem.planned, 0 if options.bench else most), len(problem.defaults))


class _ValidCounter:
    """How many configs of a solver are valid for a geometry: exactly if that is cheap, otherwise from a sample."""

    def __init__(self, device_op: DeviceOperation) -> None:
        self._device_op = device_op
        self._for_all: dict[int, int] = {}
        self._samples: dict[int, list[int]] = {}

    def count(self, problem: Problem, solver: int) -> int:
        build = self._device_op.builds[solver]
        if (build.solver.valid is None and not build.constraint.reads_geometry) or solver in self._for_all:
            return self._for_all.get(solver, build.space.size)
        calls = _COUNTED_EXACTLY // (len(self._device_op.problems) if build.constraint.reads_geometry else 10)
        size = population(build.space)
        if solver not in self._samples:
            calls = max(_FEWEST_SAMPLED, calls if size <= calls else min(calls, _MOST_SAMPLED))
            self._samples[solver] = list(itertools.islice(build.space.shuffled("count"), calls))
        sample = self._samples[solver]
        valid = sum(problem.is_valid(Candidate(solver, config)) for config in sample) * size // len(sample)
        if not valid and size > len(sample):  # too few to show in a sample; never cheap to list
            valid = size // len(sample)
        if not build.constraint.reads_geometry:
            self._for_all[solver] = valid
        return valid


def _search_mark(builds: Sequence[Build], options: Options) -> str:
    """A hash of what decides which configs a search tries, a dot, and a hash of the builds."""
    spaces = [(build.name, build.space.params, build.default) for build in builds]
    filters = Fingerprint(*(rule for build in builds for rule in (build.solver.applies, build.solver.valid)))
    settings = [options.to_json()[name] for name in ("strategy", "budget", "timeout_s")]
    return f"{digest(repr(spaces), filters.digest, repr(settings))}.{digest(*(build.id for build in builds))}"


def _require_valid_config(build: Build) -> None:
    """As far as that can be told without a geometry."""
    if build.constraint.for_any_geometry(build.default) is not False:
        return
    if not build.solver.default_given:
        sampler = Sampler(build.space, lambda config: build.constraint.for_any_geometry(config) is not False, "any")
        if not sampler.draw(1):
            raise SpecError(f"solver {build.name!r} has no valid config: {sampler.why_empty()}.")
    else:
        raise SpecError(
            f"solver {build.name!r}: the default {as_text(build.solver.default)} is outside the space, "
            "because `valid` rejects it. Choose a default that is valid."
        )


def _other_builds(operation: Operation, device: Device, chosen: Sequence[Solver]) -> Iterator[Build]:
    """Solvers that --solver left out, so that one which holds a win can defend it."""
    for solver in operation.solvers:
        if solver not in chosen and solver.runs_on(device.kind):
            try:
                yield Build(operation, solver, device)
            except WarptuneError:
                continue  # perhaps it was left out for this very reason
