"""One geometry of one operation on one kind of device, and how far its tuning has come."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, partial
from typing import NamedTuple

from warptune.orchestrator.search.protocol import Candidate, Forecasting, Modelling, Search, Strategy
from warptune.orchestrator.search.sampling import valid_near
from warptune.orchestrator.sharding import WHOLE, Part
from warptune.storage.history import History, PastTrial
from warptune.storage.shapes import Shape
from warptune.tasks.builds import Build, Macros
from warptune.tasks.devices import Device
from warptune.tasks.messages import GeometryFailure, Outcome
from warptune.tasks.records import Final, OperationRecord, Status, score
from warptune.tasks.solvers import Launch
from warptune.tasks.spec import Operation
from warptune.tasks.values import Scalar, Values, as_key, as_text

_RUNS_WITHOUT_MEMORY = 3


class Stage(StrEnum):
    WAITING = "waiting"
    SEARCHING = "searching"
    FINAL = "final"
    DONE = "done"
    FAILED = "failed"


class Measurement(NamedTuple):
    outcome: Outcome
    rank: int | None = None  # None if it never reached one
    host: str = ""


class Result(NamedTuple):
    status: str
    time_us: float | None
    executable: str
    energy_uj: float | None = None


@dataclass(eq=False)
class DeviceOperation:
    """One operation on one kind of device."""

    operation: Operation
    device: Device
    builds: Sequence[Build]  # the chosen solvers, then those that are here only to defend an earlier win
    chosen: int  # how many are chosen
    record: OperationRecord
    history: History | None = None
    problems: list["Problem"] = field(default_factory=list)
    search: Search = field(init=False)
    strategy: Strategy = field(init=False)
    ignores_results: bool = False  # its strategy does not look at results, so it can be asked far ahead
    search_mark: str = ""  # a hash of what decides its search; empty if time does
    stops_itself: bool = False  # its strategy decides when a search has gone far enough
    is_retiming: bool = False  # `bench`: no search, and a final whatever the db holds
    model_jobs: int = 0  # its strategy's jobs that are out
    cost_s: Callable[["Problem", Candidate | None], float] = field(init=False)

    @cached_property
    def modeller(self) -> Modelling | None:
        return self.strategy if isinstance(self.strategy, Modelling) else None

    @cached_property
    def forecaster(self) -> Forecasting | None:
        return self.strategy if isinstance(self.strategy, Forecasting) else None

    def candidate(self, solver: str, config_key: str) -> Candidate | None:
        """None if today's spec has no such solver or config."""
        for position, build in enumerate(self.builds):
            if build.name == solver and (config := build.space.index_of_key(config_key)) is not None:
                return Candidate(position, config)
        return None

    def describe(self, candidate: Candidate) -> str:
        build = self.builds[candidate.solver]
        return f"{build.name} {as_text(build.space.config(candidate.config))}".strip()


@dataclass(eq=False, slots=True)
class Task:
    """A candidate on its way to a result."""

    id: int
    problem: "Problem"
    candidate: Candidate
    launches: tuple[Launch, ...] = ()
    workspace: int | None = None  # bytes
    binary: str = ""
    executable: str = ""
    width: int = 1  # how many ranks it takes at once
    duplicates: list["Task"] = field(default_factory=list)  # the same executable: they take this one's result


