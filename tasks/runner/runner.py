"""A rank's work: checks and times batches of configs, on whichever back end it was given."""

import math
import pickle
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from warptune.tasks.core.errors import SetupError, SpecError, describe_exception
from warptune.tasks.core.records import HOST_BOUND, Status
from warptune.tasks.core.values import Values, as_text
from warptune.tasks.runner import audit
from warptune.tasks.runner.agreement import BUG, with_agreed_results
from warptune.tasks.runner.device.arena import Arena
from warptune.tasks.runner.device.arena_cache import ArenaCache
from warptune.tasks.runner.device.backend import Backend, BoundKernel, CorruptedError, EnergyMeter, LaunchError
from warptune.tasks.runner.device.buffers import FIRST_POISON, SECOND_POISON
from warptune.tasks.runner.final_runner import SMALL_BYTES, FinalRunner
from warptune.tasks.runner.finals import AnySampler
from warptune.tasks.runner.messages import (
    CHARGED,
    FIRST_CALL_S,
    Batch,
    DeviceSlot,
    GeometryFailure,
    Job,
    Outcome,
    Report,
    RunnerSettings,
)
from warptune.tasks.runner.program_runner import ProgramError, ProgramSampler
from warptune.tasks.runner.timing import (
    AGAIN,
    EmulatedSampler,
    KernelSampler,
    ThrottleMonitor,
    WrongResultError,
    reject,
)
from warptune.tasks.runner.watchdog import Watchdog
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.dataset import RECHECK_SEED, SEARCH_SEED, Dataset
from warptune.tasks.spec.dataset.arguments import as_given
from warptune.tasks.spec.dataset.expected import with_pooled_scales
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import CompiledSolver, Cuda, Python, Solver

_WARNINGS_EVERY_S = 5.0
_ON_FRESH_INPUTS = "on fresh inputs after its timing, "
# Unseen inputs are made on the rank: freely within the first bounds, sparingly within the second, and beyond, never.
_CHEAP_S, _CHEAP_BYTES = 0.1, 64 << 20
_AFFORDABLE_S, _AFFORDABLE_BYTES = 5.0, 1 << 30


class DatasetLostError(Exception):
    """A dataset went with its node. The argument is its seed."""


_FAILURES = (WrongResultError, LaunchError, MemoryError, ProgramError)


