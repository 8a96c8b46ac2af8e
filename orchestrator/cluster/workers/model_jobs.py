"""Fits the strategies' models without holding up the driver."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from threadpoolctl import threadpool_limits

from warptune.orchestrator.cluster.actors import NodeContext
from warptune.orchestrator.cluster.workers.pool import MODELLING, PoolJob, Worker, WorkerPool
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.scheduling.state import SearchPlan
from warptune.tasks.core.errors import call_spec

_MODEL_LIMIT_S = 600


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
