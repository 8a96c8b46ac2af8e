"""Gets a run's binaries, from the cache or from the compile actors."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from warptune.orchestrator.cluster.workers.pool import MANY_NODES, Doubt, PoolJob, WorkerPool, on_hosts
from warptune.orchestrator.scheduling.pipeline import Ledger
from warptune.tasks.builder.compile import Kernels, kernels_in
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.platform import platform_of
from warptune.tasks.core.records import Status, cause_of
from warptune.tasks.core.values import digest

# Its digest, empty if there is none; the log; the seconds that it took; and its kernels.
OnBinary = Callable[[str, str, float, Kernels], None]

_COMPILE_LIMIT_S = 120.0  # more in proportion, if --timeout was raised


def compile_capability(kind: str, target: str) -> str:
    """What a worker must offer to compile for a target: the platform's compiler, or that very device."""
    return kind if platform_of(kind).cross_compiles else target


def _doubt_of_compiler(compiled: Compiled) -> Doubt | None:
    if compiled.binary is not None:
        return None
    return Doubt(cause_of(Status.COMPILE_ERROR, compiled.log), 2 if compiled.repeatable else MANY_NODES)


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
        hit = self.cache.get(key, self._retry_refusals)
        self._ledger.cache_s += time.perf_counter() - started
        if hit:
            self._ledger.cached += 1
            return self._deliver(job, key, hit, 0.0)

        def built(compiled: Compiled, seconds: float = 0.0) -> None:
            self._ledger.compiled += 1
            if compiled.repeatable:
                self.cache.put(key, compiled)
            elif compiled.binary is None:
                compiled = replace(compiled, log=on_hosts(compiled.log, pool_job.hosts))
            self._deliver(job, key, compiled, seconds)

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

    def _deliver(self, job: CompileJob, key: str, compiled: Compiled, seconds: float) -> None:
        name = "" if compiled.binary is None else digest(compiled.binary, size=16)
        if compiled.binary is not None and name not in self._places:
            self._places[name] = len(compiled.binary), self._spool.tell()
            self._spool.write(compiled.binary)
            self._spool.flush()
        kernels = kernels_in(job, compiled.binary)
        for on_binary in self._waiting.pop(key):
            on_binary(name, compiled.log, seconds, kernels)
