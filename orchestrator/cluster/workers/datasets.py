"""Has each geometry's inputs and reference made by a worker."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from warptune.orchestrator.cluster.workers.binaries import Binaries
from warptune.orchestrator.cluster.workers.pool import (
    MANY_NODES,
    PREPARING,
    Doubt,
    PoolJob,
    Worker,
    WorkerPool,
    on_hosts,
)
from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.planning.preflight import needs_host_reference
from warptune.orchestrator.planning.witnesses import WitnessSearch
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.runner.messages import GeometryFailure
from warptune.tasks.spec.dataset import SEARCH_SEED, Dataset, Witness

_PREPARE_LIMIT_S = 1800.0  # more in proportion, if --timeout was raised


def _doubt_of_dataset(answer: int | GeometryFailure) -> Doubt | None:
    return Doubt(answer.reason.partition("\n")[0], MANY_NODES) if isinstance(answer, GeometryFailure) else None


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
