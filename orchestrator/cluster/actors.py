"""The code that runs in Ray's worker processes. Candidate kernels run nowhere else."""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from threadpoolctl import threadpool_limits

from warptune.orchestrator.cluster.placement import Placement
from warptune.orchestrator.cluster.spec_bundle import SpecBundle
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.builder.python import PythonBuilder
from warptune.tasks.compilers.jobs import Compiled, CompileJob, SourceTree
from warptune.tasks.compilers.lending import IdleCores, borrow_from
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.host import limit_output, pin_process
from warptune.tasks.core.leaks import LeakMeter
from warptune.tasks.core.lifeline import end_with_parent
from warptune.tasks.core.platform import platform_of, visibility
from warptune.tasks.core.values import Scalar, Values
from warptune.tasks.runner.device.backend import Backend
from warptune.tasks.runner.messages import Batch, GeometryFailure, PostMortem, RankInfo, Report, RunnerSettings
from warptune.tasks.runner.runner import DatasetLostError, Runner
from warptune.tasks.runner.watchdog import Watchdog, read_post_mortem, wait_for_end
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.dataset import Dataset, make_dataset
from warptune.tasks.spec.dataset.making import room_for_footprint

_FILES_STAY = (
    "\nData files do not travel to a cluster's nodes. Read them at the top of the spec, as with wt.read_array."
)
_BEHIND_RANKS = 10  # niceness


@dataclass(frozen=True, slots=True)
class NodeContext:
    """What every actor on a node is given."""

    node: str  # Ray's id for it
    host: str
    bundle: SpecBundle
    scratch: Path
    is_joined: bool = False  # to a cluster, so that errors must name it
    environment: tuple[tuple[str, str], ...] = ()  # the driver's settings, for a node that has none of its own


class WorkerActor:
    """Compiles candidates, and makes inputs and references. Never opens a GPU."""

    def start(self, context: NodeContext, cpus: tuple[int, ...], shares_cores: bool) -> None:
        os.environ.update(visibility())
        pin_process(cpus)
        if shares_cores:
            os.nice(_BEHIND_RANKS)
        folder = _enter_node(context)
        borrow_from(_idle_cores(context))
        self._is_joined = context.is_joined
        self._trees: dict[int, SourceTree] = {}
        self._operations = context.bundle.open(folder)
        self._builder = LocalBuilder(folder, PythonBuilder(self._operations, cloudpickle.dumps))

    def compile(self, job: CompileJob, tree: int) -> tuple[Compiled, float]:
        """A job's result, and the seconds that it took. Only the first job of each `tree` brings its files."""
        started = time.perf_counter()
        compiled = self._builder.compile(replace(job, tree=self._trees.setdefault(tree, job.tree)))
        return compiled, time.perf_counter() - started

    def fit_model(self, job: Callable[[], object]) -> object:
        return job()

    def prepare(
        self, operation: str, geometry: Mapping[str, Scalar], seed: int, with_reference: bool, witnesses: Any = ()
    ) -> tuple[int | GeometryFailure, Dataset | None]:
        """Makes a dataset. Its footprint goes to the driver, and the dataset stays here until a rank asks."""
        try:
            dataset = make_dataset(
                self._operations[operation], Values(geometry), seed, with_reference, room_for_footprint()
            )
        except SpecError as error:
            is_missing = self._is_joined and isinstance(error.__cause__, FileNotFoundError)
            return GeometryFailure(f"{error}{_FILES_STAY * is_missing}", bad_spec=True), None
        except MemoryError as error:
            return GeometryFailure(f"it does not fit in memory: {error}".removesuffix(": ")), None
        return dataset.footprint, replace(dataset, witnesses=witnesses)


class RankActor:
    """Loads all that it can in `prepare` and leaves the device alone until `start`, so that it can wait as a spare."""

    def prepare(self, context: NodeContext, placement: Placement, settings: RunnerSettings) -> None:
        os.environ.update(visibility(placement.kind, placement.gpu))
        if placement.cpus:
            os.environ["OMP_NUM_THREADS"] = str(len(placement.cpus))
        self._context, self._placement, self._settings = context, placement, settings
        self._folder = _enter_node(context)
        self._operations = context.bundle.open(self._folder)
        self._open_backend: Callable[..., Backend] = platform_of(placement.kind).open_backend
        platform_of(placement.kind).preload()
        # A gang's ranks look idle while its program runs on their cores.
        has_gangs = any(isinstance(one, Command) for op in self._operations.values() for one in op.solvers)
        self._lender = _idle_cores(context) if placement.lends_cores and not has_gangs else None

    def start(
        self, rank: int, killed: bool, former_bytes: int, pause_s: float, prepared: None
    ) -> tuple[RankInfo, PostMortem]:
        """Opens the device, and reports how the rank's previous process died. `killed`: the driver ended it.

        `former_bytes` was its capacity. `prepared` is the result of `prepare`, so that its error becomes this call's.
        """
        time.sleep(pause_s)
        path = self._context.scratch / f"rank{rank}"
        wait_for_end(path)
        backend = self._backend(former_bytes)  # first, so that a failure leaves the post-mortem to the next attempt
        death = read_post_mortem(path, killed)
        watchdog = Watchdog(path)
        watchdog.take_over_signals()
        limit_output(keeps_start=self._context.is_joined)  # an embedded Ray's logs go with the run
        self._leaks = LeakMeter()
        self._runner = Runner(backend, self._operations, self._settings, watchdog)
        self._telemetry = backend.telemetry
        self._lend()
        host = socket.gethostname()
        return RankInfo(
            device=backend.device, host=host, slot=backend.slot, capacity_bytes=backend.capacity_bytes
        ), death

    def run(self, batch: Batch, binaries: Mapping[str, bytes], datasets: Mapping[int, Any]) -> Iterator[Report]:
        """Measures a batch. `datasets` are object references, by seed."""

        def fetch(seed: int) -> Dataset:
            try:
                dataset: Dataset = ray.get(datasets[seed])
            except RayError:
                raise DatasetLostError(seed) from None
            self._leaks.hold(batch.problem, seed, dataset.footprint)
            return dataset

        if self._lender:
            self._lender.reclaim(self._placement.cpus)
            self._telemetry()  # so that the wait for its own core does not count against the first sample
        self._leaks.release(batch.release)
        for report in self._runner.run(batch, binaries, fetch):
            yield replace(report, leaked_bytes=self._leaks.leaked_bytes()) if report.last else report
        self._lend()

    def _lend(self) -> None:
        if self._lender:
            self._lender.lend(self._placement.cpus)

    def _backend(self, former_bytes: int) -> Backend:
        place, operations = self._placement, self._operations.values()
        if place.cpus:
            pin_process(place.cpus)
            threadpool_limits(len(place.cpus))
        if place.openmp:  # two spinning threads that land on one core are a thousand times slower
            os.environ.setdefault("OMP_PROC_BIND", "true")
        return self._open_backend(operations, self._settings.solvers, self._folder, place.neighbours, former_bytes)


def _idle_cores(context: NodeContext) -> IdleCores:
    return IdleCores(context.scratch / "compilers")


def _enter_node(context: NodeContext) -> Path:
    end_with_parent()  # or a busy actor holds its GPU for seconds after its raylet has been killed
    for name, value in context.environment:
        os.environ.setdefault(name, value)
    folder = tempfile.mkdtemp(dir=context.scratch)
    os.environ.setdefault("TRITON_HOME", folder)  # for a Python solver that launches a Triton kernel
    return Path(folder)
