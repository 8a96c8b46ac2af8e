"""`wt.tune` and `wt.bench`: what the commands of those names do, for scripts and notebooks."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, Unpack, get_args

from warptune.orchestrator.model.options import FIELDS, BenchKeywords, Options, TuneKeywords, as_tuple
from warptune.orchestrator.model.results import TuneResult
from warptune.orchestrator.monitoring.progress import Observer
from warptune.orchestrator.planning.workload import ShapeSource, make_workload, tuned_workload
from warptune.orchestrator.run import TuningRun
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.shapes import Assignments
from warptune.tasks.core.display import in_notebook
from warptune.tasks.core.errors import OptionError, SpecError, StorageError
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import RunState
from warptune.tasks.spec.loading import load_spec, named, require_distinct_names, spec_file
from warptune.tasks.spec.operation import Operation

P = ParamSpec("P")
SpecArgument = str | os.PathLike[str] | Operation | Sequence[Operation]


def _with_keywords(function: Callable[P, TuneResult]) -> Callable[P, TuneResult]:
    """Spells out `**keywords` in the signature, so that `help` lists them and an unknown one is a TypeError."""
    *own, gathered = inspect.signature(function).parameters.values()
    own += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=FIELDS[name].default, annotation=kind)
        for name, kind in get_args(gathered.annotation)[0].__annotations__.items()
    ]
    signature = inspect.Signature(own, return_annotation=TuneResult)

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> TuneResult:
        signature.bind(*arguments, **keywords)
        return function(*arguments, **keywords)

    vars(checked)["__signature__"] = signature
    return checked


@_with_keywords
def tune(
    spec: SpecArgument,
    *,
    shapes: ShapeSource | Iterable[ShapeSource] = (),
    column: Assignments = (),
    set: Assignments = (),
    operation: str | None = None,
    progress: bool | None = None,
    observer: Observer | None = None,
    raise_on_interrupt: bool = True,
    **keywords: Unpack[TuneKeywords],
) -> TuneResult:
    """Tunes `spec`, resuming from `db`. The keywords are the flags of `warptune tune`.

    `spec` is an operation, a list of them, a spec file or a built-in's name. Each of `shapes` is a dict, a file, or
    text such as `"m=64,n=8"`. `column` and `set` are dicts, such as `{"B": "batch"}` and `{"dtype": "float16"}`.

    Nothing is printed: pass an `observer` to follow the run. Bad input raises
    `wt.WarptuneError`. Ctrl-C saves first, and then raises KeyboardInterrupt unless `raise_on_interrupt` is false.
    """
    started, options = time.monotonic(), Options.parse(keywords)
    operations, file = _operations(spec)
    workload, notes = make_workload(named(operations, operation), as_tuple(shapes), column or (), set or ())
    run = TuningRun(workload, file, options, observer, started)
    for note in notes:
        run.note(note)
    return _execute(run, progress, raise_on_interrupt)


@_with_keywords
def bench(
    spec: SpecArgument,
    *,
    operation: str | None = None,
    progress: bool | None = None,
    observer: Observer | None = None,
    raise_on_interrupt: bool = True,
    **keywords: Unpack[BenchKeywords],
) -> TuneResult:
    """Holds a new final between each geometry's winners, stale or unconfirmed ones too, and its defaults."""
    started, options = time.monotonic(), replace(Options.parse(keywords), strategy="exhaustive", bench=True)
    db = keywords.get("db", options.db)
    operations, file = _operations(spec)
    workload = tuned_workload(named(operations, operation), PerfDb.open(db))
    run = TuningRun(workload, file, options, observer, started)
    result = _execute(run, progress, raise_on_interrupt)
    if not (result.winners or result.unsolved or result.state == RunState.INTERRUPTED):
        raise StorageError(f"{db} has nothing to re-time on this device. Check --device and --cold, or tune first.")
    return result


def _execute(run: TuningRun, progress: object, raise_on_interrupt: bool) -> TuneResult:
    if not isinstance(progress, bool | None):
        raise OptionError(f"progress must be True, False or None, not {progress!r}. Pass an observer as observer=.")
    if in_notebook() if progress is None else progress:
        from warptune.cli.views.dashboard import execute_in_view  # only cli/ prints

        result = execute_in_view(run)
    else:
        result = run.execute()
    if result.state == RunState.INTERRUPTED and raise_on_interrupt:
        saved = f"{count(result.measured, 'new trial')} in {result.db}" if result.db else "what was compiled"
        raise KeyboardInterrupt(f"saved {saved}. The same call resumes the run.")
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
