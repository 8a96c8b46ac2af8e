"""Runs the real planner, scheduler and strategies over a recorded space, on a simulated machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn

from warptune.orchestrator.model.options import Options
from warptune.orchestrator.model.problem import DeviceOperation, Problem
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.commands import Compile
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.search.protocol import Hint
from warptune.orchestrator.simulation.simulator import Costs, Simulation
from warptune.storage.replay_spaces import RecordedSolver, RecordedSpace, RecordedTrial
from warptune.storage.shapes import Shape
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.platform import DEFAULT_GPU
from warptune.tasks.core.records import Entry, Final, Record, Trial
from warptune.tasks.core.values import Values, from_key
from warptune.tasks.runner.messages import Job, Outcome
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import Python
from warptune.tasks.spec.space import Constraint, Listed

_DEVICE = Device(DEFAULT_GPU, "Recorded", "", 1)
_TRIAL_OVERHEAD_S = 0.002  # loading, checking and setting up the timers
_CALLS_PER_TRIAL = 7
_LONGEST_S = 30.0  # of one compile or trial, so that an absurd recorded figure cannot stall the clock


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulatedMachine:
    """What a replay runs on."""

    ranks: int = 1
    compilers: int = 1
    costs: Costs = field(default_factory=Costs)


class ReplayStep(NamedTuple):
    """One trial of a replay."""

    at_s: float  # on the simulated clock
    trial: Trial


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """What a replay measured and selected."""

    selected: Mapping[str, Entry]  # by geometry key; one where nothing worked is missing
    fractions: Mapping[str, float]  # the optimum's time over the selected one's, wherever some recorded config works
    steps: Sequence[ReplayStep]
    compiled: int
    seconds: float  # simulated

    def to_json(self) -> dict[str, object]:
        return {"measured": len(self.steps), "selected": [entry.to_json() for entry in self.selected.values()]}


def replay(
    space: RecordedSpace, options: Options, machine: SimulatedMachine | None = None, hints: Sequence[Hint] = ()
) -> Replay:
    machine = machine or SimulatedMachine()
    scheduler = _plan(space, options, hints)
    steps: list[ReplayStep] = []
    finals: dict[str, Final] = {}

    def store(record: Record) -> None:
        if isinstance(record, Trial):
            steps.append(ReplayStep(simulation.now, record))
        elif isinstance(record, Final):
            finals[record.geometry] = record

    simulation = Simulation(scheduler, _Recorded(space), store, machine.compilers, machine.costs)
    simulation.tick_s = simulation.tick_s if options.time_s else 1.0  # only a deadline needs a finer clock
    for _ in range(machine.ranks):
        simulation.add_rank(_DEVICE)
    simulation.run()
    for state in scheduler.states.values():
        if state.failure and state.failure.bad_spec:
            raise SpecError(state.failure.reason)
    selected = {key: _entry(space, finals[key]) for key in space.geometries if key in finals}
    fractions = {
        key: optimum_us / selected[key].time_us if key in selected else 0.0
        for key in space.geometries
        if (optimum_us := space.optimum_us(key))
    }
    return Replay(
        selected=selected, fractions=fractions, steps=steps, compiled=simulation.compiled, seconds=simulation.now
    )


def _plan(space: RecordedSpace, options: Options, hints: Sequence[Hint]) -> Scheduler:
    shapes = [Shape(geometry) for geometry in space.geometries.values()]
    planner = Planner({_operation(space): shapes}, options, _never_called)
    (device_op,) = planner.device_ops(_DEVICE)
    _confine(device_op, space)
    scheduler = Scheduler(options.timeout_s, options.time_s)
    list(planner.admit(device_op, scheduler, hints=hints))
    return scheduler


def _operation(space: RecordedSpace) -> Operation:
    """An operation like the recorded one. Names are set afterwards, since recorded ones need not be identifiers."""
    solvers = [Python(name=recorded.name, call=_never_called) for recorded in space.solvers]
    for solver, recorded in zip(solvers, space.solvers, strict=True):
        solver.params, solver.default = recorded.space.params, recorded.space.config(recorded.default)
    operation = Operation(
        name=space.operation, fields={}, arguments=_never_called, reference=_never_called, solvers=solvers
    )
    operation.fields = {name: Field(type(v)) for each in space.geometries.values() for name, v in each.items()}
    return operation


def _never_called(*_: object) -> NoReturn:
    raise AssertionError("a replay runs no kernel")


def _confine(device_op: DeviceOperation, space: RecordedSpace) -> None:
    """Makes configs valid only where they were recorded, and lists them so that a search finds them in any space."""
    for build, solver in zip(device_op.builds, space.solvers, strict=True):
        build.space = Listed(solver.space.params, sorted(set().union(*solver.readings.values())))
        build.constraint = _IsRecorded(solver, device_op.problems)
        build.is_compiled = any(one.compile_s for readings in solver.readings.values() for one in readings.values())
    for problem in list(device_op.problems):
        solvers = [n for n, solver in enumerate(space.solvers) if problem.key in solver.readings]
        # `tune` measures every solver's default, even past the budget.
        defaults = list(filter(problem.is_valid, problem.defaults))[: problem.budget]
        device_op.problems[problem.number] = replace(problem, solvers=solvers, defaults=defaults)


class _IsRecorded(Constraint):
    def __init__(self, solver: RecordedSolver, problems: Sequence[Problem]) -> None:
        self.reads_geometry = True
        self._readings = {id(problem.g): solver.readings.get(problem.key, {}) for problem in problems}

    def allows(self, g: Values, index: int) -> bool:
        return index in self._readings[id(g)]


class _Recorded:
    """The only part of a replay that reads a time, and only of a trial that a rank was sent."""

    def __init__(self, space: RecordedSpace) -> None:
        self._solvers = {solver.name: solver for solver in space.solvers}

    def compile(self, request: Compile) -> tuple[str, float]:
        everywhere = self._solvers[request.build.name].readings.values()
        reading = next(readings[request.config] for readings in everywhere if request.config in readings)
        return f"{request.build.name} {request.config}", min(reading.compile_s, _LONGEST_S)

    def trial(self, problem: Problem, job: Job, rank: int) -> tuple[Outcome, float]:
        solver = self._solvers[job.solver]
        found = _reading(solver, problem.key, solver.space.index(job.config))
        return Outcome(job.id, found.status, found.time_us, (found.time_us,) if found.time_us else ()), trial_s(found)


def trial_s(reading: RecordedTrial) -> float:
    """How long a simulated rank takes over a recorded trial."""
    return min(_TRIAL_OVERHEAD_S + _CALLS_PER_TRIAL * (reading.time_us or 0) / 1e6, _LONGEST_S)


def _reading(solver: RecordedSolver, geometry: str, config: int | None) -> RecordedTrial:
    assert config is not None
    return solver.readings[geometry][config]


def _entry(space: RecordedSpace, final: Final) -> Entry:
    solvers = {solver.name: solver for solver in space.solvers}

    def time_us(place: int) -> float:
        solver, config = solvers[final.contestants[place].solver], final.contestants[place].config
        return _reading(solver, final.geometry, solver.space.index_of_key(config)).time_us or 0.0

    winner = final.contestants[final.winner]
    solver, config = solvers[winner.solver], from_key(winner.config)
    return Entry(
        operation=space.operation,
        device=space.device,
        geometry=space.geometries[final.geometry],
        solver=solver.name,
        build=solver.build,
        config={name: config[name] for name in solver.space.params if name in config},
        time_us=time_us(final.winner),
        default_time_us=None if final.default is None else time_us(final.default),
        noise=0.0,
        confirmed=True,
    )
