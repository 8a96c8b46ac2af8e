"""One run, from planning to its snapshot."""

import contextlib
import gc
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from warptune.orchestrator.cluster.placement import CpuNeeds, place_ranks
from warptune.orchestrator.cluster.session.connect import Session, cluster_address, is_ray_running
from warptune.orchestrator.cluster.spec_bundle import SpecBundle, pack
from warptune.orchestrator.compile_only import Precompiler
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.model.problem import DeviceOperation, Problem
from warptune.orchestrator.model.results import GlobalLine, TuneResult
from warptune.orchestrator.monitoring.heartbeat import Heartbeat
from warptune.orchestrator.monitoring.monitor import ProgressMonitor
from warptune.orchestrator.monitoring.progress import Observer
from warptune.orchestrator.output import summary
from warptune.orchestrator.output.recorder import Recorder
from warptune.orchestrator.planning import dry_run, hardware
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.planning.preflight import preflight
from warptune.orchestrator.planning.workload import Workload
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import FLUSH_EVERY_S
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.core.devices import Device, Kind, gpu_slots
from warptune.tasks.core.errors import ClusterError, OptionError
from warptune.tasks.core.host import physical_cores
from warptune.tasks.core.platform import HOST
from warptune.tasks.core.records import Record, RunState
from warptune.tasks.spec.dataset import Dataset

if TYPE_CHECKING:
    from warptune.orchestrator.cluster.driver import Driver

_SHUTDOWN_S, _SUMMARY_S = 1.0, 2e-5  # kept back from --time: once, and for each geometry
_MANY_GEOMETRIES, _OBJECTS_BETWEEN_COLLECTIONS = 2000, 100_000


