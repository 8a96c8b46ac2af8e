"""The pool of actors that compile and prepare. A job that fails, or whose worker dies, is run again elsewhere."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayTaskError

from warptune.orchestrator.cluster.actors import NodeContext, WorkerActor
from warptune.orchestrator.cluster.pending_calls import PendingCalls, explain, start_actor
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.errors import SetupError

PREPARING, MODELLING = "prepare", "model"  # capabilities, besides the targets that a worker can compile for
START_LIMIT_S = 120
MANY_NODES = 8  # are asked before a failure is believed that a missing file or a lack of memory could explain
_CALLS_PER_WORKER = 2
_ATTEMPTS = 2
_MOST_STRIKES = 3  # jobs in a row that failed on a node, and then worked on another
_NO_FILES = SourceTree("", ())


def on_hosts(failure: str, hosts: str) -> str:
    """Adds to a failure's text where on a cluster it happened."""
    return f"{failure}\nThis happened on {hosts}." if hosts else failure


class Doubt(NamedTuple):
    """A job's failure that may be its node's."""

    reason: str
    nodes: int  # on which it must fail to be believed, if the run has as many


@dataclass(eq=False, kw_only=True)
class PoolJob:
    """One call, for any worker that has its capability."""

    capability: str
    call: Callable[["Worker"], Any]  # makes the call, and returns the reference to wait for
    on_value: Callable[[Any], None]
    on_failure: Callable[[str], None]  # with the reason, once it has ended workers on healthy nodes twice
    limit_s: float
    may_queue: bool = False  # behind another call: worth it only for short ones
    doubt: Callable[[Any], Doubt | None] = lambda value: None
    attempts: int = 0
    failures: dict[str, tuple[NodeContext, str]] = field(default_factory=dict)  # by node
    give_up: Callable[[], None] = lambda: None  # delivers the latest of them

    @property
    def hosts(self) -> str:
        """The nodes of a cluster on which it has failed."""
        return ", ".join(dict.fromkeys(context.host for context, _ in self.failures.values() if context.is_joined))

    def suits(self, worker: "Worker") -> bool:
        return self.capability in worker.capabilities and worker.context.node not in self.failures


