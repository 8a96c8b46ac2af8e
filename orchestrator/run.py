"""One run, from planning to its snapshot."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import TYPE_CHECKING

from warptune.orchestrator import hardware, previews, summing_up
from warptune.orchestrator.beacon import Beacon
from warptune.orchestrator.cluster.parcel import pack
from warptune.orchestrator.cluster.seating import Needs, seat
from warptune.orchestrator.cluster.session import Session, is_ray_running
from warptune.orchestrator.gangs import widest_cpu_trial
from warptune.orchestrator.interrupts import stop_requests
from warptune.orchestrator.journal import Journal
from warptune.orchestrator.monitoring import Monitor
from warptune.orchestrator.options import Options
from warptune.orchestrator.planning import Planner
from warptune.orchestrator.preflight import preflight
from warptune.orchestrator.problem import Problem, Target
from warptune.orchestrator.progress import Observer
from warptune.orchestrator.results import GlobalLine, TuneResult
from warptune.orchestrator.scheduling.scheduler import Limits, Scheduler
from warptune.storage.perfdb import PerfDb
from warptune.storage.shapes import Shape
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.dataset import Dataset
from warptune.tasks.devices import Device, Kind, visible_gpus
from warptune.tasks.machine import physical_cores
from warptune.tasks.records import Record, RunState
from warptune.tasks.spec import Operation

if TYPE_CHECKING:
    from warptune.orchestrator.cluster.driver import Driver

_SHUTDOWN_S = 1.0  # kept back from --time


class Run:
    def __init__(
        self,
        workload: Mapping[Operation, Sequence[Shape]],
        spec: Path | None,
        options: Options,
        observer: Observer,
        started: float,
    ) -> None:
        """`started`: when the user's wait began, by `time.monotonic`."""
        self._spec, self._options, self._started = spec, options, started
        self._is_local = options.address is None and not is_ray_running()
        deadline = options.time_s and started + options.time_s - _SHUTDOWN_S
        self._scheduler = Scheduler(Limits(timeout_s=options.timeout_s, deadline=deadline))
        self.note = self._scheduler.ledger.note
        self._monitor = Monitor(observer, self._scheduler, started)
        self._cache = BinaryCache.from_environment()
        self._planner = Planner(workload, options, self.note)
        self._datasets: dict[Problem, Dataset] = {}
        self._stop = threading.Event()

    def execute(self) -> TuneResult:
        try:
            if self._options.dry_run:
                return self._dry_run()
            return self._compile_only() if self._options.compile_only else self._tune()
        finally:
            self._monitor.show_notes()

    def _tune(self) -> TuneResult:
        targets = self._local_targets() if self._is_local else []
        db = PerfDb.create(self._options.db)
        beacon = Beacon(db.path, [operation.name for operation in self._planner.workload], self._stop, self._started)
        self._monitor.add_observer(beacon)
        with beacon:
            return self._tune_into(Journal(db, self._options, self._scheduler, self._started, beacon.name_run), targets)

    def _tune_into(self, journal: Journal, targets: list[Target]) -> TuneResult:
        admissions = self._admit(targets, journal.db)
        has_work = not self._is_local or any(not self._scheduler.is_finished for _ in admissions)
        if has_work:
            self._preflight(targets)
        with stop_requests(self._stop):
            try:
                if targets:
                    journal.begin(targets)
                if has_work:
                    with self._ray(targets, admissions) as session:
                        if session:
                            self._measure(session, journal, targets)
            except BaseException as error:
                # A batch system signals all of a job's processes, so Ray may be gone before the driver has acted.
                if not (self._stop.is_set() and isinstance(error, Exception)):
                    journal.fail()
                    raise
            return journal.end(RunState.INTERRUPTED if self._stop.is_set() else RunState.FINISHED)

    def _measure(self, session: Session, journal: Journal, targets: list[Target]) -> None:
        def on_device(device: Device) -> None:
            if not any(target.device == device for target in self._scheduler.targets):
                found = self._planner.targets(device)
                journal.begin(found)
                for _ in self._admit(found, journal.db):
                    self._monitor.report("starting")

        if not targets:  # a cluster's devices are known only as its ranks start
            targets = [
                t for device in hardware.stand_ins(self._planner, self._options) for t in self._planner.targets(device)
            ]
            self._preflight(targets)
            self._datasets.clear()
        with self._driver(session, targets, journal.add, on_device) as driver:
            try:
                while not driver.is_finished and not self._stop.is_set():
                    driver.turn()
                    journal.tick()
                    phase = "tuning" if self._scheduler.ranks else "starting"
                    self._monitor.report(phase, driver.binaries.compiled, driver.binaries.cached)
            finally:
                journal.tuning_ended = time.monotonic()
                journal.compiled, journal.cached = driver.binaries.compiled, driver.binaries.cached
                journal.compile_wait_s, journal.cache_s = driver.compile_wait_s, driver.binaries.cache_s
                driver.save_results()
            self._monitor.report("saving", journal.compiled, journal.cached, force=True)

    def _dry_run(self) -> TuneResult:
        targets = self._preview(PerfDb.open(self._options.db) if PerfDb.exists(self._options.db) else None)
        reused = self._scheduler.ledger.reused
        plan = tuple(previews.plan_lines(targets))
        unsolved, notes = tuple(summing_up.unsolved(targets, ())), tuple(self._scheduler.ledger.notes)
        return TuneResult(db=str(self._options.db), reused=reused, plan=plan, unsolved=unsolved, notes=notes)

    def _compile_only(self) -> TuneResult:
        targets = self._preview(None)
        jobs = previews.compile_jobs(targets)
        missing = [job for job in jobs if self._options.retune or self._cache.get(job.key()) is None]
        compiled, cached = 0, len(jobs) - len(missing)
        if missing:
            with stop_requests(self._stop), self._ray(targets, iter(())) as session:
                if session:
                    from warptune.orchestrator.precompiling import compile_all  # only now may Ray be imported

                    with self._driver(session, targets, _discard, _discard) as driver:
                        compiled = compile_all(driver, missing, cached, self._monitor, self._stop, self.note)
        return TuneResult(
            state=RunState.INTERRUPTED if self._stop.is_set() else RunState.FINISHED,
            compiled=compiled,
            cached=cached,
            totals=GlobalLine(wall_s=time.monotonic() - self._started),
            notes=tuple(self._scheduler.ledger.notes),
        )

    def _preview(self, db: PerfDb | None) -> list[Target]:
        targets = self._local_targets()
        self._preflight(targets)
        for _ in self._admit(targets, db):
            pass
        return targets

    def _local_targets(self) -> list[Target]:
        devices = hardware.local_devices(self._planner, self._options, self.note)
        return [target for device in devices for target in self._planner.targets(device)]

    def _preflight(self, targets: Sequence[Target]) -> None:
        self._monitor.report("starting")
        for target in targets:
            self._datasets |= preflight(target)

    def _admit(self, targets: Sequence[Target], db: PerfDb | None) -> Iterator[None]:
        """Gives the scheduler one problem at each step, so that the caller can start Ray as soon as one needs it."""
        for target in targets:
            self._scheduler.add_target(target)
            for problem in self._planner.recalled(target, db):
                self._scheduler.add_problem(problem)
                yield

    @contextlib.contextmanager
    def _ray(self, targets: Sequence[Target], meanwhile: Iterator[None]) -> Iterator[Session | None]:
        """None if the run was stopped first."""
        kinds = self._kinds(targets)
        gpus = visible_gpus()[: self._options.ranks] if "cuda" in kinds else ()
        needs = self._needs(targets)
        seating = seat(physical_cores(), gpus, (self._options.ranks or needs.widest) * ("cpu" in kinds), needs)
        session = Session(self._options.address, seating.compilers + len(seating.seats))
        try:
            for _ in itertools.chain(meanwhile, iter(lambda: bool(wait([session.started], 0.05).done), True)):
                self._monitor.report("starting")
                if self._stop.is_set():
                    break
            if not self._stop.is_set():
                session.started.result()
            yield None if self._stop.is_set() else session
        finally:
            session.close()

    @contextlib.contextmanager
    def _driver(
        self,
        session: Session,
        targets: Sequence[Target],
        store: Callable[[Record], object],
        on_device: Callable[[Device], None],
    ) -> Iterator["Driver"]:
        from warptune.orchestrator.cluster.driver import Assignment, Driver

        assignment = Assignment(
            options=self._options,
            scheduler=self._scheduler,
            parcel=pack(list(self._planner.workload), self._spec),
            kinds=self._kinds(targets),
            toolchains={b.compiler: b.toolchain for t in targets for b in t.builds if b.compiler},
            needs=self._needs(targets),
            cache=self._cache,
            datasets=self._datasets,
            store=store,
            on_device=on_device,
        )
        with contextlib.closing(Driver(assignment, session.folder)) as driver:
            yield driver

    def _kinds(self, targets: Sequence[Target]) -> list[Kind]:
        return [] if self._options.compile_only else list(dict.fromkeys(target.device.kind for target in targets))

    def _needs(self, targets: Sequence[Target]) -> Needs:
        builds = [build for target in targets for build in target.builds[: target.chosen]]
        threads, compiles = any(build.is_threaded for build in builds), any(build.is_compiled for build in builds)
        return Needs(threads=threads, compiles=compiles, cores=self._options.cores, widest=widest_cpu_trial(targets))


def _discard(_: object) -> None:
    pass