class TuningRun:
    """Plans a workload, starts Ray if anything is left to do, and drives the scheduler to the end."""

    def __init__(
        self, workload: Workload, spec: Path | None, options: Options, observer: Observer | None, started: float
    ) -> None:
        """Takes as `started` the moment when the user's wait began, by `time.monotonic`."""
        options = replace(options, address=cluster_address(options.address))
        self._spec, self._options, self._started = spec, options, started
        self._is_local = options.address is None and not is_ray_running()
        if self._is_local and options.exclude:
            raise OptionError("--exclude names nodes of a cluster. Add --address, or leave it out.")
        self._geometries = sum(map(len, workload.values()))
        deadline = options.time_s and started + options.time_s - _SHUTDOWN_S - _SUMMARY_S * self._geometries
        self._scheduler = Scheduler(options.timeout_s, deadline, options.min_ranks)
        self.note = self._scheduler.ledger.note
        self._monitor = ProgressMonitor(observer, self._scheduler, started)
        self.add_observer = self._monitor.add_observer
        self._cache = BinaryCache.from_environment()
        self._planner = Planner(workload, options, self.note)
        self._datasets: dict[Problem, Dataset] = {}
        self._stop = threading.Event()
        self._planning = contextlib.ExitStack()  # closed when the driver starts

    def execute(self) -> TuneResult:
        try:
            with contextlib.ExitStack() as run, self._planning:
                if self._geometries >= _MANY_GEOMETRIES:
                    self._planning.enter_context(long_lived_objects(run))
                if self._options.dry_run:
                    return self._dry_run()
                return self._compile_only() if self._options.compile_only else self._tune()
        finally:
            self._monitor.show_notes()

    def _tune(self) -> TuneResult:
        device_ops = self._local_device_ops() if self._is_local else []
        db = PerfDb.create(self._options.db)
        names = [operation.name for operation in self._planner.workload]
        heartbeat = Heartbeat(db.path, names, self._stop, self._started)
        self._monitor.add_observer(heartbeat)
        with heartbeat:
            recorder = Recorder(db, self._options, self._scheduler, self._started, heartbeat.name_run)
            return self._tune_into(recorder, device_ops)

    def _tune_into(self, recorder: Recorder, device_ops: list[DeviceOperation]) -> TuneResult:
        # Only as many problems are admitted as it takes to find work. The rest follow while Ray starts.
        admissions = self._admit(device_ops, recorder.db)
        has_work = not self._is_local or any(not self._scheduler.is_finished for _ in admissions)
        if has_work or self._is_late():
            self._preflight(device_ops)
        with stop_requests(self._stop):
            try:
                if device_ops:
                    recorder.begin(device_ops)
                if self._is_local and self._is_late():
                    list(admissions)
                    self._scheduler.step(time.monotonic())  # ends those that were admitted in time
                elif has_work:
                    with self._ray(device_ops, admissions) as session:
                        if session:
                            self._measure(session, recorder, device_ops)
            except BaseException as error:
                # A batch system signals all of a job's processes, so Ray may be gone before the driver has acted.
                if not (self._stop.is_set() and isinstance(error, Exception)):
                    self._await_storage(recorder)
                    saved = recorder.fail()
                    if isinstance(error, ClusterError):
                        error.result = saved
                    raise
            state = RunState.INTERRUPTED if self._stop.is_set() else RunState.FINISHED
            self._await_storage(recorder)
            return recorder.end(state)

    def _await_storage(self, recorder: Recorder) -> None:
        while not self._stop.is_set() and recorder.is_awaiting_storage():
            self._monitor.report("saving", force=True)
            self._stop.wait(FLUSH_EVERY_S)

    def _measure(self, session: Session, recorder: Recorder, device_ops: list[DeviceOperation]) -> None:
        def on_device(device: Device) -> None:
            if device.id not in {plan.device_op.device.id for plan in self._scheduler.plans}:
                found = self._planner.device_ops(device)
                recorder.begin(found)
                for _ in self._admit(found, recorder.db):
                    if self._stop.is_set():
                        break
                    self._monitor.report("starting")

        if not device_ops:  # a cluster's devices are known only as its ranks start
            device_ops = self._device_ops(
                hardware.stand_ins(self._planner, self._options, self._expects_gpus, self.note)
            )
            self._preflight(device_ops)
            self._datasets.clear()
        with self._driver(session, device_ops, recorder.add, on_device) as driver:
            try:
                while not driver.is_finished and not self._stop.is_set():
                    driver.turn()
                    recorder.tick()
                    self._monitor.report("tuning" if self._scheduler.ranks else "starting")
            finally:
                recorder.tuning_ended = time.monotonic()
                driver.save_results()
            self._monitor.report("saving", force=True)
            if not self._stop.is_set():
                driver.require_all_devices_done()

    def _expects_gpus(self) -> bool:
        from warptune.orchestrator.cluster.membership import expects_gpus  # only now may Ray be imported

        def goes_on() -> bool:
            self._monitor.report("starting")
            return not (self._stop.is_set() or self._is_late())

        return expects_gpus(self._options, self._scheduler.ledger, goes_on)

    def _dry_run(self) -> TuneResult:
        self._preview(PerfDb.open(self._options.db) if PerfDb.exists(self._options.db) else None)
        reused = self._scheduler.ledger.reused
        plan = tuple(dry_run.plan_lines(self._scheduler.plans))
        unsolved = tuple(summary.unsolved(self._scheduler.states.values(), ()))
        notes = tuple(self._scheduler.ledger.notes)
        return TuneResult(db=str(self._options.db), reused=reused, plan=plan, unsolved=unsolved, notes=notes)

    def _compile_only(self) -> TuneResult:
        device_ops = self._preview(None)
        with stop_requests(self._stop), stop_at(self._scheduler.deadline, self._stop) as out_of_time:
            work = Precompiler(self._scheduler, self._monitor, self._stop)
            work.read_cache(self._cache, retry_refusals=self._options.retune)
            if work.missing and not self._stop.is_set():
                with self._ray(device_ops, iter(())) as session:
                    if session:
                        with self._driver(session, device_ops, lambda _: None, lambda _: None) as driver:
                            work.compile_missing(driver)
        stopped = RunState.PARTIAL if out_of_time.is_set() else RunState.INTERRUPTED
        return TuneResult(
            state=RunState.FINISHED if work.is_finished else stopped,
            compiled=self._scheduler.ledger.compiled,
            cached=self._scheduler.ledger.cached,
            binaries=tuple(work.lines()),
            failures=tuple(work.failures()),
            unsolved=(*summary.unsolved(self._scheduler.states.values(), ()), *work.unsolved()),
            totals=GlobalLine(wall_s=time.monotonic() - self._started),
            notes=tuple(self._scheduler.ledger.notes),
        )

    def _preview(self, db: PerfDb | None) -> list[DeviceOperation]:
        device_ops = self._local_device_ops()
        self._preflight(device_ops)
        list(self._admit(device_ops, db))
        return device_ops

    def _local_device_ops(self) -> list[DeviceOperation]:
        return self._device_ops(hardware.local_devices(self._planner, self._options, self.note))

    def _device_ops(self, devices: Sequence[Device]) -> list[DeviceOperation]:
        return [device_op for device in devices for device_op in self._planner.device_ops(device)]

    def _preflight(self, device_ops: Sequence[DeviceOperation]) -> None:
        self._monitor.report("starting")
        for device_op in device_ops:
            self._datasets |= preflight(device_op)

    def _admit(self, device_ops: Sequence[DeviceOperation], db: PerfDb | None) -> Iterator[object]:
        """Gives the scheduler one problem at each step, so that the caller can start Ray as soon as one needs it."""
        for device_op in device_ops:
            yield from self._planner.admit(device_op, self._scheduler, db, is_late=self._is_late)

    def _is_late(self) -> bool:
        """Whether --time leaves no room to measure anything."""
        deadline, options = self._scheduler.deadline, self._options
        return deadline is not None and time.monotonic() > deadline and not (options.dry_run or options.compile_only)

    @contextlib.contextmanager
    def _ray(self, device_ops: Sequence[DeviceOperation], meanwhile: Iterator[object]) -> Iterator[Session | None]:
        """Starts Ray, and takes the steps of `meanwhile` while it does. Gives None if the run was stopped first."""
        kinds = self._kinds(device_ops)
        gpus = gpu_slots(kinds)[: self._options.ranks]
        needs = self._needs(device_ops)
        layout = place_ranks(physical_cores(), gpus, (self._options.ranks or needs.widest) * (HOST in kinds), needs)
        session = Session(self._options.address, layout.compilers + len(layout.placements))
        try:
            while not self._stop.is_set() and (next(meanwhile, None) or not wait([session.started], 0.05).done):
                self._monitor.report("starting")
                if session.imported.is_set():
                    _ = self._bundle  # while Ray's processes come up
            if not self._stop.is_set():
                session.started.result()
            yield None if self._stop.is_set() else session
        finally:
            session.close()

    @contextlib.contextmanager
    def _driver(
        self,
        session: Session,
        device_ops: Sequence[DeviceOperation],
        store: Callable[[Record], object],
        on_device: Callable[[Device], None],
    ) -> Iterator["Driver"]:
        from warptune.orchestrator.cluster.driver import Assignment, Driver

        self._planning.close()
        assignment = Assignment(
            options=self._options,
            scheduler=self._scheduler,
            bundle=self._bundle,
            kinds=self._kinds(device_ops),
            toolchains={b.compiler: b.toolchain for t in device_ops for b in t.builds if b.compiler},
            needs=self._needs(device_ops),
            cache=self._cache,
            datasets=self._datasets,
            store=store,
            on_device=on_device,
        )
        with contextlib.closing(Driver(assignment, session.folder)) as driver:
            yield driver

    @cached_property
    def _bundle(self) -> SpecBundle:
        return pack(list(self._planner.workload), self._spec)

    def _kinds(self, device_ops: Sequence[DeviceOperation]) -> list[Kind]:
        return [] if self._options.compile_only else list(dict.fromkeys(one.device.kind for one in device_ops))

    def _needs(self, device_ops: Sequence[DeviceOperation]) -> CpuNeeds:
        builds = [build for device_op in device_ops for build in device_op.builds[: device_op.chosen]]
        threads, compiles = any(build.is_threaded for build in builds), any(build.is_compiled for build in builds)
        widest = hardware.widest_cpu_trial(device_ops, self._scheduler.states)
        return CpuNeeds(threads=threads, compiles=compiles, cores=self._options.cores, widest=widest)


