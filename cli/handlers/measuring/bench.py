"""Runs `bench`: re-times the selected configs, or with `--config` runs one trial in the foreground."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from warptune.cli.handlers.database.diff import report
from warptune.cli.handlers.database.opening import on_perf_dbs
from warptune.cli.handlers.measuring.tune import exit_status, reporting_cluster_errors
from warptune.cli.terminal.layout import INDENT, styled
from warptune.cli.terminal.output import Exit, Output, warn
from warptune.cli.views import rates
from warptune.cli.views.entries import RATE_HEADERS, rate_cells
from warptune.database.comparing import Side, check_limit, compare, place_of, read_db, read_side, rivals
from warptune.orchestrator.debug_trial import DebugTrial, choose
from warptune.orchestrator.model.options import BenchKeywords, Options
from warptune.orchestrator.model.results import Rates, Unsolved
from warptune.orchestrator.planning.workload import make_workload
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.selection import current_operations
from warptune.storage.shapes.configs import DEFAULT_CONFIG, parse_config
from warptune.tasks.core.errors import OptionError, StorageError
from warptune.tasks.core.formatting import MISSING, choice, count, microseconds, short_geometry
from warptune.tasks.core.records import RunState, Status
from warptune.tasks.core.values import as_key
from warptune.tasks.runner.messages import Outcome
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.loading import load_spec, named
from warptune.tuning import bench

DEFAULT_FAIL_SLOWER = 10.0  # percent, with --against


def run(
    spec: str,
    operation: str | None,
    keywords: BenchKeywords,
    against: str | None,
    fail_slower: float | None,
    across_devices: bool,
    format: str,
) -> Exit:
    output, db = Output(), os.fspath(keywords["db"])
    check_limit(fail_slower)
    if across_devices and against is None:
        raise OptionError("--across-devices needs the other machine's results. Add --against OTHER_DB.")
    with on_perf_dbs():
        baseline = _baseline(db, against)
    with reporting_cluster_errors(output, format == "json"):
        result = bench(spec, operation=operation, progress=True, raise_on_interrupt=False, **keywords)
    if result.state == RunState.INTERRUPTED:
        warn(f"Interrupted. What was re-timed is saved in {db}.")
        return Exit.INTERRUPTED

    fields = {place: record.fields for place, record in current_operations(PerfDb.open(db)).items()}
    for lost in result.unsolved:
        warn(f"{lost.operation} {short_geometry(lost.geometry, fields[lost.operation, lost.device])}: {lost.reason}")
    now = Side(result.selected, fields, {place_of(one.entry): one.rates for one in rates.of_winners(result.winners)})
    limit = DEFAULT_FAIL_SLOWER if against and fail_slower is None else fail_slower
    before = _retimed(baseline, now, result.unsolved, across_devices)
    status = report(output, compare(before, now, limit, across_devices), format, across_devices)
    return max(status, exit_status(result))


def _baseline(db: str, against: str | None) -> Side:
    """Reads what `--against` names. A snapshot or tag of `db` comes before a path of the same name."""
    if against is None:
        return read_db(db)
    if "@" in against or os.sep in against:
        return read_side(against)
    try:
        return read_db(f"{db}@{against}")
    except StorageError:
        if not os.path.exists(against):
            raise
    return read_side(against)


def _retimed(baseline: Side, now: Side, unsolved: Sequence[Unsolved], across_devices: bool) -> Side:
    """The part of the baseline that was re-timed: the comparison says nothing of other operations and devices."""
    timed = {*map(place_of, now.entries), *((lost.operation, lost.device, as_key(lost.geometry)) for lost in unsolved)}
    pairs = rivals(baseline.devices, now.devices) if across_devices else {}
    timed |= {(name, theirs, key) for theirs, ours in pairs.items() for name, device, key in timed if device == ours}
    return baseline.only(timed)


def run_one(
    spec: str,
    config: str,
    shape: str | None,
    solver: str | None,
    operation: str | None,
    keywords: BenchKeywords,
    *,
    as_json: bool,
) -> Exit:
    output = Output(as_json)
    given = {} if config == DEFAULT_CONFIG else parse_config(config)
    options = replace(Options.parse(keywords), solvers=(solver,) if solver else ())
    workload, _ = make_workload(named(load_spec(spec), operation), [shape] if shape else [])
    trial = choose(workload, given, options, lambda note: warn(f"note: {note}"))
    # Before the kernel runs, since a crash ends this process: that is what a debugger waits for.
    show = (lambda lines: warn("\n".join(lines))) if as_json else output.lines
    show(list(_title(trial)))
    compiled = trial.compile()
    if compiled.log:
        show(["Compiler log:", *compiled.log.expandtabs().splitlines()])
    if compiled.binary is None:
        outcome = Outcome(0, Status.COMPILE_ERROR)
    else:
        with contextlib.nullcontext() if isinstance(trial.build.solver, Command) else _ended_by_ctrl_c():
            outcome = trial.measure(compiled.binary, lambda note: warn(f"note: {note}"))
    output.result(_document(trial, outcome, compiled.log), _result(trial, outcome))
    return Exit.DONE if outcome.status == Status.OK else Exit.FAILED


@contextlib.contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Lets Ctrl-C end the process at once: Python's own handler would wait for a kernel that hangs."""
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _title(trial: DebugTrial) -> Iterator[str]:
    problem, build = trial.problem, trial.build
    yield styled(f"{problem.device_op.operation.name} {problem.text} on {build.device.id}", "bold")
    yield choice(build.name, build.space.config(trial.config))
    for launch in build.launches(problem.g, trial.config):
        yield f"{INDENT}{launch.entry}: grid={launch.grid}, block={launch.block}, shared={launch.shared}"


def _result(trial: DebugTrial, outcome: Outcome) -> Iterator[str]:
    if outcome.time_us is None:
        yield styled(outcome.status, "red")
        yield from (INDENT + line for line in outcome.detail.expandtabs().splitlines())
        return
    work, samples = trial.problem.work, outcome.samples_us
    cells = rate_cells(Rates.of(work.flops, work.bytes, work.points, outcome.time_us / 1e6))
    rates = [f"{cell} {unit[1:]}" for cell, unit in zip(cells, RATE_HEADERS, strict=True) if cell != MISSING]
    yield styled(", ".join([f"{outcome.status}: {microseconds(outcome.time_us)}", *rates]), "bold")
    yield f"{count(len(samples), 'sample')}, from {microseconds(min(samples))} to {microseconds(max(samples))}"
    if outcome.error:
        yield f"error {outcome.error:.1e}"


def _document(trial: DebugTrial, outcome: Outcome, log: str) -> dict[str, Any]:
    return {
        "operation": trial.problem.device_op.operation.name,
        "device": trial.build.device.id,
        "geometry": dict(trial.problem.geometry),
        "solver": trial.build.name,
        "config": trial.build.space.config(trial.config),
        "status": outcome.status,
        "error": outcome.error,
        "time_us": outcome.time_us,
        "samples_us": outcome.samples_us,
        "detail": outcome.detail,
        "log": log,
    }
