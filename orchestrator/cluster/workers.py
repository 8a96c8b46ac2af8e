"""The pool of actors that compile and prepare. A job whose worker dies is run again."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayTaskError

from warptune.orchestrator.cluster.actors import Home, WorkerActor
from warptune.orchestrator.cluster.seating import Seating
from warptune.orchestrator.cluster.switchboard import Switchboard, explain, start_actor
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.errors import SetupError

PREPARING, THINKING = "prepare", "think"  # skills, besides the targets that a worker can compile for
START_LIMIT_S = 120
_CALLS_PER_WORKER = 2
_ATTEMPTS = 2
_NO_FILES = SourceTree("", ())


@dataclass(eq=False, kw_only=True)
class Errand:
    skill: str
    call: Callable[["Worker"], Any]  # makes the call, and returns the reference to wait for
    on_value: Callable[[Any], None]
    on_failure: Callable[[str], None]  # with the reason, once it has ended workers on healthy nodes twice
    limit_s: float
    may_queue: bool = False  # behind another call: worth it only for short ones
    attempts: int = 0


@dataclass(eq=False)
class Worker:
    node: str
    host: str
    skills: frozenset[str]
    start: Callable[[Any], Any]
    actor: Any = None
    ready: bool = False
    waiting_for: Any = None
    since: float = 0.0  # when its start, or its oldest call, began
    calls: deque[tuple[Errand, Any]] = field(default_factory=deque)
    trees: set[int] = field(default_factory=set)
    suspect: tuple[Errand, str] | None = None  # what it was doing when it died, and how that showed


class WorkerPool:
    def __init__(self, board: Switchboard, note: Callable[[str], None]) -> None:
        self._board, self._note = board, note
        self._actor = ray.remote(WorkerActor)
        self.workers: list[Worker] = []
        self.last_loss = ""
        self._queues: defaultdict[str, deque[tuple[int, Errand]]] = defaultdict(deque)
        self._submitted = 0
        self._trees: dict[SourceTree, int] = {}

    def add_node(self, node: str, host: str, home: Home, seating: Seating, skills: frozenset[str]) -> None:
        shared = any(seat.shares_cores for seat in seating.seats)
        for _ in range(seating.compilers):
            worker = Worker(
                node, host, skills | {PREPARING}, lambda a: a.start.remote(home, seating.compiler_cpus, shared)
            )
            self.workers.append(worker)
            self._start(worker)

    def add_thinker(self, node: str, host: str, home: Home, cpus: tuple[int, ...]) -> None:
        """A worker that only fits models, so that they never wait behind a compile."""
        worker = Worker(node, host, frozenset({THINKING}), lambda actor: actor.start.remote(home, cpus, False))
        self.workers.append(worker)
        self._start(worker)

    def count(self, skill: str) -> int:
        return sum(skill in worker.skills for worker in self.workers)

    def submit(self, errand: Errand) -> None:
        self._submitted += 1
        self._queues[errand.skill].append((self._submitted, errand))

    def compile_call(self, job: CompileJob, worker: Worker) -> Any:
        tree = self._trees.setdefault(job.tree, len(self._trees))
        sent = replace(job, tree=_NO_FILES) if tree in worker.trees else job
        worker.trees.add(tree)
        return worker.actor.compile.remote(sent, tree)

    def lacks_skill(self) -> bool:
        """Whether some errand waits that no worker can do."""
        return any(queue and not self.count(skill) for skill, queue in self._queues.items())

    def fail_unskilled(self, skill: str) -> None:
        while self._queues[skill] and not self.count(skill):
            self._queues[skill].popleft()[1].on_failure("no worker is left for it")

    def tend(self) -> None:
        """Enforces deadlines, and hands out errands, oldest first."""
        now = time.monotonic()
        for worker in list(self.workers):
            limit_s = worker.calls[0][0].limit_s if worker.calls else START_LIMIT_S
            if worker.waiting_for is not None and now - worker.since > limit_s:
                self._died(worker, TimeoutError(f"it did not finish in {limit_s:.0f} s"))
        for depth in range(_CALLS_PER_WORKER):
            for worker in self.workers if any(self._queues.values()) else ():
                if worker.ready and len(worker.calls) == depth and all(errand.may_queue for errand, _ in worker.calls):
                    self._assign(worker)

    def close(self) -> None:
        for worker in self.workers:
            ray.kill(worker.actor)

    def _assign(self, worker: Worker) -> None:
        queues = [queue for skill, queue in self._queues.items() if queue and skill in worker.skills]
        if queues:
            _, errand = min(queues, key=lambda queue: queue[0][0]).popleft()
            worker.calls.append((errand, errand.call(worker)))
            if len(worker.calls) == 1:
                self._await(worker, worker.calls[0][1], self._answered)

    def _start(self, worker: Worker) -> None:
        worker.actor, worker.ready, worker.trees = start_actor(self._actor, worker.node), False, set()
        self._await(worker, worker.start(worker.actor), self._started)

    def _await(self, worker: Worker, call: Any, on_value: Callable[[Worker, Any], None]) -> None:
        worker.waiting_for, worker.since = call, time.monotonic()
        self._board.expect(call, partial(on_value, worker), partial(self._died, worker))

    def _started(self, worker: Worker, _: None) -> None:
        worker.ready, worker.waiting_for = True, None
        if worker.suspect:  # the node is alive, so the errand may well have been the cause
            (errand, reason), worker.suspect = worker.suspect, None
            errand.attempts += 1
            errand.on_failure(reason) if errand.attempts >= _ATTEMPTS else self._retry(errand)

    def _answered(self, worker: Worker, value: Any) -> None:
        errand, _ = worker.calls.popleft()
        worker.waiting_for = None
        if worker.calls:
            self._await(worker, worker.calls[0][1], self._answered)
        errand.on_value(value)

    def _died(self, worker: Worker, error: Exception) -> None:
        self._board.forget(worker.waiting_for)
        ray.kill(worker.actor)
        errands, worker.calls = [errand for errand, _ in worker.calls], deque()
        is_nodes_fault = isinstance(error, RayTaskError) and isinstance(error.cause, SetupError | OSError)
        if worker.ready and not is_nodes_fault:
            reason = explain(error) if isinstance(error, RayTaskError | TimeoutError) else "its process died"
            worker.suspect = errands.pop(0), reason
            self._start(worker)
        else:
            errands += [worker.suspect[0]] if worker.suspect else []
            self.workers.remove(worker)
            self.last_loss = f"a compile actor on {worker.host} has left the run: {explain(error)}"
            self._note(self.last_loss)
        for errand in reversed(errands):
            self._retry(errand)

    def _retry(self, errand: Errand) -> None:
        self._queues[errand.skill].appendleft((0, errand))
