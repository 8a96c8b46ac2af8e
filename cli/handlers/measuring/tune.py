"""Runs `tune` and reports on it."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from warptune.cli.terminal.output import Exit, Output, PipeClosed, warn
from warptune.cli.terminal.text import as_argument, command, count
from warptune.cli.views import rates, summary
from warptune.cli.views.observers import observe
from warptune.orchestrator.model.options import TuneKeywords
from warptune.orchestrator.model.results import TuneResult, Unsolved
from warptune.orchestrator.monitoring.progress import Observer
from warptune.tasks.core.records import RunState


class TuneRequest(NamedTuple):
    """The arguments of `wt.tune`, as the command line gave them."""

    spec: str
    shapes: list[Path | str]
    operation: str | None
    keywords: TuneKeywords

    def tune(self, observer: Observer) -> TuneResult:
        from warptune.tuning import tune

        spec, shapes, operation, keywords = self
        return tune(spec, shapes=shapes, operation=operation, observer=observer, raise_on_interrupt=False, **keywords)


def run(request: TuneRequest, *, as_json: bool, profile: bool) -> Exit:
    output = Output()
    with observe() as observer:
        result = request.tune(observer)
    return report(result, output, as_json=as_json, profile=profile, dry_run=request.keywords["dry_run"])


def report(result: TuneResult, output: Output, *, as_json: bool, profile: bool, dry_run: bool) -> Exit:
    with suppress(PipeClosed):  # the status must still tell how the run went
        if as_json:
            output.document(result.to_json() | rates.to_json(rates.of_winners(result.winners), with_old=False))
        elif dry_run:
            output.lines(summary.plan(result, output.width))
        else:
            output.lines(summary.summary(result, output.width, profile=profile, whole=not output.is_terminal))
            output.lines(_next_steps(result))
    if faults := [geometry.reason for geometry in result.unsolved if geometry.bad_spec]:
        warn(f"error: {faults[0]}")
    if result.state in (RunState.INTERRUPTED, RunState.PARTIAL):
        warn(_how_to_resume(result))
    elif result.unsolved:
        warn(f"failed: {_what_failed(result.unsolved)}.")
    return exit_status(result)


def exit_status(result: TuneResult) -> Exit:
    if result.state == RunState.INTERRUPTED:
        return Exit.INTERRUPTED
    if any(geometry.bad_spec for geometry in result.unsolved):
        return Exit.BAD_INPUT
    return Exit.FAILED if result.unsolved else Exit.DONE


def _what_failed(unsolved: Sequence[Unsolved]) -> str:
    causes = Counter(f"solver {one.solver} has no usable" if one.solver else "no working" for one in unsolved)
    return "; ".join(f"{cause} config for {count(n, 'geometry', 'geometries')}" for cause, n in causes.items())


def _next_steps(result: TuneResult) -> Iterator[str]:
    if not result.db:  # --compile-only
        return
    db = as_argument(result.db)
    if result.snapshot:
        yield f"Snapshot: {result.db}@{result.snapshot}"
    if result.unsolved or (result.failures and result.snapshot):
        yield f"Details:  {command('show', db, '--trials')}"
    if len(result.winners) > summary.MOST_WINNERS:
        yield f"All:      {command('show', db)}"
    if result.winners and result.state != RunState.INTERRUPTED:
        yield f"Next:     {command('publish', db, '-o', 'tuned.json')}"


def _how_to_resume(result: TuneResult) -> str:
    # An interrupted --retune goes on where it stopped. After one that --time ended, it would start afresh.
    words = [word for word in sys.argv[1:] if word != "--retune" or result.state == RunState.INTERRUPTED]
    saved = [f"{count(result.measured, 'new trial')} in {result.db}"] if result.db else []
    if result.compiled or not saved:
        saved.append(f"{count(result.compiled, 'binary', 'binaries')} in the cache")
    return f"Saved {' and '.join(saved)}. To resume, run:\n  {command(*words)}"