@contextlib.contextmanager
def long_lived_objects(owner: contextlib.ExitStack) -> Iterator[None]:
    """Hides the objects made meanwhile from Python's cycle collector, until `owner` is closed.

    Problems last the whole run, and visiting them again and again costs more than making them.
    """
    before = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, _OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.freeze()
        owner.callback(gc.unfreeze)
        gc.set_threshold(*before)


@contextlib.contextmanager
def stop_requests(requested: threading.Event) -> Iterator[None]:
    """Makes Ctrl-C, SIGTERM and SIGHUP set the event, and interrupt nothing: a second one cannot cut the saving."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                previous = signal.getsignal(number)
                if previous is not None and not (number == signal.SIGHUP and previous == signal.SIG_IGN):  # nohup
                    signal.signal(number, lambda *_: requested.set())
                    stack.callback(signal.signal, number, previous)
        yield


@contextlib.contextmanager
def stop_at(deadline: float | None, requested: threading.Event) -> Iterator[threading.Event]:
    """Sets the event at `deadline`, by `time.monotonic`. Gives another, which says that the deadline was the cause."""
    out_of_time = threading.Event()

    def expire() -> None:
        if not requested.is_set():
            out_of_time.set()
            requested.set()

    timer = threading.Timer((deadline or 0) - time.monotonic(), expire)
    if deadline:
        timer.start()
    try:
        yield out_of_time
    finally:
        timer.cancel()
