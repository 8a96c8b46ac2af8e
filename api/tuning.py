"""`wt.tune` and `wt.bench`: what the commands of those names do, for scripts and notebooks."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import ParamSpec, Unpack, get_args

from warptune.database.access import spelling_flags
from warptune.orchestrator.model.options import FIELDS, BenchKeywords, Options, TuneKeywords
from warptune.orchestrator.model.results import TuneResult
from warptune.orchestrator.monitoring.progress import Observer
from warptune.orchestrator.planning.workload import ShapeSource, make_workload, tuned_workload
from warptune.orchestrator.run import TuningRun
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.shapes import Assignments
from warptune.tasks.core.display import in_notebook
from warptune.tasks.core.errors import OptionError, StorageError
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import RunState
from warptune.tasks.core.values import as_tuple
from warptune.tasks.spec.loading import named, spec_file
from warptune.tasks.spec.operation import Operation
from warptune.validation import SpecSource, operations_of

P = ParamSpec("P")


def _with_keywords(function: Callable[P, TuneResult]) -> Callable[P, TuneResult]:
    """Spells out `**keywords` in the signature, so that `help` lists them and an unknown one is a TypeError."""
    *own, gathered = inspect.signature(function).parameters.values()
    options = get_args(gathered.annotation)[0].__annotations__
    own += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=FIELDS[name].default, annotation=kind)
        for name, kind in options.items()
    ]
    signature = inspect.Signature(own, return_annotation=TuneResult)

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> TuneResult:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:  # which names no function
            raise TypeError(f"{function.__name__}(): {error}") from None
        with spelling_flags(checked):
            return function(*arguments, **keywords)

    vars(checked)["__signature__"] = signature
    checked.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *map(_described, options)])
    return checked


def _described(keyword: str) -> str:
    """A docstring's line for an option, from its flag's help."""
    flag = get_args(FIELDS[keyword].type)[1]
    help = flag.help.replace("Repeatable.", "It may be a list.").replace("FILE.py:NAME.", "FILE.py:NAME, or a class.")
    help += " In seconds, or as text." * (FIELDS[keyword].name != keyword)
    return f"`{keyword}`: {help[0].lower()}{help[1:]} (`{flag.name}`)"


@_with_keywords
def tune(
    spec: SpecSource,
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
    """Finds the fastest correct config for each geometry, as `warptune tune` does, and returns a `TuneResult`.

    Results are saved in the perf-db as they come, so the same call later measures only what is missing. Bad input
    raises `WarptuneError`. A geometry for which no config works does not: it is in the result's `unsolved`.

    `spec`: an `Operation`, a list of them, a spec's file or a built-in's name.
    `shapes`: the geometries, in place of the operation's own. Each is a dict, a file of them, or text such as
        `"m=64,n=8"`. A dict may have a `weight`.
    `column`: the field that each named column of a file fills, as in `{"B": "batch"}`.
    `set`: values that every geometry gets, as in `{"dtype": "float16"}`.
    `operation`: the name of the one to tune, if the spec has several.
    `progress`: whether to show the live dashboard. By default only a notebook does. Where stderr is no terminal, it is
        a line now and then.
    `observer`: an `Observer`, which hears of the run's progress whether or not that is shown.
    `raise_on_interrupt`: Ctrl-C always saves first. It then raises KeyboardInterrupt, or if this is false returns a
        result whose `state` is `"interrupted"`.
    """
    _check_viewers(progress, observer)
    started, options = time.monotonic(), Options.parse(keywords)
    operations, file = _operations(spec)
    workload, notes = make_workload(named(operations, operation), as_tuple(shapes), column or (), set or ())
    run = TuningRun(workload, file, options, observer, started)
    for note in notes:
        run.note(note)
    return _execute(run, progress, raise_on_interrupt)


@_with_keywords
def bench(
    spec: SpecSource,
    *,
    operation: str | None = None,
    progress: bool | None = None,
    observer: Observer | None = None,
    raise_on_interrupt: bool = True,
    **keywords: Unpack[BenchKeywords],
) -> TuneResult:
    """Times a perf-db's winners again, as `warptune bench` does, and returns a `TuneResult`.

    Each geometry gets a new final between its winners, stale or unconfirmed ones too, and its defaults. Nothing is
    searched.

    `spec`, `operation`, `progress`, `observer`, `raise_on_interrupt`: as for `tune`.
    """
    _check_viewers(progress, observer)
    started, options = time.monotonic(), replace(Options.parse(keywords), strategy="exhaustive", bench=True)
    db = keywords.get("db", options.db)
    operations, file = _operations(spec)
    workload = tuned_workload(named(operations, operation), PerfDb.open(db))
    run = TuningRun(workload, file, options, observer, started)
    result = _execute(run, progress, raise_on_interrupt)
    if not (result.winners or result.unsolved or result.state == RunState.INTERRUPTED):
        raise StorageError(f"{db} has nothing to re-time on this device. Check --device and --cold, or tune first.")
    return result


def _check_viewers(progress: object, observer: object) -> None:
    if not isinstance(progress, bool | None):
        raise OptionError(f"progress must be True, False or None, not {progress!r}. Pass an observer as observer=.")
    if observer is not None and not hasattr(observer, "progress"):
        raise OptionError(f"observer must be an object with the methods note and progress, not {observer!r:.80}.")


def _execute(run: TuningRun, progress: bool | None, raise_on_interrupt: bool) -> TuneResult:
    if in_notebook() if progress is None else progress:
        from warptune.cli.views.dashboard import execute_in_view  # only cli/ prints

        result = execute_in_view(run)
    else:
        result = run.execute()
    if result.state == RunState.INTERRUPTED and raise_on_interrupt:
        saved = f"{count(result.measured, 'new trial')} in {result.db}" if result.db else "what was compiled"
        raise KeyboardInterrupt(f"saved {saved}. The same call resumes the run.")
    return result


def _operations(spec: SpecSource) -> tuple[list[Operation], Path | None]:
    if isinstance(spec, str | os.PathLike):
        return operations_of(spec), spec_file(spec if isinstance(spec, str) else Path(spec))
    return operations_of(spec), None
