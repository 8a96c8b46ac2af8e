"""The pool of actors that compile and prepare. A job whose worker dies is run again."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayTaskError

from warptune.orchestrator.cluster.actors import NodeContext, WorkerActor
from warptune.orchestrator.cluster.pending_calls import PendingCalls, explain, start_actor
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.errors import SetupError

PREPARING, MODELLING = "prepare", "model"  # capabilities, besides the targets that a worker can compile for
START_LIMIT_S = 120
_CALLS_PER_WORKER = 2
_ATTEMPTS = 2
_NO_FILES = SourceTree("", ())


@dataclass(eq=False, kw_only=True)
class PoolJob:
    """One call, for any worker that has its capability."""

    capability: str
    call: Callable[["Worker"], Any]  # makes the call, and returns the reference to wait for
    on_value: Callable[[Any], None]
    on_failure: Callable[[str], None]  # with the reason, once it has ended workers on healthy nodes twice
    limit_s: float
    may_queue: bool = False  # behind another call: worth it only for short ones
    attempts: int = 0


@dataclass(eq=False)
class Worker:
    """One actor of the pool, and the calls that it has."""

    context: NodeContext
    capabilities: frozenset[str]
    cpus: tuple[int, ...]
    shares_cores: bool = False  # with ranks
    actor: Any = None
    ready: bool = False
    calls: deque[tuple[PoolJob, Any]] = field(default_factory=deque)
    trees: set[int] = field(default_factory=set)
    suspect: tuple[PoolJob, str] | None = None  # what it was doing when it died, and how that showed


class WorkerPool:
    """The actors that compile, make datasets and fit models."""

    def __init__(self, calls: PendingCalls, note: Callable[[str], None]) -> None:
        self._calls, self._note = calls, note
        self._actor = ray.remote(WorkerActor)
        self.workers: list[Worker] = []
        self.last_loss = ""
        self._queues: defaultdict[str, deque[tuple[int, PoolJob]]] = defaultdict(deque)
        self._submitted = 0
        self._trees: dict[SourceTree, int] = {}

    def add(self, worker: Worker) -> None:
        self.workers.append(worker)
        self._start(worker)

    def count(self, capability: str) -> int:
        return sum(capability in worker.capabilities for worker in self.workers)

    def submit(self, pool_job: PoolJob) -> None:
        self._submitted += 1
        self._queues[pool_job.capability].append((self._submitted, pool_job))

    def compile_call(self, job: CompileJob, worker: Worker) -> Any:
        tree = self._trees.setdefault(job.tree, len(self._trees))
        sent = replace(job, tree=_NO_FILES) if tree in worker.trees else job
        worker.trees.add(tree)
        return worker.actor.compile.remote(sent, tree)

    def lacks_capability(self) -> bool:
        """Whether some job waits that no worker can do."""
        return any(queue and not self.count(capability) for capability, queue in self._queues.items())

    def fail_if_lacking(self, capability: str) -> None:
        while self._queues[capability] and not self.count(capability):
            self._queues[capability].popleft()[1].on_failure("no worker is left for it")

    def tend(self) -> None:
        """Hands out jobs, oldest first."""
        for depth in range(_CALLS_PER_WORKER):
            for worker in self.workers if any(self._queues.values()) else ():
                may_queue = all(pool_job.may_queue for pool_job, _ in worker.calls)
                if worker.ready and len(worker.calls) == depth and may_queue:
                    self._assign(worker)

    def close(self) -> None:
        for worker in self.workers:
            ray.kill(worker.actor)

    def _assign(self, worker: Worker) -> None:
        queues = [queue for capability, queue in self._queues.items() if queue and capability in worker.capabilities]
        if queues:
            _, pool_job = min(queues, key=lambda queue: queue[0][0]).popleft()
            worker.calls.append((pool_job, pool_job.call(worker)))
            if len(worker.calls) == 1:
                self._await(worker, worker.calls[0][1], self._answered)

    def _start(self, worker: Worker) -> None:
        worker.actor, worker.ready, worker.trees = start_actor(self._actor, worker.context.node), False, set()
        self._await(worker, worker.actor.start.remote(worker.context, worker.cpus, worker.shares_cores), self._started)

    def _await(self, worker: Worker, call: Any, on_value: Callable[[Worker, Any], None]) -> None:
        limit_s = worker.calls[0][0].limit_s if worker.calls else START_LIMIT_S
        if_late = f"it did not finish in {limit_s:.0f} s"
        self._calls.expect(call, partial(on_value, worker), partial(self._died, worker), limit_s, if_late)

    def _started(self, worker: Worker, _: None) -> None:
        worker.ready = True
        if worker.suspect:  # the node is alive, so the job may well have been the cause
            (pool_job, reason), worker.suspect = worker.suspect, None
            pool_job.attempts += 1
            pool_job.on_failure(reason) if pool_job.attempts >= _ATTEMPTS else self._retry(pool_job)

    def _answered(self, worker: Worker, value: Any) -> None:
        pool_job, _ = worker.calls.popleft()
        if worker.calls:
            self._await(worker, worker.calls[0][1], self._answered)
        pool_job.on_value(value)

    def _died(self, worker: Worker, error: Exception) -> None:
        ray.kill(worker.actor)
        pool_jobs, worker.calls = [pool_job for pool_job, _ in worker.calls], deque()
        is_nodes_fault = isinstance(error, RayTaskError) and isinstance(error.cause, SetupError | OSError)
        if worker.ready and not is_nodes_fault:
            reason = explain(error) if isinstance(error, RayTaskError | TimeoutError) else "its process died"
            worker.suspect = pool_jobs.pop(0), reason
            self._start(worker)
        else:
            pool_jobs += [worker.suspect[0]] if worker.suspect else []
            self.workers.remove(worker)
            self.last_loss = f"a compile actor on {worker.context.host} has left the run: {explain(error)}"
            self._note(self.last_loss)
        for pool_job in reversed(pool_jobs):
            self._retry(pool_job)

    def _retry(self, pool_job: PoolJob) -> None:
        self._queues[pool_job.capability].appendleft((0, pool_job))
