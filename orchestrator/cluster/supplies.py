"""What the worker pool supplies to a run: binaries, datasets and the strategies' fitted models."""

import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from threadpoolctl import threadpool_limits

from warptune.orchestrator.cluster.actors import NodeContext
from warptune.orchestrator.cluster.worker_pool import MODELLING, PREPARING, Doubt, PoolJob, Worker, WorkerPool
from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.planning.preflight import needs_host_reference
from warptune.orchestrator.planning.witnesses import WitnessSearch
from warptune.orchestrator.scheduling.pipeline import Ledger
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.scheduling.state import SearchPlan
from warptune.tasks.builder.compile import Kernels, kernels_in
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.errors import call_spec
from warptune.tasks.core.platform import platform_of
from warptune.tasks.core.records import Status, cause_of
from warptune.tasks.core.values import digest
from warptune.tasks.runner.messages import GeometryFailure
from warptune.tasks.spec.dataset import SEARCH_SEED, Dataset, Witness

# Its digest, empty if there is none; the log; the seconds that it took; and its kernels.
OnBinary = Callable[[str, str, float, Kernels], None]

_COMPILE_LIMIT_S, _PREPARE_LIMIT_S = 120.0, 1800.0  # or this many times --timeout's default, if it was raised

_MODEL_LIMIT_S = 600
_MANY_NODES = 8  # are asked before a failure is believed that a missing file or a lack of memory could explain


def compile_capability(kind: str, target: str) -> str:
    """What a worker must offer to compile for a target: the platform's compiler, or that very device."""
    return kind if platform_of(kind).cross_compiles else target


def on_hosts(failure: str, hosts: str) -> str:
    """Adds to a failure's text where on a cluster it happened."""
    return f"{failure}\nThis happened on {hosts}." if hosts else failure


def _doubt_of_compiler(compiled: Compiled) -> Doubt | None:
    if compiled.binary is not None:
        return None
    return Doubt(cause_of(Status.COMPILE_ERROR, compiled.log), 2 if compiled.repeatable else _MANY_NODES)


def _doubt_of_dataset(answer: int | GeometryFailure) -> Doubt | None:
    return Doubt(answer.reason.partition("\n")[0], _MANY_NODES) if isinstance(answer, GeometryFailure) else None


class Binaries:
    """Gets binaries from the cache or the pool, and keeps them in a file: the cache may drop them."""

    def __init__(
        self, pool: WorkerPool, cache: BinaryCache, ledger: Ledger, patience: float, retry_refusals: bool
    ) -> None:
        self._pool, self.cache, self._patience, self._retry_refusals = pool, cache, patience, retry_refusals
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}  # length and offset, by digest
        self._waiting: dict[str, list[OnBinary]] = {}
        self._ledger = ledger

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def request(self, job: CompileJob, on_binary: OnBinary) -> None:
        key = job.key()
        if key in self._waiting:
            return self._waiting[key].append(on_binary)
        self._waiting[key] = [on_binary]
        started = time.perf_counter()
        hit = self.cache.get(key)
        self._ledger.cache_s += time.perf_counter() - started
        if hit and not (hit.binary is None and self._retry_refusals):
            self._ledger.cached += 1
            return self._deliver(job, key, hit, 0.0)

        def built(compiled: Compiled, seconds: float = 0.0) -> None:
            if compiled.binary is None and not compiled.repeatable:
                compiled = replace(compiled, log=on_hosts(compiled.log, pool_job.hosts))
            self._built(job, key, compiled, seconds)

        pool_job = PoolJob(
            capability=compile_capability(job.kind, job.target),
            call=partial(self._pool.compile_call, job),
            on_value=lambda answer: built(*answer),
            on_failure=lambda why: built(Compiled(None, f"the compiler failed: {why}", repeatable=False)),
            doubt=lambda answer: _doubt_of_compiler(answer[0]),
            limit_s=_COMPILE_LIMIT_S * self._patience,
            may_queue=True,
        )
        self._pool.submit(pool_job)

    def read(self, binary: str) -> bytes:
        return os.pread(self._spool.fileno(), *self._places[binary])

    def close(self) -> None:
        self._spool.close()

    def _built(self, job: CompileJob, key: str, compiled: Compiled, seconds: float = 0.0) -> None:
        self._ledger.compiled += 1
        if compiled.repeatable:
            self.cache.put(key, compiled)
        self._deliver(job, key, compiled, seconds)

    def _deliver(self, job: CompileJob, key: str, compiled: Compiled, seconds: float) -> None:
        name = "" if compiled.binary is None else digest(compiled.binary, size=16)
        if compiled.binary is not None and name not in self._places:
            self._places[name] = len(compiled.binary), self._spool.tell()
            self._spool.write(compiled.binary)
            self._spool.flush()
        kernels = kernels_in(job, compiled.binary)
        for on_binary in self._waiting.pop(key):
            on_binary(name, compiled.log, seconds, kernels)


