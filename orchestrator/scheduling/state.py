"""How far the tuning of each problem has come. Other modules read these attributes, and never assign them."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, partial

from warptune.orchestrator.model.options import Options
from warptune.orchestrator.model.problem import DeviceOperation, Problem
from warptune.orchestrator.model.recalled import RecalledFinals, RecalledTrials
from warptune.orchestrator.search.effort import EFFORTS
from warptune.orchestrator.search.protocol import Candidate, Forecasting, Hint, Modelling, Search, SearchProblem
from warptune.orchestrator.search.registry import make_strategy
from warptune.orchestrator.search.sampling import Exhaustive, can_list
from warptune.orchestrator.search.spills import SpillScreen
from warptune.storage.queries.history import History, PastTrial
from warptune.tasks.builder.builds import Build
from warptune.tasks.builder.compile import Resources
from warptune.tasks.core.records import Final, Status, Trial, score
from warptune.tasks.runner.messages import GeometryFailure, Outcome
from warptune.tasks.spec.solvers import Launch


class Phase(StrEnum):
    """Where a problem stands. It keeps its first phase while it waits for its turn in the window."""

    SEARCHING = "searching"  # its strategy is asked for candidates
    DRAINING = "draining"  # nothing more is proposed, and what is pending is measured
    PARKED = "parked"  # it waits for the other geometries' winners, to try them
    FINAL = "final"
    DONE = "done"
    FAILED = "failed"


_BEFORE_FINAL = (Phase.SEARCHING, Phase.DRAINING, Phase.PARKED)
_ENDED = (Phase.DONE, Phase.FAILED)


_NO_TRIALS = RecalledTrials()


@dataclass(eq=False, slots=True)
class Task:
    """A candidate on its way to a result."""

    id: int
    state: "SearchState"
    candidate: Candidate
    launches: tuple[Launch, ...] = ()
    workspace: int | None = None  # bytes
    binary: str = ""
    executable: str = ""
    width: int = 1  # how many ranks it takes at once
    resources: Resources = field(default_factory=Resources)
    duplicates: list["Task"] = field(default_factory=list)  # the same executable: they take this one's result

    @property
    def build(self) -> Build:
        return self.state.device_op.builds[self.candidate.solver]

    @property
    def config_key(self) -> str:
        return self.build.space.key(self.candidate.config)


@dataclass(slots=True)
class Residency:
    """Where an open problem's arrays are, and what it costs to work on them."""

    opened_at: float = 0.0
    dispatched_at: float = 0.0
    footprint: int = 0  # bytes on a rank
    datasets: dict[int, bool] = field(default_factory=dict)  # by seed: asked for, and whether it has arrived
    losses: int = 0  # of datasets, in a row
    trial_s: float | None = None  # a moving average
    holders: set[int] = field(default_factory=set)  # ranks that have its arrays

    @property
    def is_prepared(self) -> bool:
        """Whether all of its datasets have arrived."""
        return bool(self.datasets) and all(self.datasets.values())

    def on_opened(self, now: float) -> None:
        self.opened_at = now

    def on_requested(self, seed: int) -> None:
        self.datasets[seed] = False

    def on_prepared(self, seed: int, footprint: int) -> None:
        self.datasets[seed] = True
        if self.is_prepared and not self.footprint:
            self.footprint = max(1, footprint)

    def on_lost(self, seed: int) -> None:
        del self.datasets[seed]
        self.losses += 1

    def on_dispatched(self, now: float) -> None:
        self.dispatched_at = now

    def on_outcomes(self) -> None:
        self.losses = 0

    def on_timed(self, trial_s: float) -> None:
        self.trial_s = (trial_s + (self.trial_s or trial_s)) / 2


