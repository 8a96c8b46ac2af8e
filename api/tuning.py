"""`wt.tune` and `wt.bench`: what the commands of those names do, for scripts and notebooks."""

import os
import time as clock
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from warptune.orchestrator.options import DEFAULT_DB, DEFAULT_TIMEOUT_S, Options, parse_duration
from warptune.orchestrator.progress import Observer, Silent
from warptune.orchestrator.results import TuneResult
from warptune.orchestrator.run import Run
from warptune.orchestrator.search.loading import load_strategy
from warptune.orchestrator.search.protocol import StrategyFactory
from warptune.orchestrator.workload import ShapeSource, make_workload, tuned_workload
from warptune.storage.perfdb import PerfDb
from warptune.tasks.errors import SpecError, StorageError
from warptune.tasks.loading import load_spec, named, require_distinct_names, spec_file
from warptune.tasks.records import RunState
from warptune.tasks.spec import Operation


def tune(
    spec: str | os.PathLike[str] | Operation | Sequence[Operation],
    *,
    shapes: ShapeSource | Iterable[ShapeSource] = (),
    operation: str | None = None,
    solvers: str | Iterable[str] = (),
    db: str | os.PathLike[str] = DEFAULT_DB,
    strategy: str | StrategyFactory = "auto",
    objective: str = "time",
    budget: int | None = None,
    time: str | float | None = None,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    device: str = "auto",
    ranks: int | None = None,
    cores: int | None = None,
    address: str | None = None,
    shard: str | None = None,
    seed: int = 0,
    retune: bool = False,
    cold: bool = False,
    cooldown: str | float = 0.0,
    compile_only: bool = False,
    archs: str | Iterable[str] = (),
    dry_run: bool = False,
    observer: Observer | None = None,
    raise_on_interrupt: bool = True,
) -> TuneResult:
    """Tunes `spec`, resuming from `db`. The keywords are the flags of `warptune tune`.

    `spec` is an operation, a list of them, a spec file or a built-in's name. Each of `shapes` is a dict, a file, or
    text such as `"m=64,n=8"`. Nothing is printed: pass an `observer` to follow the run. Bad input raises
    `wt.WarptuneError`. Ctrl-C saves first, and then raises KeyboardInterrupt unless `raise_on_interrupt` is false.
    """
    started = clock.monotonic()
    options = Options(
        db=Path(db),
        solvers=_several(solvers),
        strategy=load_strategy(strategy),
        objective=objective,
        budget=budget,
        time_s=None if time is None else parse_duration(time, "--time"),
        timeout_s=parse_duration(timeout, "--timeout"),
        device=device,
        ranks=ranks,
        cores=cores,
        address=address,
        shard=shard,
        seed=seed,
        retune=retune,
        cold=cold,
        cooldown_s=parse_duration(cooldown, "--cooldown"),
        compile_only=compile_only,
        archs=_several(archs),
        dry_run=dry_run,
    )
    operations, file = _operations(spec)
    workload, notes = make_workload(named(operations, operation), _several(shapes))
    run = Run(workload, file, options, observer or Silent(), started)
    for note in notes:
        run.note(note)
    return _execute(run, raise_on_interrupt)


def bench(
    spec: str | os.PathLike[str] | Operation | Sequence[Operation],
    *,
    operation: str | None = None,
    db: str | os.PathLike[str] = DEFAULT_DB,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    device: str = "auto",
    ranks: int | None = None,
    cores: int | None = None,
    address: str | None = None,
    cold: bool = False,
    observer: Observer | None = None,
    raise_on_interrupt: bool = True,
) -> TuneResult:
    """Holds a new final between each geometry's winners, stale or unconfirmed ones too, and its defaults."""
    started = clock.monotonic()
    options = Options(
        db=Path(db),
        strategy="exhaustive",
        timeout_s=parse_duration(timeout, "--timeout"),
        device=device,
        ranks=ranks,
        cores=cores,
        address=address,
        cold=cold,
        bench=True,
    )
    operations, file = _operations(spec)
    workload = tuned_workload(named(operations, operation), PerfDb.open(db))
    run = Run(workload, file, options, observer or Silent(), started)
    result = _execute(run, raise_on_interrupt)
    if not (result.winners or result.unsolved or result.state == RunState.INTERRUPTED):
        raise StorageError(f"{db} has nothing to re-time on this device. Check --device and --cold, or tune first.")
    return result


def _execute(run: Run, raise_on_interrupt: bool) -> TuneResult:
    result = run.execute()
    if result.state == RunState.INTERRUPTED and raise_on_interrupt:
        raise KeyboardInterrupt
    return result


def _operations(spec: object) -> tuple[list[Operation], Path | None]:
    if isinstance(spec, str | os.PathLike):
        source = spec if isinstance(spec, str) else Path(spec)
        return load_spec(source), spec_file(source)
    operations: list[Any] = list(spec) if isinstance(spec, list | tuple) else [spec]
    if not operations or not all(isinstance(operation, Operation) for operation in operations):
        raise SpecError(
            f"wt.tune takes a wt.Operation, a list of them, a spec file or a built-in's name, not {spec!r}."
        )
    require_distinct_names(operations, "wt.tune")
    return operations, None


def _several(given: object) -> tuple[Any, ...]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return () if given is None else (given,)
    return tuple(given)