class Datasets:
    """Has datasets made. They stay in Ray's object store, so they outlive a rank and never pass the driver."""

    def __init__(
        self, pool: WorkerPool, scheduler: Scheduler, binaries: Binaries, made: dict[Problem, Dataset], patience: float
    ) -> None:
        """Takes as `made` the search datasets that the driver already has."""
        self._pool, self._scheduler, self._made, self._patience = pool, scheduler, made, patience
        self._binaries = binaries
        self._references: dict[int, dict[int, Any]] = {}  # by problem and seed

    def prepare(self, problem: Problem, seed: int) -> None:
        self._references.setdefault(problem.id, {})
        if not problem.device_op.operation.is_checked_by_agreement:
            return self._make(problem, seed, ())

        def compile_job(job: CompileJob, on_compiled: Callable[[Compiled], None]) -> None:
            read = self._binaries.read
            self._binaries.request(job, lambda name, log, *_: on_compiled(Compiled(read(name) if name else None, log)))

        def on_failure(why: str) -> None:
            self._scheduler.on_geometry_failed(problem, GeometryFailure(why))

        WitnessSearch(problem, compile_job, partial(self._make, problem, seed), on_failure).start()

    def _make(self, problem: Problem, seed: int, witnesses: tuple[Witness, ...]) -> None:
        references = self._references.get(problem.id, {})
        if seed == SEARCH_SEED and (dataset := self._made.pop(problem, None)):
            references[seed] = ray.put(replace(dataset, witnesses=witnesses))
            return self._scheduler.on_prepared(problem, seed, dataset.footprint)

        def call(worker: Worker) -> Any:
            device_op, method = problem.device_op, worker.actor.prepare.options(num_returns=2)
            answer, references[seed] = method.remote(
                device_op.operation.name, problem.geometry, seed, needs_host_reference(device_op), witnesses
            )
            return answer

        def answered(answer: int | GeometryFailure) -> None:
            if isinstance(answer, GeometryFailure):
                self._scheduler.on_geometry_failed(problem, replace(answer, reason=on_hosts(answer.reason, job.hosts)))
            else:
                self._scheduler.on_prepared(problem, seed, answer)

        def failed(why: str) -> None:
            answered(GeometryFailure(f"its inputs and reference could not be made, perhaps for lack of memory: {why}"))

        job = PoolJob(
            capability=PREPARING,
            call=call,
            on_value=answered,
            on_failure=failed,
            doubt=_doubt_of_dataset,
            limit_s=_PREPARE_LIMIT_S * self._patience,
        )
        self._pool.submit(job)

    def of(self, problem: int) -> dict[int, Any]:
        return self._references.get(problem, {})

    def forget(self, problem: Problem) -> None:
        self._references.pop(problem.id, None)


class ModelJobs:
    """Runs strategies' jobs off the driver's loop: in actors if the run has any for that, otherwise on a thread."""

    def __init__(self, pool: WorkerPool, scheduler: Scheduler) -> None:
        self._pool, self._scheduler = pool, scheduler
        self._thread = ThreadPoolExecutor(1, "warptune-search")
        self._running: deque[tuple[SearchPlan, Future[object]]] = deque()
        self._unstarted: list[Worker] = []  # they only fit models, so that none waits behind a compile
        self._blas = threadpool_limits(1)  # its threads would spin on the ranks' cores

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def allow_workers(self, total: int, context: NodeContext, cpus: tuple[int, ...]) -> None:
        """Makes room for `total` actors in all. They start with the first job, since many strategies have none."""
        more = total - self._pool.count(MODELLING) - len(self._unstarted)
        self._unstarted += [Worker(context, frozenset({MODELLING}), cpus) for _ in range(more)]

    def start(self, plan: SearchPlan, job: Callable[[], object]) -> None:
        while self._unstarted:
            self._pool.add(self._unstarted.pop())
        if not any(worker.ready and MODELLING in worker.capabilities for worker in self._pool.workers):
            return self._start_here(plan, job)
        pool_job = PoolJob(
            capability=MODELLING,
            call=lambda worker: worker.actor.fit_model.remote(job),
            on_value=partial(self._scheduler.on_model_fitted, plan),
            on_failure=lambda _: self._start_here(plan, job),
            limit_s=_MODEL_LIMIT_S,
            may_queue=True,
        )
        self._pool.submit(pool_job)

    def collect(self) -> None:
        self._pool.fail_if_lacking(MODELLING)
        while self._running and self._running[0][1].done():
            plan, future = self._running.popleft()
            self._scheduler.on_model_fitted(plan, future.result())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._blas.restore_original_limits()

    def _start_here(self, plan: SearchPlan, job: Callable[[], object]) -> None:
        self._running.append((plan, self._thread.submit(call_spec, "the strategy's job", job)))