class Runner:
    """Checks and times batches of configs on one device."""

    def __init__(
        self, backend: Backend, operations: Mapping[str, Operation], settings: RunnerSettings, watchdog: Watchdog
    ) -> None:
        self._backend, self._operations, self._settings, self._watchdog = backend, operations, settings, watchdog
        self._arenas = ArenaCache(backend, partial(with_agreed_results, backend, watchdog, settings.timeout_s))
        self._throttle = ThrottleMonitor(backend)
        self._binaries: dict[str, bytes] = {}
        self._modules: dict[str, object] = {}
        self._archives: dict[str, Path] = {}
        self._warnings: list[str] = []  # for the next report
        self._notes: dict[str, None] = {}  # for the next report, each once
        self._gang: tuple[DeviceSlot, ...] = ()
        self.has_room = True  # for all datasets of the batch's geometry at once
        self._confirmed_us: dict[int, float] = {}  # by problem: the leader's time when a lead was last confirmed
        self._meter: EnergyMeter | None = None
        self._sections: defaultdict[str, float] = defaultdict(float)
        self._section_started = self._warned_at = 0.0

    def run(self, batch: Batch, binaries: Mapping[str, bytes], fetch: Callable[[int], Dataset]) -> Iterator[Report]:
        """Reports on a batch as it goes.

        `binaries` are those that this rank has not been sent before. `fetch` gives a dataset by its seed.
        """
        self._binaries.update(binaries)
        self._gang = batch.gang
        self._watchdog.working_on(batch.problem)
        self._section_started = reported_at = time.perf_counter()
        outcomes: list[Outcome] = []
        failure = lost_dataset = None
        try:
            for outcome in self._steps(batch, fetch):
                outcomes += [outcome] if outcome else []
                if time.perf_counter() - reported_at > batch.report_every_s and not (batch.final and outcomes):
                    yield self._report(outcomes)
                    outcomes, reported_at = [], time.perf_counter()
        except CorruptedError as error:
            self._watchdog.abandon(str(error))
        except DatasetLostError as error:
            lost_dataset = error.args[0]
        except (SpecError, SetupError) as error:
            failure = GeometryFailure(str(error), bad_spec=True, bad_machine=isinstance(error, SetupError))
        except MemoryError as error:
            failure = GeometryFailure(f"it does not fit in the device's memory: {error}".removesuffix(": "))
        self._watchdog.working_on(None)
        self._end_section("setup")
        yield replace(self._report(outcomes), last=True, failure=failure, lost_dataset=lost_dataset)

    def _steps(self, batch: Batch, fetch: Callable[[int], Dataset]) -> Iterator[Outcome | None]:
        """The batch's outcomes, with a None between them as a sign of life."""
        self._arenas.release(batch.release)
        for problem in batch.release:
            self._confirmed_us.pop(problem, None)
        self._meter = self._backend.energy_meter() if batch.with_energy else None
        operation, g = self._operations[batch.operation], Values(batch.geometry)
        workspaces = sum({job.workspace or 0 for job in batch.jobs})

        def dataset(seed: int) -> Dataset:
            if seed < 0:
                return fetch(RECHECK_SEED).further[~seed]
            return with_pooled_scales(fetch(seed), partial(fetch, RECHECK_SEED if seed == SEARCH_SEED else SEARCH_SEED))

        def inputs(seed: int) -> Arena:
            """The arena of a seed; `~n` stands for the operation's `check_arguments[n]`."""
            with self._watchdog.outside_job():
                return self._arenas.get(batch.problem, seed, operation, g, partial(dataset, seed), workspaces)

        self._notes |= dict.fromkeys(inputs(SEARCH_SEED).dataset.notes)
        self.has_room = self._arenas.has_room_for_several(inputs(SEARCH_SEED), workspaces)
        self._end_section("setup")
        yield None
        if batch.final:
            final = FinalRunner(self, batch, inputs)
            yield from final.run()
            self._notes |= dict.fromkeys(final.notes)
            self._arenas.release([batch.problem])
            yield from final.outcomes()
            return
        leader_us = batch.leader_us
        max_error = math.inf if self._settings.max_error is None else self._settings.max_error
        for job in batch.jobs:
            outcome = self._trial(job, inputs, leader_us, batch.problem)
            if outcome.time_us is not None and (outcome.error or 0) <= max_error:
                leader_us = min(outcome.time_us, leader_us or outcome.time_us)
            self.cool_down()
            yield outcome

    def _trial(self, job: Job, inputs: Callable[[int], Arena], leader_us: float | None, problem: int) -> Outcome:
        arena = inputs(SEARCH_SEED)
        arena.free_workspaces(keep=job.workspace)
        try:
            sampler = self.checked(job, arena, leader_us)
            accuracy = {} if self._settings.max_error is None else self.accuracy(arena)
            self._end_section("check")
            sampler.race(None if job.baseline else leader_us)
            self.take_energy(sampler)
            self._end_section("timing")
            reject(arena.find_damage(), AGAIN + "it ")
            if isinstance(sampler, KernelSampler) and (self._meter or self._leads_far(sampler, leader_us, problem)):
                self._confirm_lead(sampler, inputs, math.inf if self._meter else leader_us or math.inf)
                self._confirmed_us[problem] = min(sampler.time_us, leader_us or math.inf)
            return self.outcome(job, sampler)._replace(reference_fault=arena.dataset.reference_fault, **accuracy)
        except _FAILURES as error:
            return self._failed(job, inputs(SEARCH_SEED), error)
        finally:
            self._end_section("check")

    def _leads_far(self, sampler: KernelSampler, leader_us: float | None, problem: int) -> bool:
        """Whether a false time could cost honest configs their samples. A long kernel's rivals get few anyway."""
        if not sampler.is_short or leader_us is None:
            return sampler.is_short
        confirmed_us = max(self._confirmed_us.setdefault(problem, leader_us), leader_us)  # so that small leads add up
        return sampler.time_us < min(leader_us, confirmed_us / math.sqrt(self._backend.race_margin))

    def _confirm_lead(self, sampler: KernelSampler, inputs: Callable[[int], Arena], leader_us: float) -> None:
        """Times a config again as a final would, since as the leader a cheat would cut honest configs short."""
        if isinstance(sampler, EmulatedSampler):  # none is cut short
            return
        sampler.retake_checked()
        if sampler.time_us < leader_us:
            self.audit(sampler, matters=sampler.time_us * audit.UNSEEN_MARGIN < leader_us)
        if sampler.time_us < leader_us and self.has_room:
            sampler.use(inputs(RECHECK_SEED))
            sampler.take_checked(_ON_FRESH_INPUTS)
            sampler.samples.pop()  # its rivals are timed on the other inputs

    @contextmanager
    def attempt(self, job: Job, arena: Arena, failures: list[Outcome]) -> Iterator[None]:
        """One step of a final. A config's failure ends it, and is added to `failures`."""
        self._watchdog.start(job.id)
        try:
            yield
        except _FAILURES as error:
            failures.append(self._failed(job, arena, error))
        finally:
            self._end_section("finals")

    def accuracy(self, arena: Arena) -> dict[str, Any]:
        """The fields of an `Outcome` for the result that has just been checked."""
        if arena.operation.check:
            return {}
        return arena.dataset.accuracy(arena.download, whole=self._settings.max_error is not None)._asdict()

    def audit(self, sampler: KernelSampler, matters: bool = True) -> None:
        """Tests what checked samples cannot show. Costly unseen inputs are made only if its time `matters`."""
        if isinstance(sampler, EmulatedSampler):  # the other tests are of its time
            return audit.require_outputs_overwritten(sampler)
        audit.require_finished_on_return(sampler)
        audit.require_work_in_every_call(sampler)
        audit.require_outputs_overwritten(sampler)
        dataset = sampler.arena.dataset
        is_cheap = dataset.making_s <= _CHEAP_S and dataset.footprint <= _CHEAP_BYTES
        is_affordable = dataset.making_s <= _AFFORDABLE_S and dataset.footprint <= _AFFORDABLE_BYTES
        if not self.has_room or not (is_affordable if matters else is_cheap and dataset.footprint <= SMALL_BYTES):
            return
        unseen = partial(self._unseen, sampler.arena, sampler.may_compile)
        with suppress(MemoryError):  # the test's own copies, which are no config's fault
            if is_cheap or not audit.is_scalable(dataset) or not audit.is_as_fast_on(sampler, unseen(scaled=True)):
                audit.charge_for_remembering(sampler, unseen)

    def _unseen(self, original: Arena, may_compile: bool, scaled: bool = False) -> Arena | None:
        """New inputs in the arrays of `original`; None if there are none that would be a fair test."""
        make = audit.scaled_dataset if scaled else partial(audit.unseen_dataset, original.operation, original.g)
        try:
            with self._watchdog.outside_job():
                dataset = make(original.dataset)
            if may_compile and audit.layout_of(dataset.arguments) != audit.layout_of(original.dataset.arguments):
                return None
            return self._arenas.build(original.operation, original.g, dataset, original.memory)
        except (SpecError, MemoryError):  # no config's fault, and the spec may know only its first seeds
            return None

    def outcome(self, job: Job, sampler: AnySampler) -> Outcome:
        """A config's result. What the user should know of its time goes into the next report's warnings."""
        outcome, solver = sampler.outcome(job.id), f"{sampler.arena.operation.name}'s solver {job.solver}"
        if outcome.detail == HOST_BOUND:
            self._warnings.append(
                f"some times of {solver} are host-bound, so speed-ups over it "
                "include Python's own time. `show --trials` marks them."
            )
        elif outcome.detail.startswith(CHARGED):
            self._warnings.append(
                f"some configs of {solver} are faster on inputs that they have seen, so they are charged their time "
                "on new ones."
            )
        return outcome

    def checked(self, job: Job, arena: Arena, leader_us: float | None = None, when: str = "") -> AnySampler:
        """A sampler for a config that has just given the right result."""
        self._watchdog.start(job.id)
        solver = next(solver for solver in arena.operation.solvers if solver.name == job.solver)
        if isinstance(solver, Command):
            self._backend.require_room_for_programs()
            archive = self._archive(job.binary)
            self._prepared(solver, job, arena)
            return _checked(
                ProgramSampler(solver, Values(job.config), archive, self._gang, arena, self._settings), when
            )
        sampler = (EmulatedSampler if self._backend.device.platform.is_emulated else KernelSampler)(
            partial(self._kernel, solver, job), arena, self._settings, self._watchdog, self._throttle
        )
        # A Python solver's first call may compile or load a library, which says nothing of its speed.
        if isinstance(solver, Python):
            sampler.allow_first_call(FIRST_CALL_S if self._backend.device.platform.is_gpu else 0.0)
        elif leader_us is not None and not job.baseline:
            sampler.limit_by(leader_us)
        return _checked(sampler, when)

    def take_energy(self, sampler: AnySampler) -> None:
        if self._meter and isinstance(sampler, KernelSampler):
            sampler.take_energy(self._meter)

    def _kernel(self, solver: Solver, job: Job, arena: Arena) -> BoundKernel:
        workspace = None if job.workspace is None else self._arenas.workspace(arena, job.workspace)
        given = self._prepared(solver, job, arena)
        arguments = solver.parameters(given, workspace)
        if isinstance(solver, Python):
            call = solver.call_on(self._backend.device.kind)
            passed = solver.with_built(
                as_given(arena.operation, arguments), partial(self._module, job.binary, _unpickled)
            )
            return self._backend.bind_python(partial(call, arena.g, Values(job.config), **passed))
        module = self._module(job.binary, self._backend.load)
        for symbol, name in solver.constants.items() if isinstance(solver, Cuda) else ():
            self._backend.set_constant(module, symbol, given[name])
        entry = solver.entries[0] if isinstance(solver, CompiledSolver) else ""
        return self._backend.bind(module, entry, job.launches, arguments)

    def _prepared(self, solver: Solver, job: Job, arena: Arena) -> dict[str, Any]:
        allowance_s = FIRST_CALL_S * self._backend.device.platform.is_gpu
        with self._watchdog.deadline(self._settings.timeout_s, True, allowance_s) if solver.prepare else nullcontext():
            return self._arenas.prepare(arena, solver, Values(job.config))

    def _module(self, binary: str, load: Callable[[bytes], object]) -> Any:
        if binary not in self._modules:
            with self._watchdog.deadline(self._settings.timeout_s):  # loading runs a library's constructors
                self._modules[binary] = load(self._binaries[binary])
            del self._binaries[binary]
        return self._modules[binary]

    def _archive(self, binary: str) -> Path:
        if binary not in self._archives:
            path = Path(tempfile.mkdtemp(dir=self._watchdog.folder), "program.tar")
            path.write_bytes(self._binaries[binary])
            self._archives[binary] = path
            del self._binaries[binary]
        return self._archives[binary]

    def _failed(self, job: Job, arena: Arena, error: Exception) -> Outcome:
        if isinstance(error, WrongResultError):
            self._watchdog.let_threads_end()
        arena.restore_all()
        if isinstance(error, MemoryError):
            return Outcome(job.id, Status.OUT_OF_MEMORY, detail=str(error) or "out of memory")
        if isinstance(error, ProgramError):
            return Outcome(job.id, error.status, detail=str(error))
        status = Status.LAUNCH_ERROR if isinstance(error, LaunchError) else Status.WRONG_RESULT
        if status == Status.WRONG_RESULT and job.config and arena.dataset.odd_one_out == as_text(job.config):
            return Outcome(job.id, status, detail=f"{BUG}, in the config that the program ran: {error}")
        return Outcome(job.id, status, detail=str(error))

    def cool_down(self) -> None:
        if self._settings.cooldown_s:
            time.sleep(self._settings.cooldown_s)
            self._end_section("cooldown")

    def _end_section(self, name: str) -> None:
        now = time.perf_counter()
        self._sections[name] += now - self._section_started
        self._section_started = now

    def _report(self, outcomes: list[Outcome]) -> Report:
        warnings, self._warnings = list(dict.fromkeys(self._warnings)), []
        if time.monotonic() - self._warned_at > _WARNINGS_EVERY_S:
            warnings += self._backend.warnings()
            self._warned_at = time.monotonic()
        sections, self._sections = self._sections, defaultdict(float)
        notes, self._notes = tuple(self._notes), {}
        return Report(outcomes=tuple(outcomes), notes=notes, sections=dict(sections), warnings=tuple(warnings))


def _checked(sampler: AnySampler, when: str) -> AnySampler:
    sampler.arena.reset(SECOND_POISON if when else FIRST_POISON)
    sampler.run_once()
    reject(sampler.arena.find_fault(), when)
    return sampler


def _unpickled(binary: bytes) -> object:
    """What a Python solver's `build` gave."""
    try:
        return pickle.loads(binary)
    except Exception as error:
        raise LaunchError(f"the result of build cannot be unpickled: {describe_exception(error)}") from None
