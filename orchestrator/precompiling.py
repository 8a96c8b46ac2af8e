"""The work of --compile-only: fills the binary cache, and measures nothing."""

import threading
from collections.abc import Callable, Sequence

from warptune.orchestrator.cluster.driver import Driver
from warptune.orchestrator.monitoring import ProgressMonitor
from warptune.tasks.compilers.jobs import CompileJob


def compile_all(
    driver: Driver,
    jobs: Sequence[CompileJob],
    cached: int,
    monitor: ProgressMonitor,
    stop: threading.Event,
    note: Callable[[str], None],
) -> int:
    """Gives how many it compiled. `cached`: how many more the cache already had."""
    refusals: list[str] = []
    for job in jobs:
        driver.binaries.request(job, lambda digest, log, *_: None if digest else refusals.append(log))
    while driver.binaries.is_busy and not stop.is_set():
        driver.serve()
        monitor.report("compiling", driver.binaries.compiled, cached, binaries=cached + len(jobs))
    if refusals:
        note(f"{len(refusals):,} of {len(jobs):,} configs do not compile. The first:\n{refusals[0]}")
    return driver.binaries.compiled