@dataclass(eq=False)
class Worker:
    """One actor of the pool, and the calls that it has."""

    context: NodeContext
    capabilities: frozenset[str]
    cpus: tuple[int, ...]
    shares_cores: bool = False  # with ranks
    actor: Any = None
    awaited: Any = None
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
        self.faults: dict[str, str] = {}  # why a node should be set aside
        self._dropped: list[NodeContext] = []
        self._doubted: list[PoolJob] = []  # they wait for a node on which they have not failed
        self._strikes: Counter[tuple[str, str]] = Counter()  # by node and capability
        self._queues: defaultdict[str, deque[tuple[int, PoolJob]]] = defaultdict(deque)
        self._submitted = 0
        self._trees: dict[SourceTree, int] = {}

    def add(self, worker: Worker) -> None:
        if not any(worker.context is context for context in self._dropped):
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
        for pool_job in [pool_job for pool_job in self._doubted if not any(map(pool_job.suits, self.workers))]:
            self._doubted.remove(pool_job)
            if self.count(pool_job.capability):
                pool_job.give_up()
            else:  # the nodes that it failed on are gone too
                pool_job.failures.clear()
                self._retry(pool_job)
        for depth in range(_CALLS_PER_WORKER):
            for worker in self.workers if self._doubted or any(self._queues.values()) else ():
                may_queue = all(pool_job.may_queue for pool_job, _ in worker.calls)
                if worker.ready and len(worker.calls) == depth and may_queue:
                    self._assign(worker)

    def can_spare(self, context: NodeContext) -> bool:
        """Whether the workers of this context are idle, and others can prepare."""
        is_idle = not any(worker.calls for worker in self.workers if worker.context is context)
        others = (worker for worker in self.workers if worker.context is not context)
        return is_idle and any(PREPARING in worker.capabilities for worker in others)

    def drop(self, context: NodeContext) -> None:
        """Ends the workers of this context, and has their jobs done by others."""
        self._dropped.append(context)
        for worker in [worker for worker in self.workers if worker.context is context]:
            self.workers.remove(worker)
            self._calls.forget(worker.awaited)
            ray.kill(worker.actor)
            for pool_job, _ in reversed([*filter(None, [worker.suspect]), *worker.calls]):
                self._retry(pool_job)

    def close(self) -> None:
        for worker in self.workers:
            ray.kill(worker.actor)

    def _assign(self, worker: Worker) -> None:
        queues = [queue for capability, queue in self._queues.items() if queue and capability in worker.capabilities]
        if pool_job := next((pool_job for pool_job in self._doubted if pool_job.suits(worker)), None):
            self._doubted.remove(pool_job)
        elif queues:
            _, pool_job = min(queues, key=lambda queue: queue[0][0]).popleft()
        else:
            return
        worker.calls.append((pool_job, pool_job.call(worker)))
        if len(worker.calls) == 1:
            self._await(worker, worker.calls[0][1], self._answered)

    def _start(self, worker: Worker) -> None:
        worker.actor, worker.ready, worker.trees = start_actor(self._actor, worker.context.node), False, set()
        self._await(worker, worker.actor.start.remote(worker.context, worker.cpus, worker.shares_cores), self._started)

    def _await(self, worker: Worker, call: Any, on_value: Callable[[Worker, Any], None]) -> None:
        limit_s = worker.calls[0][0].limit_s if worker.calls else START_LIMIT_S
        worker.awaited, if_late = call, f"it did not finish in {limit_s:.0f} s"
        self._calls.expect(call, partial(on_value, worker), partial(self._died, worker), limit_s, if_late)

    def _started(self, worker: Worker, _: None) -> None:
        worker.ready = True
        if worker.suspect:  # the node is alive, so the job may well have been the cause
            (pool_job, reason), worker.suspect = worker.suspect, None
            pool_job.attempts += 1
            if pool_job.attempts < _ATTEMPTS:
                return self._retry(pool_job)
            self._doubt(pool_job, worker, Doubt(reason, 2), partial(pool_job.on_failure, reason))

    def _answered(self, worker: Worker, value: Any) -> None:
        pool_job, _ = worker.calls.popleft()
        if worker.calls:
            self._await(worker, worker.calls[0][1], self._answered)
        if doubt := pool_job.doubt(value):
            return self._doubt(pool_job, worker, doubt, partial(pool_job.on_value, value))
        self._strikes.pop((worker.context.node, pool_job.capability), None)
        for context, reason in pool_job.failures.values():
            self._strike(context, pool_job.capability, reason)
        pool_job.on_value(value)

    def _doubt(self, pool_job: PoolJob, worker: Worker, doubt: Doubt, give_up: Callable[[], None]) -> None:
        pool_job.failures[worker.context.node], pool_job.give_up = (worker.context, doubt.reason), give_up
        if len(pool_job.failures) < doubt.nodes and any(map(pool_job.suits, self.workers)):
            return self._doubted.append(pool_job)
        give_up()

    def _strike(self, context: NodeContext, capability: str, reason: str) -> None:
        """Counts a job that failed on a node and worked elsewhere. One that only cannot prepare may just be small."""
        self._strikes[context.node, capability] += 1
        if self._strikes[context.node, capability] != _MOST_STRIKES:
            return
        if capability not in (PREPARING, MODELLING):
            self.faults[context.node] = f"what compiles on other nodes fails there: {reason}"
        elif capability == PREPARING:
            self._note(
                f"the node {context.host} makes no more inputs, since what others can make fails there: {reason}"
            )
            for worker in self.workers:
                if worker.context.node == context.node:
                    worker.capabilities -= {PREPARING}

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
            self.last_loss = f"a compile process on {worker.context.host} has left the run: {explain(error)}"
            if not worker.context.is_joined:
                self._note(self.last_loss)
            elif isinstance(error, RayTaskError | TimeoutError):  # a lost node is reported once, and not for each actor
                self.faults[worker.context.node] = explain(error)
        for pool_job in reversed(pool_jobs):
            self._retry(pool_job)

    def _retry(self, pool_job: PoolJob) -> None:
        if pool_job.failures:
            return self._doubted.append(pool_job)
        self._queues[pool_job.capability].appendleft((0, pool_job))