class SearchPlan:
    """How this run searches one `DeviceOperation`: the strategy, and the state of each problem."""

    def __init__(
        self,
        device_op: DeviceOperation,
        options: Options,
        problems: Iterable[tuple[Problem, RecalledFinals, int]],
        history: History | None,
        hints: Callable[[], Sequence[Hint]],
        cost_s: Callable[["SearchState", Candidate | None], float],
    ) -> None:
        """Makes the strategy. Each of `problems` comes with its finals, and about how many valid configs it has."""
        self.device_op, self.history, self.cost_s = device_op, history, cost_s
        self.states = [SearchState(self, *each) for each in problems]
        builds = device_op.builds[: device_op.chosen]
        self.search = Search(
            spaces=[build.space for build in builds],
            defaults=[Candidate(position, build.default) for position, build in enumerate(builds)],
            problems=[state.view for state in self.states],
            budget=options.budget,
            seed=options.seed,
            timed=options.time_s is not None,
            hints=hints,
        )
        most_valid = max((state.valid_configs for state in self.states), default=0)
        self.effort = EFFORTS[options.effort]
        self.strategy = strategy = make_strategy(options.strategy, self.search, self.effort, most_valid)
        self.modeller = strategy if isinstance(strategy, Modelling) else None
        self.forecaster = strategy if isinstance(strategy, Forecasting) else None
        self.ignores_results = isinstance(strategy, Exhaustive)  # so it can be asked far ahead
        self.stops_itself = bool(device_op.search_mark) and not self.ignores_results and options.budget is None
        self.takes_turns = bool(self.modeller) and not self.search.timed  # --time has its own way to choose
        screens = options.follows_effort and self.effort.screens_spills and not self.ignores_results
        self.spill_screens = {solver: SpillScreen() for solver in range(device_op.chosen) if screens}
        self.model_jobs = 0  # that are out
        # Sums over the states, which keep them up to date, so that a progress report visits none.
        self.spent = sum(state.spent for state in self.states)
        self.planned = sum(state.planned for state in self.states)
        self.ended = sum(state.has_ended for state in self.states)

    def next_model_job(self) -> Callable[[], object] | None:
        job = self.modeller.next_job() if self.modeller else None
        self.model_jobs += bool(job)
        return job

    def finish_model_job(self, result: object) -> None:
        assert self.modeller is not None
        self.model_jobs -= 1
        self.modeller.job_done(result)