class Problem:
    def __init__(
        self, device_op: DeviceOperation, id: int, shape: Shape, part: Part = WHOLE, budget: int | None = None
    ) -> None:
        """`part`: of its configs, and so of `budget`, when shards share this geometry."""
        self.device_op, self.id, self.number = device_op, id, len(device_op.problems)
        self.geometry: Mapping[str, Scalar] = shape.geometry
        self.g, self.key = Values(shape.geometry), as_key(shape.geometry)
        self.weight, self.work = float(shape.weight), device_op.operation.work_of(self.g)
        self.part, self.budget = part, budget and max(1, part.of(budget))
        applying = [n for n, build in enumerate(device_op.builds) if not build.solver.refusal(device_op.device, self.g)]
        self.solvers: Sequence[int] = [solver for solver in applying if solver < device_op.chosen]
        self.defines: dict[int, Macros] = {solver: device_op.builds[solver].defines(self.g) for solver in applying}
        defaults = (Candidate(solver, device_op.builds[solver].default) for solver in self.solvers)
        self.defaults = [candidate for candidate in defaults if self.is_valid(candidate)]
        self.substitutes = list(self._substitutes())  # for the defaults that are not valid here

        self.standing: Sequence[Final] = ()  # in the db, best first
        self.incumbents: list[Candidate] = []  # their winners
        self.finals: Sequence[Final] = ()  # whose times still count: those, then the latest, stale or not

        self.is_recalled = True  # false if it was known to be done, and its trials were not read
        self.stage = Stage.WAITING
        self.failure: GeometryFailure | None = None
        self.planned = 0  # an estimate, until the search ends
        self.spent = 0  # results of the chosen solvers
        self.best: Candidate | None = None
        self.best_us: float | None = None
        self._best_score = math.inf
        self.default_us: float | None = None

        self.results: dict[Candidate, Result] = {}
        self.barred: set[Candidate] = set()  # ever gave a wrong result with this build
        self.known: dict[str, Measurement | PastTrial] = {}  # by executable
        self.refused_before: set[tuple[str, str]] = set()  # solver and config: did not compile in an older build
        self.before_edit: list[Candidate] = []  # what this same guided search tried with the previous build
        self.lacked_memory: dict[Candidate, int] = {}  # in how many runs in a row, up to the last that tried it
        self.proposed: deque[Candidate] = deque()
        self.pending: dict[Candidate, Task | None] = {}  # from being proposed until its result
        self.primaries: dict[str, Task] = {}  # pending tasks, by executable
        self.compiling = 0  # pending tasks without a binary
        self.ready: deque[Task] = deque()
        self.exhausted = False  # nothing more will be proposed
        self.awaits_strategy = False  # which had nothing when it was last asked
        self.is_closing = False  # --time has ended its search
        self.cut_short = False  # and there was more to try
        self.reserved = 0  # trials kept back for the other geometries' winners
        self.parked = False  # until those are known
        self.yields_to_finals = False  # under --time, while others are being finished
        self.paused = False  # under --time, while other problems are worth more

        self.opened_at = self.dispatched_at = 0.0
        self.preparing_s = 0.0  # that it waited for its first dataset
        self.footprint = 0  # bytes on a rank
        self.datasets: dict[int, bool] = {}  # by seed: asked for, and whether it has arrived
        self.lost_datasets = 0  # in a row
        self.trial_s: float | None = None
        self.holders: set[int] = set()  # ranks that have its arrays
        self.finalists: list[Task] = []  # while its final waits for a rank
        self.strikes: Counter[Candidate | None] = Counter()  # deaths of ranks; None for those during set-up

    @property
    def text(self) -> str:
        fields = self.device_op.operation.fields
        return as_text({name: value for name, value in self.geometry.items() if value != fields[name].default})

    @property
    def is_open(self) -> bool:
        return self.stage in (Stage.SEARCHING, Stage.FINAL)

    @property
    def search_mark(self) -> str:
        """The target's, for this shard's part of the configs."""
        mark = self.device_op.search_mark
        return mark if self.part == WHOLE or not mark else f"{self.part.position}/{self.part.parts}-{mark}"

    def is_valid(self, candidate: Candidate) -> bool:
        solver, config = candidate
        return solver in self.defines and self.device_op.builds[solver].constraint.allows(self.g, config)

    def is_worth_retrying(self, candidate: Candidate) -> bool:
        """Of one that has lacked memory, which another process may have held."""
        return self.lacked_memory.get(candidate, 0) < _RUNS_WITHOUT_MEMORY

    def is_tried(self, candidate: Candidate) -> bool:
        """Or left to another shard."""
        if candidate in self.results or candidate in self.pending:
            return True
        build = self.device_op.builds[candidate.solver]
        return self.part.parts > 1 and not self.part.holds(build.name, build.space.key(candidate.config))

    def cost_s(self, candidate: Candidate | None) -> float:
        """Of a typical candidate, if None."""
        return self.device_op.cost_s(self, candidate)

    def is_required(self, candidate: Candidate) -> bool:
        """Measured whatever the budget and the time."""
        return candidate in self.defaults or candidate in self.substitutes or candidate in self.incumbents

    def propose(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            if candidate not in self.results and candidate not in self.pending:
                self.pending[candidate] = None
                self.proposed.append(candidate)

    def accept(self, candidate: Candidate, result: Result) -> None:
        """A first result, or a failure in the final that overturns one."""
        is_new = candidate not in self.results
        self.results[candidate] = result
        self.pending.pop(candidate, None)
        if result.status == Status.WRONG_RESULT:
            self.barred.add(candidate)
        time_us = None if candidate in self.barred else result.time_us
        own = None if time_us is None else score(time_us, result.energy_uj)
        if is_new and candidate.solver < self.device_op.chosen:
            self.spent += 1
            self.device_op.strategy.tell(self, candidate, own)
        if self.defaults and candidate == self.defaults[0]:
            self.default_us = time_us
        if own is not None and own < self._best_score:
            self.best, self.best_us, self._best_score = candidate, time_us, own
        elif candidate == self.best and own is None:
            self._best_score, self.best = min(self.working(), default=(math.inf, None))
            self.best_us = self.results[self.best].time_us if self.best else None

    def working(self) -> list[tuple[float, Candidate]]:
        """With their scores."""
        results = self.results.items()
        return [
            (score(r.time_us, r.energy_uj), c) for c, r in results if r.time_us is not None and c not in self.barred
        ]

    def end(self, failure: GeometryFailure | None = None) -> None:
        """Keeps only what progress reports need, so that memory does not grow with the run."""
        self.stage, self.failure = Stage.FAILED if failure else Stage.DONE, failure
        self.planned, self.exhausted = self.spent, True
        self.results, self.known, self.pending, self.primaries = {}, {}, {}, {}
        self.proposed, self.ready, self.finalists = deque(), deque(), []

    def _substitutes(self) -> Iterator[Candidate]:
        for solver in self.solvers:
            build = self.device_op.builds[solver]
            if Candidate(solver, build.default) not in self.defaults:
                config = valid_near(build.space, build.default, partial(build.constraint.allows, self.g))
                if config is not None:
                    yield Candidate(solver, config)
