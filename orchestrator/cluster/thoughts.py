"""Runs strategies' jobs off the driver's loop: in actors if the run has any for that, otherwise on a thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from threadpoolctl import threadpool_limits

from warptune.orchestrator.cluster.workers import THINKING, Errand, WorkerPool
from warptune.orchestrator.problem import Target
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.calling import call_spec

_LIMIT_S = 600


class Thoughts:
    def __init__(self, pool: WorkerPool, scheduler: Scheduler) -> None:
        self._pool, self._scheduler = pool, scheduler
        self._thread = ThreadPoolExecutor(1, "warptune-search")
        self._running: deque[tuple[Target, Future[object]]] = deque()
        self._blas = threadpool_limits(1)  # its threads would spin on the ranks' cores

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self, target: Target, job: Callable[[], object]) -> None:
        if not any(worker.ready and THINKING in worker.skills for worker in self._pool.workers):
            return self._start_here(target, job)
        errand = Errand(
            skill=THINKING,
            call=lambda worker: worker.actor.think.remote(job),
            on_value=partial(self._scheduler.on_thought, target),
            on_failure=lambda _: self._start_here(target, job),
            limit_s=_LIMIT_S,
            may_queue=True,
        )
        self._pool.submit(errand)

    def collect(self) -> None:
        self._pool.fail_unskilled(THINKING)
        while self._running and self._running[0][1].done():
            target, future = self._running.popleft()
            self._scheduler.on_thought(target, future.result())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._blas.restore_original_limits()

    def _start_here(self, target: Target, job: Callable[[], object]) -> None:
        self._running.append((target, self._thread.submit(call_spec, "the strategy's job", job)))