class SearchState:
    """One problem's phase, results and pending tasks."""

    def __init__(self, plan: SearchPlan, problem: Problem, finals: RecalledFinals, valid_configs: int) -> None:
        self.plan, self.problem, self.device_op, self.valid_configs = plan, problem, problem.device_op, valid_configs
        self.finals, self.past, self.residency = finals, _NO_TRIALS, Residency()
        self.view = SearchProblem(
            number=problem.number,
            geometry=problem.geometry,
            weight=problem.weight,
            solvers=problem.solvers,
            is_valid=problem.is_valid,
            is_tried=self.is_tried,
            cost_s=partial(plan.cost_s, self),
        )
        self.phase = Phase.SEARCHING
        self.failure: GeometryFailure | None = None
        self.cut_short = False  # --time ended its search, and there was more to try
        self.has_overturned = False  # a final has shown a result to be false
        self.awaits_strategy = False  # which had too little when it was last asked
        self.reserved = 0  # trials kept back for the other geometries' winners
        self.before_edit: Sequence[Candidate] = ()  # until it is known whether the edit changed a binary

        self.spent = 0  # results of the chosen solvers
        self.results: dict[Candidate, Trial | PastTrial] = {}
        self.best: Candidate | None = None
        self.best_us: float | None = None
        self.default_us: float | None = None
        self._best_score = math.inf
        self._barred: set[Candidate] = set()
        self._dropped: set[Candidate] = set()  # hopeless, and never measured
        self._outcomes: dict[str, Outcome] = {}  # of this run, by executable

        self.pending: dict[Candidate, Task | None] = {}  # from being proposed until its result
        self.compiling = 0  # pending tasks without a binary
        self.ready: deque[Task] = deque()  # for a rank
        self.finalists: Sequence[Task] = ()  # while its final waits for a rank
        self._proposed: deque[Candidate] = deque()
        self._originals: dict[str, Task] = {}  # pending tasks, by executable
        if finals.closed_after is not None:
            final = finals.standing[0]
            self.phase, self.spent = Phase.DONE, finals.closed_after
            self.best, self.best_us = finals.incumbents[0], final.contestants[final.winner].time_us

    # Queries

    @property
    def has_ended(self) -> bool:
        return self.phase in _ENDED

    @property
    def is_before_final(self) -> bool:
        return self.phase in _BEFORE_FINAL

    @property
    def planned(self) -> int:
        """How many trials it takes in all: an estimate, until it ends."""
        return self.spent if self.has_ended else max(self.spent, self._estimate)

    @cached_property
    def _estimate(self) -> int:
        typical = self.plan.effort.typical_trials(len(self.plan.states))
        most = self.problem.budget or (typical if self.plan.stops_itself else self.valid_configs)
        return max(min(self.valid_configs, 0 if self.device_op.is_retiming else most), len(self.problem.defaults))

    @cached_property
    def known_footprint(self) -> int:
        """Its bytes on a rank, if a solver can tell before its datasets are made. Otherwise 0."""
        return max((self.device_op.builds[n].known_footprint(self.problem.g) for n in self.problem.solvers), default=0)

    @property
    def has_tried_all(self) -> bool:
        """Whether no valid config is left, as after an exhaustive run."""
        search = self.plan.search
        is_likely = self.spent >= self.valid_configs and all(map(can_list, search.spaces))
        return is_likely and not Exhaustive(search).ask(self.view, 1)

    def is_tried(self, candidate: Candidate) -> bool:
        """Whether the config has a result, is pending, was dropped, or belongs to another shard."""
        if candidate in self.results or candidate in self.pending or candidate in self._dropped:
            return True
        build, part = self.device_op.builds[candidate.solver], self.problem.part
        return part.parts > 1 and not part.holds(build.name, build.space.key(candidate.config))

    def is_required(self, candidate: Candidate) -> bool:
        """Whether the config is measured whatever the budget and the time."""
        problem = self.problem
        return candidate in problem.defaults or candidate in problem.substitutes or candidate in self.finals.incumbents

    @property
    def max_error(self) -> float | None:
        """The run's --max-error. `bench` has none, and keeps the one under which its winners were selected."""
        if not self.device_op.is_retiming:
            return self.device_op.max_error
        return min((final.max_error for final in self.finals.standing if final.max_error is not None), default=None)

    def admits(self, error: float | None) -> bool:
        """Whether a result is known to be within `max_error`. Under `bench`, an unknown one waits for the final."""
        if (limit := self.max_error) is None:
            return True
        return self.device_op.is_retiming if error is None else error <= limit

    def is_inexact(self, result: Trial | PastTrial | Outcome) -> bool:
        """Whether it works, and --max-error refuses it. That bars it from this run only."""
        return result.status == Status.OK and not self.admits(result.error)

    def is_wanted(self, task: Task) -> bool:
        return self.pending.get(task.candidate) is task

    def working(self) -> list[tuple[float, Candidate]]:
        """The configs that work, each after its score."""
        results = self.results.items()
        return [
            (score(r.time_us, r.energy_uj), c) for c, r in results if r.time_us is not None and c not in self._barred
        ]

    # Transitions between phases

    def ask(self, limit: int) -> bool:
        """Asks the strategy, and drains once it or the budget is exhausted. Returns whether it proposed anything."""
        if self.problem.budget is not None:
            limit = min(limit, self.problem.budget - self.reserved - self.spent - len(self.pending))
        candidates = self.plan.strategy.ask(self.view, limit) if limit > 0 else None
        self.propose(candidates or ())
        self.awaits_strategy = not candidates or len(candidates) < limit
        self._enter(Phase.DRAINING if candidates is None else Phase.SEARCHING, Phase.SEARCHING)
        return bool(candidates)

    def drain(self) -> None:
        """Stops proposing, and gives up the trials kept back for other geometries' winners."""
        self._enter(Phase.DRAINING, *_BEFORE_FINAL)
        self.reserved = 0

    def cut_off(self) -> None:
        """Drains because time is up, dropping the optional tasks. What ranks already have still comes back."""
        self.cut_short |= self.phase == Phase.SEARCHING
        for task in [*self.ready, *(task for task in self.pending.values() if task and not task.executable)]:
            if not any(self.is_required(one.candidate) for one in (task, *task.duplicates)):
                self.cut_short = True
                self._originals.pop(task.executable, None)
                for one in (task, *task.duplicates):
                    del self.pending[one.candidate]
        self.ready = deque(filter(self.is_wanted, self.ready))
        self.drain()

    def settle_edit(self) -> None:
        """Repeats the old search, and drains, if an edit left the defaults' and winner's binaries as they were."""
        if not self.pending and not self.cut_short:
            self.propose(self.before_edit)
            self.drain()
        self.before_edit = ()

    def park(self) -> None:
        self._enter(Phase.PARKED, *_BEFORE_FINAL)

    def unpark(self, winners: Iterable[Candidate]) -> None:
        """Proposes the other geometries' winners. The strategy gets what is left of a budget."""
        self._enter(Phase.DRAINING if self.problem.budget is None else Phase.SEARCHING, Phase.PARKED)
        self.propose(winners)
        self.reserved = 0

    def begin_final(self, finalists: Sequence[Task]) -> None:
        self._enter(Phase.FINAL, Phase.SEARCHING, Phase.DRAINING)
        self.finalists = finalists

    def cancel_final(self) -> None:
        """Goes back a step, so that the final is held again with whoever leads then."""
        self._enter(Phase.DRAINING, Phase.FINAL)
        self.finalists = ()

    def end(self, failure: GeometryFailure | None = None, out_of_time: bool = False) -> None:
        """Ends the problem, and keeps only what progress reports need, so that memory does not grow with the run."""
        self.plan.planned -= self.planned - self.spent
        self.plan.ended += 1
        self._enter(Phase.FAILED if failure else Phase.DONE, *_BEFORE_FINAL, Phase.FINAL)
        self.failure, self.cut_short = failure, self.cut_short or out_of_time
        self.past, self.results, self._outcomes, self.pending, self._originals = _NO_TRIALS, {}, {}, {}, {}
        self._proposed, self.ready, self.finalists = deque(), deque(), ()

    def _enter(self, phase: Phase, *sources: Phase) -> None:
        assert self.phase in sources, f"a problem cannot go from {self.phase} to {phase}"
        self.phase = phase

    # A candidate's path, in order

    def resume(self, past: RecalledTrials) -> None:
        self.past, self.before_edit, self._barred = past, past.before_edit, set(past.barred)
        for candidate, trial in past.results.items():
            self.accept(candidate, trial)

    def reserve(self, trials: int) -> None:
        self.reserved = trials

    def propose(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            if candidate not in self.results and candidate not in self.pending and candidate not in self._dropped:
                self.pending[candidate] = None
                self._proposed.append(candidate)

    def next_proposed(self) -> Candidate | None:
        return self._proposed.popleft() if self._proposed else None

    def track(self, task: Task) -> None:
        self.pending[task.candidate] = task

    def count_compiling(self, change: int) -> None:
        self.compiling += change

    def drop_if_hopeless(self, task: Task) -> bool:
        """Gives up a built task that spills too much to win. It leaves no trial, so a longer search may measure it."""
        candidate, screen = task.candidate, self.plan.spill_screens.get(task.candidate.solver)
        if not (self.best and screen and screen.is_hopeless(task.resources.spill_bytes)):
            return False
        if candidate in self.results or self.is_required(candidate) or task.executable in self.past.by_executable:
            return False
        del self.pending[candidate]
        self._dropped.add(candidate)
        self.plan.strategy.tell(self.view, candidate, None)
        return True

    def learn_spills(self, task: Task, outcome: Outcome) -> None:
        screen = self.plan.spill_screens.get(task.candidate.solver)
        if screen and self.best and outcome.time_us:
            speed = self._best_score / score(outcome.time_us, outcome.energy_uj)
            screen.learn(task.binary, task.resources.spill_bytes, speed)

    def enqueue(self, task: Task) -> Outcome | PastTrial | None:
        """Queues a built task for a rank, unless the same executable is pending or known. Returns a known result."""
        if task.candidate in self.results:  # a finalist
            del self.pending[task.candidate]
        elif known := self._outcomes.get(task.executable) or self.past.by_executable.get(task.executable):
            return known
        elif original := self._originals.get(task.executable):
            original.duplicates.append(task)
        else:
            if task.binary:
                self._originals[task.executable] = task
            # The defaults go first, so that there is a leader to race against.
            (self.ready.appendleft if self.is_required(task.candidate) else self.ready.append)(task)
        return None

    def take(self, count: int) -> Sequence[Task]:
        """Hands out `count` ready tasks, or in a final all of the finalists."""
        if self.phase != Phase.FINAL:
            return [self.ready.popleft() for _ in range(count)]
        finalists, self.finalists = self.finalists, ()
        return finalists

    def put_back(self, tasks: Sequence[Task]) -> None:
        if self.phase == Phase.FINAL:
            self.finalists = tasks
        else:
            self.ready.extendleft(reversed(tasks))

    def share(self, task: Task, outcome: Outcome) -> None:
        """Keeps a measured outcome for later tasks with the same executable."""
        if self._originals.pop(task.executable, None):
            self._outcomes[task.executable] = outcome

    def accept(self, candidate: Candidate, trial: Trial | PastTrial) -> None:
        """Takes a first result, or one from the final that overturns it."""
        is_new = candidate not in self.results
        self.results[candidate] = trial
        self.pending.pop(candidate, None)
        is_wrong = trial.status == Status.WRONG_RESULT or trial.executable in self.past.barred_executables
        if is_wrong or self.is_inexact(trial):
            self._barred.add(candidate)
        time_us = None if candidate in self._barred else trial.time_us
        own = None if time_us is None else score(time_us, trial.energy_uj)
        if is_new and candidate.solver < self.device_op.chosen:
            self.plan.planned += self.spent == self.planned
            self.plan.spent += 1
            self.spent += 1
            self.plan.strategy.tell(self.view, candidate, own)
        if candidate in self.problem.defaults[:1]:
            self.default_us = time_us
        if own is not None and own < self._best_score:
            self.best, self.best_us, self._best_score = candidate, time_us, own
        elif candidate == self.best:
            self._best_score, self.best = min(self.working(), default=(math.inf, None))
            self.best_us = self.results[self.best].time_us if self.best else None

    def accept_final(self, final: Final) -> None:
        winner = final.contestants[final.winner]
        self.best, self.best_us = self.device_op.candidate(winner.solver, winner.config), winner.time_us
        self.default_us = None if final.default is None else final.contestants[final.default].time_us
